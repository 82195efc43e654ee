# @package _global_
# How much of a small disc of 30 or of 200 HU is kept.
defaults:
  - override /task: ct_few_view
  - override /data: tested_ct

sweep:
  test:
    lesion: [0.015, 0.1]
methods: [fbp, tv, dual_dictionary, ct-lista, ct-modl]
settings:
  tv: {steps: 200}
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-lesion
