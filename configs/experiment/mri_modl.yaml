# @package _global_
# Trains the shipped mri-modl, from the shipped denoiser.
defaults:
  - override /task: mri_varied
  - override /data: shipped_mri
  - override /method: modl

out: runs/mri-modl
method:
  denoiser: real_unet
  weights: denoise-unet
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
    steps: 400
    learning_rate: 0.001
    pretraining_share: 0.0
