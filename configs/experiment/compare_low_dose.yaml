# @package _global_
# 3D dual dictionaries against FDK at its best window.
defaults:
  - override /task: ct_low_dose
  - override /data: ct_volumes

methods: [fbp, volume_tv, volume_pairs]
seeds: 1
out: runs/low-dose
