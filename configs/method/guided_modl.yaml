# CT from MRI or MRI from CT: a denoiser that reads the guide and its translation beside the image.
defaults: [modl, _self_]

guided: true
start_steps: 400
start_weight: "${per_family:{ct: 0.25, mri: 0.125}}"
rounds: 5
first_level: 2.0
last_level: 1.0
prior_weight: 1.0
recipe:
  steps: 600
  learning_rate: 0.005
  pretraining_share: 0.0
