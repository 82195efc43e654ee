# @package _global_
# Quality against the number of views.
defaults:
  - override /task: ct_few_view
  - override /data: tested_ct

sweep:
  views: [20, 40, 80, 160]
methods: [fbp, tv, dual_dictionary, ct-lista, ct-modl]
settings:
  tv: {steps: 200}
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-views
