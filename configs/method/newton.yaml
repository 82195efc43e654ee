name: newton
weight: ${method_default:newton}  # as for tv; tuned on validation
smoothing: ${method_default:newton}  # tuned on validation
steps: ${method_default:newton}
cg_steps: ${method_default:newton}
