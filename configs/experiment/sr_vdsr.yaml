# @package _global_
# Trains the shipped sr-vdsr.
defaults:
  - override /task: sr
  - override /data: shipped_sr
  - override /method: vdsr

out: runs/sr-vdsr
task:
  vary:
    scale: [2, 2, 2, 3, 4]
method:
  recipe:
    steps: 4000
