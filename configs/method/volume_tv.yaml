# For volumes, on which each step takes seconds.
defaults: [tv, _self_]

steps: 30
fixed: [steps]
