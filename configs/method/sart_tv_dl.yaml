# After Lu, Zhao and Wang 2012, for 30 to 50 views: a pair that matches values and gradients, then
# a pass of SART-TV. The paper's atoms are training patches: learner=direct coupling=stacked.
defaults: [dual_dictionary, _self_]

start: sart_tv
start_steps: 30
rounds: 8
data_step: sart_tv
cg_steps: 1
features: gradients
training_patches: 40000
ksvd_rounds: 5
