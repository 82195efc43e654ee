name: resnet
width: ${method_default:resnet}
blocks: ${method_default:resnet}
error: ${method_default:resnet}

weights: null  # a checkpoint to go on from
recipe:
  steps: 1000
  batch_size: ${recipe_default:unet}
  loss: log_mse
  optimiser: muon
  learning_rate: 0.01
  self_supervised: false
