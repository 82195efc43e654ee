# @package _global_
# Dictionaries of sample patches, pruned to lie ever further apart.
defaults:
  - override /task: sr
  - override /data: tested_sr

sweep:
  method:
    min_distance: [0.01, 0.3, 0.6, 0.9]
methods: [bicubic, linear, direct_pairs]
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-pruning
