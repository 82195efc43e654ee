# The pairs of dual_dictionary, fitted for its `coder`, and then coded by ISTA.
defaults: [dual_dictionary, _self_]

name: ista
ista_steps: ${method_default:ista}
threshold: ${method_default:ista}  # tuned on validation
