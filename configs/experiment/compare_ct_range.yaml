# @package _global_
# The shipped CT checkpoints at the ends of their range. Add:
# --multirun task.size=256,512 task.views=30,120 task.beam=fan,parallel
defaults: [compare_ct, _self_]

data:
  validation_slices: 2
  test_slices_per_subject: 2
methods: [tv, ct-lista, ct-modl]
settings:
  tv: {steps: 200}
out: runs/ct-range
