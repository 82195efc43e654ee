# @package _global_
# A dictionary pair that is fitted to images so many pixels out of register.
defaults:
  - override /task: sr
  - override /data: tested_sr

sweep:
  method:
    misregistration: [0, 0.25, 0.5, 1]
methods: [bicubic, linear, dual_dictionary]
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-misregistration
