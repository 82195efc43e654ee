# @package _global_
# Trains the shipped cbct-vdsr.
defaults:
  - override /task: cbct_sr
  - override /data: shipped_cbct
  - override /method: vdsr

out: runs/cbct-vdsr
task:
  min_max: false  # the window that `ddl infer` and archives use for any other model
  vary:
    scale: [2, 2, 2, 2, 2.1, 2.2, 2.3, 2.4, 2.5, 2.65, 2.8, 3, 3, 3.4, 3.7, 4, 4]
method:
  weights: sr-vdsr
  recipe:
    steps: 4000
    learning_rate: 0.005
