# @package _global_
# Quality against the number of training subjects.
defaults:
  - override /task: sr
  - override /data: tested_sr

sweep:
  train_subjects: [1, 3, 9]
methods: [bicubic, linear, dual_dictionary, lista]
trainer:
  max_steps: 200
data:
  validation_slices: 3
  test_slices_per_subject: 2
  fit_megapixels: 1
out: runs/sweep-subjects
