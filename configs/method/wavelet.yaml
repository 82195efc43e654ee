defaults: [map, _self_]

prior: wavelet
