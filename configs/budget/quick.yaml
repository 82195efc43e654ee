# @package _global_
# A first look. Networks will be far from trained, and the report will say so.
tuning_trials: 12
seeds: 1
trainer:
  max_steps: 100
data:
  validation_slices: 4
  test_slices_per_subject: 4
  fit_megapixels: 1
