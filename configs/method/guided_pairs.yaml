# CT from MRI or MRI from CT: pairs that read the guide and its translation beside the image.
defaults: [dual_dictionary, _self_]

guided: true
features: values
start_steps: 400
start_weight: "${per_family:{ct: 0.25, mri: 0.125}}"
rounds: 6
admm: true
prior_weight: 1.0
training_patches: 50000
ksvd_rounds: 5
