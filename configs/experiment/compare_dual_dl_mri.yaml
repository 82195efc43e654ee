# @package _global_
# Pairs over 3D blocks against one dictionary, on runs of eight slices.
defaults:
  - override /task: mri
  - override /data: shipped_mri

task:
  slices: 8
  size: 160
data:
  fit_megapixels: 4
  validation_slices: 16
  test_slices_per_subject: 24
methods: [zero_filled, tv, dictionary, dual_dl_mri]
seeds: 1
out: runs/dual-dl-mri
