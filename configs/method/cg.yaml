defaults: [landweber, _self_]

name: cg
steps: ${method_default:cg}
