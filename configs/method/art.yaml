defaults: [sart, _self_]

name: art
