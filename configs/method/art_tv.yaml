defaults: [sart_tv, _self_]

name: art_tv
