# @package _global_
# Methods that were tuned on regular lines meet other masks.
defaults:
  - override /task: mri
  - override /data: tested_mri

sweep:
  test:
    mask: [regular, random, poisson]
methods: [zero_filled, tv, dictionary, mri-lista, mri-modl]
settings:
  tv: {steps: 150}
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-mask-shift
