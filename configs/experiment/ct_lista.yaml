# @package _global_
# Trains the shipped ct-lista.
defaults:
  - override /task: ct_few_view
  - override /data: shipped_ct
  - override /method: lista

out: runs/ct-lista
task:
  vary:
    views: [30, 40, 40, 40, 60, 90]
    beam: [fan, fan, fan, parallel]
    photons: [3.0e+4, 1.0e+5, 1.0e+5, 1.0e+5, 1.0e+6, null]
method:
  recipe:
    steps: 3000
