# @package _global_
# The published protocol for Set5, with T91 to fit on. Set task.scale for x3 and x4.
defaults:
  - override /task: sr
  - override /data: set5

scoring:
  border: ${task.scale}
  eight_bit: true

methods: [bicubic, linear, linear_dual, dual_dictionary, two_stage, dual_dictionary_paper, lista,
  conv_lista, vdsr]
seeds: 1
out: runs/set5-x${task.scale}
