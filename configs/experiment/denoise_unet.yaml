# @package _global_
# Trains the shipped denoise-unet, which is also the prior of pnp.
defaults:
  - override /task: denoise
  - override /data: shipped_sr
  - override /method: unet

out: runs/denoise-unet
task:
  vary:
    noise: [0.004, 0.007, 0.012, 0.02, 0.03, 0.05, 0.08, 0.12]
data:
  shrink: 0.5
method:
  widths: [32, 48, 64]
  recipe:
    steps: 4000
    learning_rate: 0.02
