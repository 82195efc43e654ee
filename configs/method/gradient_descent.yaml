defaults: [landweber, _self_]

name: gradient_descent
