name: modl

start: ${method_default:modl}  # or adjoint
start_steps: ${method_default:modl}
start_weight: ${method_default:modl}  # null takes the default of tv
rounds: ${method_default:modl}
admm: ${method_default:modl}
first_level: ${method_default:modl}
last_level: ${method_default:modl}
prior_weight: ${method_default:modl}
cg_steps: ${method_default:modl}
# true learns how the levels and weights follow the sampling and the noise
adaptive: ${method_default:modl}
first_error: ${method_default:modl}  # a floor for the first level, as a share of the image's range
spin: ${method_default:modl}  # true flips and shifts the image anew for each round
averaged: ${method_default:modl}  # last rounds whose mean is the result
margin: ${method_default:modl}  # MRI: unmeasured samples around the k-space of a small matrix
# MRI: the acceleration up to which the measured samples are put back
faithful_to: ${method_default:modl}
guided: ${method_default:modl}  # true also reads the guide of ct_from_mri or mri_from_ct

# real_unet takes a complex image's planes apart; cnn is the paper's
denoiser: ${method_default:modl}
widths: ${method_default:modl}

weights: null  # a checkpoint to go on from
recipe:
  steps: 1000
  batch_size: ${recipe_default:modl}
  loss: log_mse
  optimiser: muon
  learning_rate: ${recipe_default:modl}
  pretraining: denoising
  pretraining_share: ${recipe_default:modl}
  self_supervised: false
