# After Wang: a second pair restores the high frequencies that the first one's output still lacks.
# For super-resolution; on other tasks dual_dictionary has two or three stages already.
defaults: [dual_dictionary, _self_]

rounds: 2
