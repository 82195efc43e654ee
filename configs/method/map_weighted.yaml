defaults: [map, _self_]

data: weighted
