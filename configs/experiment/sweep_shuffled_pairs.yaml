# @package _global_
# A dictionary pair that is fitted with a share of wrongly matched patches.
defaults:
  - override /task: sr
  - override /data: tested_sr

sweep:
  method:
    shuffled_share: [0, 0.25, 0.5, 1]
methods: [bicubic, linear, dual_dictionary]
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-shuffled-pairs
