# @package _global_
# Methods that have learned from CT meet MRI and photographs.
defaults:
  - override /task: sr
  - override /data: shipped_ct

sweep:
  test:
    anatomy:
      mri_heads: ${oc.env:DDL_DATA}/mri/heads
      photographs: ${oc.env:DDL_DATA}/sr/Set5
methods: [bicubic, linear, dual_dictionary, lista]
trainer:
  max_steps: 200
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-anatomy-shift
