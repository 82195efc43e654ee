name: fbp
window: ${method_default:fbp}  # tuned on validation
cutoff: ${method_default:fbp}  # tuned on validation
