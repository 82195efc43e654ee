name: nlinv
weight: ${method_default:nlinv}  # tuned on validation
bandwidth: ${method_default:nlinv}  # tuned on validation
steps: ${method_default:nlinv}
cg_steps: ${method_default:nlinv}
