# The model of Aggarwal, Mani and Jacob 2019, started from Aᴴy. It needs a GPU to train in full.
defaults: [modl, _self_]

start: adjoint
rounds: 10
admm: false
first_level: 1.0
last_level: 1.0
prior_weight: 0.05
cg_steps: 10

denoiser: cnn
widths: [64, 64, 64, 64]

recipe:
  steps: 20000
  loss: mse
  optimiser: adam
  learning_rate: 1.0e-3
  schedule: cosine
  pretraining: single_round
  pretraining_share: 0.5
