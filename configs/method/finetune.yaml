# More training for a checkpoint, whose method and settings are taken over.
weights: "${per_family:{mri: mri-modl, ct: ct-modl, sr: sr-vdsr, cbct_sr: cbct-vdsr,
  denoise: denoise-unet}}"
recipe:
  steps: 200
  batch_size: "${per_family:{ct: 1, mri: 1, default: 16}}"
  loss: log_mse
  optimiser: muon
  learning_rate: 0.001
  self_supervised: false
