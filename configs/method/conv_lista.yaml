# The atoms as a strided filter bank, after CDLNet.
defaults: [lista, _self_]

convolutional: true
