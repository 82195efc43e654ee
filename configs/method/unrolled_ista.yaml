# The fitted pairs under a few ISTA steps, of which only thresholds and step sizes are trained.
defaults: [lista, _self_]

learn_steps: false
learn_atoms: false
