# @package _global_
# The first stage of the shipped mri-lista: denoising. Crops of CT scans among those of MRI teach a
# prior that suits measured k-space better.
defaults:
  - override /task: mri
  - override /data: shipped_sr
  - override /method: lista

out: runs/mri-lista
task:
  vary:
    calibration: [12, 16, 24]
data:
  units: relative
  crop: 88
  shrink: 0.5
  gamma: 0
  fit_megapixels: 1.5
  validation_slices: 2
method:
  by_level: true
  start_steps: 80
  rounds: 14
  first_error: 0.06
  first_level: 1.0
  last_level: 1.0
  prior_weight: 0.15
  adaptive: true
  spin: true
  averaged: 4
  margin: 6
  faithful_to: 2.0
  recipe:
    steps: 5000
    batch_size: 4
    pretraining_share: 1.0
