# After Song 2020, for a low-dose cone beam: pairs over 3D blocks of the FDK volume.
defaults: [dual_dictionary, _self_]

start: direct
rounds: 2
cg_steps: 0
depth: 3
atoms: 512
sparsity: 3
ksvd_rounds: 4
