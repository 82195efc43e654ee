defaults: [map, _self_]

prior: tikhonov
