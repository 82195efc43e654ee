defaults: [ct_few_view, _self_]

name: ct_from_mri
size: 128
views: 10
