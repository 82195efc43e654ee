# @package _global_
# Methods that were tuned at 10⁵ photons a ray meet other doses.
defaults:
  - override /task: ct_few_view
  - override /data: tested_ct

sweep:
  test:
    photons: [1000, 10000, 100000]
methods: [fbp, tv, dual_dictionary, ct-lista, ct-modl]
settings:
  tv: {steps: 200}
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-noise-shift
