# The pairs of guided_pairs under LISTA, trained end to end.
defaults: [lista, _self_]

guided: true
features: values
shared_pair: false
start_steps: 400
start_weight: "${per_family:{ct: 0.25, mri: 0.125}}"
rounds: 6
first_level: 1.0
last_level: 1.0
prior_weight: 1.0
patch: 6
training_patches: 50000
ksvd_rounds: 5
recipe:
  steps: 400
  batch_size: 2
  learning_rate: 0.003
  pretraining_share: 0.0
