# @package _global_
# Trains the shipped sr-lista.
defaults:
  - override /task: sr
  - override /data: shipped_sr
  - override /method: lista

out: runs/sr-lista
task:
  vary:
    scale: [2, 2, 2, 3, 4]
method:
  recipe:
    steps: 3000
