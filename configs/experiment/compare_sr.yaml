# @package _global_
# Each family on held-out subjects, with the shipped checkpoints.
defaults:
  - override /task: sr
  - override /data: tested_sr

methods: [bicubic, linear, dual_dictionary, sr-lista, sr-vdsr]
out: runs/compare-sr
