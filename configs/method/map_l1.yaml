defaults: [map, _self_]

data: l1
