# @package _global_
# Four data terms under one TV prior, at so few photons that many rays count none.
# For impulsive noise instead, add task.photons=1e5 task.outliers=0.05.
defaults:
  - override /task: ct_few_view
  - override /data: shipped_ct

task:
  size: 128
  views: 90
  photons: 100
methods: [fbp, map_gaussian, map_weighted, map_poisson, map_l1]
out: runs/compare-noise
