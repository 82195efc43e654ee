# @package _global_
# The second stage of the shipped mri-lista: all rounds, end to end.
defaults:
  - override /task: mri_varied
  - override /data: shipped_mri
  - override /method: finetune

out: runs/mri-lista-finish
method:
  weights: runs/mri-lista/model.ckpt
  recipe:
    steps: 400
    learning_rate: 0.001
