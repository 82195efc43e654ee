defaults: [map, _self_]

prior: dictionary
