# After Cao and Xing 2013, for a limited angle: patches are coded jointly over an object dictionary
# and an artefact dictionary, between passes of ART-TV. Artefacts are long, so patches are large.
defaults: [dual_dictionary, _self_]

start: art_tv
start_steps: 100
rounds: 8
data_step: art_tv
cg_steps: 3
features: values
patch: 16
stride: 4
artefact_atoms: 96
training_patches: 40000
ksvd_rounds: 5
