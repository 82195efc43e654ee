defaults: [ista, _self_]

name: lista

# For CT and MRI, one pair serves many rounds of ADMM.
rounds: ${method_default:lista}
shared_pair: ${method_default:lista}
admm: ${method_default:lista}
first_level: ${method_default:lista}
last_level: ${method_default:lista}
prior_weight: ${method_default:lista}
# true learns how the levels and weights follow the sampling and the noise
adaptive: ${method_default:lista}
first_error: ${method_default:lista}  # a floor for the first level, as a share of the image's range
spin: ${method_default:lista}  # true flips and shifts the image anew for each round
averaged: ${method_default:lista}  # last rounds whose mean is the result
margin: ${method_default:lista}  # MRI: unmeasured samples around the k-space of a small matrix
# MRI: the acceleration up to which the measured samples are put back
faithful_to: ${method_default:lista}

atoms: ${method_default:lista}
ista_steps: ${method_default:lista}
threshold: ${method_default:lista}
learn_steps: ${method_default:lista}  # false is unrolled ISTA
learn_atoms: ${method_default:lista}  # false keeps the pairs as they were fitted
tied: ${method_default:lista}  # true shares one matrix and threshold over the steps
convolutional: ${method_default:lista}  # true codes overlapping patches jointly, as a filter bank

weights: null  # a checkpoint to go on from
recipe:
  steps: 1000
  batch_size: ${recipe_default:lista}
  loss: log_mse
  optimiser: muon
  learning_rate: ${recipe_default:lista}
  pretraining: denoising
  pretraining_share: ${recipe_default:lista}
  self_supervised: false
