# The scans that the shipped checkpoints train on.
defaults: [mri, _self_]

vary:
  acceleration: [2, 3, 4, 4, 4, 5, 6, 8]
  mask: [regular, regular, regular, equispaced, random, variable_density_2d, poisson]
  calibration: [16, 24, 24]
  coils: [4, 4, 6, 8, 8, 12, 16]
  noise: [0.003, 0.006, 0.01, 0.015, 0.02, 0.04]
  size: [112, 128, 160, 192]
  resolution: [1.0, 1.0, 0.85, 0.7]
