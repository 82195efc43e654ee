# @package _global_
# The paper's MoDL, started from Aᴴy, on slices small enough to train in minutes on a CPU.
defaults:
  - override /task: mri
  - override /data: shipped_mri

task:
  size: 96
  calibration: 12
trainer:
  max_steps: 750
settings:
  modl_paper:
    recipe:
      pretraining_share: 0.7

methods: [zero_filled, sense, modl_paper]
seeds: 1
out: runs/compare-modl-paper
