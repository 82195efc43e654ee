# @package _global_
# Each family on held-out subjects, with the shipped checkpoints.
defaults:
  - override /task: ct_few_view
  - override /data: tested_ct

methods: [fbp, sart, sart_tv, tv, dictionary, dual_dictionary, sart_tv_dl, unet, ct-lista, ct-modl]
seeds: 1
data:
  test_slices_per_subject: 4
out: runs/compare-ct
