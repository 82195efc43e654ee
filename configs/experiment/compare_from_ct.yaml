# @package _global_
# Few lines of k-space, with and without a CT image. The guided method is also given a wrong one.
defaults:
  - override /task: mri_from_ct
  - override /data: ct_mr

data:
  fit_megapixels: 1.5
methods: [zero_filled, tv, dual_dictionary, guided_pairs]
seeds: 1
out: runs/from-ct
