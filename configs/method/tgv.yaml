defaults: [map, _self_]

name: tgv
prior: ${method_default:tgv}
