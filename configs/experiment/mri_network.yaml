# @package _global_
# A network for every 4th line of scans of any size, coils and noise, some of them folded over.
defaults:
  - override /task: mri_varied
  - override /data: shipped_mri
  - override /method: varnet

out: runs/mri-${method.name}
task:
  vary:
    acceleration: [4]
    mask: [regular]
    field: [1.0, 1.0, 0.7, 0.55]
