name: fourier
window: ${method_default:fourier}  # tuned on validation
cutoff: ${method_default:fourier}  # tuned on validation
