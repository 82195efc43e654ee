# The sizes of Zeyde, Elad and Protter 2010: patches of 3 small pixels, one apart.
defaults: [dual_dictionary, _self_]

patch: ${small_pixels:3}
stride: ${small_pixels:1}
atoms: 1024
sparsity: 3
ksvd_rounds: 40
