defaults: [ct_few_view, _self_]

name: ct_limited_angle
arc: 120  # degrees, centred on the view from below
views: 60
