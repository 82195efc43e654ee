# @package _global_
# Trains the shipped cbct-vdsr-small: a quarter of cbct-vdsr's weights, mostly at scale 2.
defaults: [cbct_vdsr, _self_]

out: runs/cbct-vdsr-small
task:
  vary:
    scale: [2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2, 2.2, 2.4, 2.7, 3, 4]
method:
  width: 16
  weights: null
  recipe:
    steps: 6000
    learning_rate: 0.01
