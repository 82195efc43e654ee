# The sizes of the sparse coding network of Wang et al. 2015: 128 atoms on every 9 x 9 patch.
defaults: [lista, _self_]

rounds: "${per_family:{ct: 8, mri: 8, default: 1}}"
patch: 9
stride: 1
atoms: 128
ista_steps: 2

recipe:
  steps: 100000
  batch_size: "${per_family:{ct: 1, mri: 1, default: 64}}"
