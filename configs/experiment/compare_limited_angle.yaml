# @package _global_
# Each family, though the checkpoints have seen only full scans. For 90°: task.arc=90 task.views=45.
defaults:
  - override /task: ct_limited_angle
  - override /data: tested_ct

methods: [fbp, tv, art_tv, art_tv_tdl, unet, ct-lista, ct-modl]
seeds: 1
data:
  test_slices_per_subject: 4
out: runs/limited-angle-${task.arc}
