# @package _global_
# The second stage of the shipped ct-modl: more steps end to end.
defaults: [ct_modl, _self_]

out: runs/ct-modl-finish
method:
  weights: runs/ct-modl/model.ckpt
  start_steps: 60
  recipe:
    steps: 400
    learning_rate: 0.002
    pretraining_share: 0.0
