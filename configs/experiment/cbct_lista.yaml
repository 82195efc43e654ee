# @package _global_
# Trains the shipped cbct-lista, on the data and scales of cbct-vdsr.
defaults:
  - cbct_vdsr
  - override /method: lista
  - _self_

out: runs/cbct-lista
method:
  weights: sr-lista
  recipe:
    steps: 2000
    learning_rate: 0.015
