# The network and optimiser of Kim, Lee and Lee 2016. It needs a GPU.
defaults: [vdsr, _self_]

depth: 20
width: 64
bias: true
detail_gain: 0
cg_steps: 0

recipe:
  steps: 100000
  batch_size: 64
  loss: mse
  optimiser: sgd
  learning_rate: 0.1
  weight_decay: 1.0e-4
  schedule: step
  stages: 4
  gradient_clip: 0.1
