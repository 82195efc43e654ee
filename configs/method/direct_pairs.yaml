# The atoms are pairs of training patches, so the checkpoint is as private as the scans.
defaults: [dual_dictionary, _self_]

learner: direct
coupling: stacked
atoms: 4096
