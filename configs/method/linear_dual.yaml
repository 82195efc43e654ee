# After Zhang: coupled dictionaries whose codes come from one matrix, so that all is one filter.
defaults: [dual_dictionary, _self_]

learner: paddle
coupling: stacked
coder: linear
cg_steps: "${per_family:{ct: 4, mri: 5, sr: 0, denoise: 0, default: 6}}"
