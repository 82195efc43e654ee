defaults: [map, _self_]

data: poisson
