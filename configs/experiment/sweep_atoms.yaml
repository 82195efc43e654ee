# @package _global_
# Quality against the size of the dictionaries.
defaults:
  - override /task: sr
  - override /data: tested_sr

sweep:
  method:
    atoms: [16, 64, 256, 1024]
methods: [bicubic, linear, dual_dictionary]
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-atoms
