# @package _global_
# Ten views, with and without an MR image. Each guided method is also given a wrong one.
defaults:
  - override /task: ct_from_mri
  - override /data: ct_mr

methods: [fbp, tv, base_ct, guided_pairs]
seeds: 1
out: runs/from-mri
