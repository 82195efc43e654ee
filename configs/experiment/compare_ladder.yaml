# @package _global_
# From dictionary to network: one K-SVD pair under ever more learned coders, beside VDSR.
# Choose the scans with data.path=DIR or data=shipped_sr.
defaults:
  - override /task: sr

methods: [bicubic, linear, dual_dictionary, ista, unrolled_ista, lista, conv_lista, vdsr]
settings:
  dual_dictionary: &pair {rounds: 1, atoms: 128}
  ista: *pair
  unrolled_ista: *pair
  lista: *pair
  conv_lista: *pair
trainer:
  max_steps: 1000
seeds: 1
out: runs/ladder
