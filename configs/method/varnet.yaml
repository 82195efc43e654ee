name: varnet
cascades: ${method_default:varnet}  # 12 in the paper
widths: ${method_default:varnet}
map_widths: ${method_default:varnet}
error: ${method_default:varnet}

weights: null  # a checkpoint to go on from
recipe:
  steps: 1000
  batch_size: 1
  loss: log_mse  # ssim in the paper
  optimiser: muon
  learning_rate: ${recipe_default:varnet}
  self_supervised: false
