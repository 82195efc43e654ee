name: map
# gaussian, l1, poisson or weighted; null is weighted for CT with counts, else gaussian
data: ${method_default:map}
prior: ${method_default:map}  # or tikhonov, tgv, wavelet, dictionary
strength: ${method_default:map}  # times the default weight; tuned on validation
steps: ${method_default:map}  # tuned on validation
ratio: ${method_default:map}  # tgv: the weight on curvature over that on edges
wavelet: ${method_default:map}  # or haar
levels: ${method_default:map}
patch: ${method_default:map}  # dictionary: the side of its cosine atoms
