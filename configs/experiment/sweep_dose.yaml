# @package _global_
# Quality against the photons in a ray.
defaults:
  - override /task: ct_few_view
  - override /data: tested_ct

sweep:
  photons: [1000, 10000, 100000]
methods: [fbp, tv, dual_dictionary, ct-lista, ct-modl]
settings:
  tv: {steps: 200}
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-dose
