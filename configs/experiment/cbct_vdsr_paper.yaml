# @package _global_
# VDSR as Hwang et al. 2020 train it. Its full length needs a GPU. Give it data.path=DIR.
defaults:
  - override /task: cbct_sr
  - override /method: vdsr_paper

out: runs/cbct-vdsr-paper
task:
  min_max: true
  vary:
    scale: [2, 3, 4]
data:
  held_out_share: 0.1  # 8:2, with the held-out fifth halved into validation and test
  crop: 48
  flips: true  # and quarter turns, with no other augmentation
  shrink: 0
  gain: 0
method:
  recipe:
    steps: 15000  # 100 epochs of one crop from each of 9,600 slices, in batches of 64
    stages: 10
