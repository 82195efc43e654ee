defaults: [map, _self_]

data: gaussian
