# @package _global_
# Each family on held-out subjects, with the shipped checkpoints.
defaults:
  - override /task: mri
  - override /data: tested_mri

methods: [zero_filled, sense, tv, l1_espirit, pnp, dictionary, dual_dictionary, mri-lista, mri-modl]
seeds: 1
data:
  test_slices_per_subject: 4
out: runs/compare-mri
