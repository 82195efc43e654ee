# @package _global_
# Quality against the acceleration.
defaults:
  - override /task: mri
  - override /data: tested_mri

sweep:
  acceleration: [2, 4, 8]
methods: [zero_filled, tv, dictionary, mri-lista, mri-modl]
settings:
  tv: {steps: 150}
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-acceleration
