# After Song: pairs over 3D blocks of multi-slice MRI. It needs neighbours, as from task.slices=8.
defaults: [dual_dictionary, _self_]

rounds: 8
admm: true
first_level: 1.5
last_level: 0.8
prior_weight: 0.4
spin: true
averaged: 3
by_level: true
bound: 1.15
patch: 4
depth: 4
atoms: 512
sparsity: 40
ksvd_rounds: 3
training_patches: 100000
