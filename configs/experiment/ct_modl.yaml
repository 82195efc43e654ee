# @package _global_
# The first stage of the shipped ct-modl.
defaults:
  - override /task: ct_few_view
  - override /data: shipped_ct
  - override /method: modl

out: runs/ct-modl
task:
  vary:
    size: [256, 256, 256, 256, 512]
    views: [30, 40, 40, 40, 60, 90, 120]
    beam: [fan, fan, parallel]
    photons: [1.0e+4, 1.0e+5, 1.0e+5, 1.0e+5, 1.0e+6, null]
method:
  adaptive: true
  recipe:
    steps: 6000
    pretraining_share: 0.92
