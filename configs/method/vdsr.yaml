name: vdsr
depth: ${method_default:vdsr}
width: ${method_default:vdsr}
bias: ${method_default:vdsr}
detail_gain: ${method_default:vdsr}
cg_steps: ${method_default:vdsr}

weights: null  # a checkpoint to go on from
recipe:
  steps: ${recipe_default:vdsr}
  batch_size: ${recipe_default:vdsr}
  loss: log_mse
  optimiser: muon
  learning_rate: 0.01
