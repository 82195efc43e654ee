name: sense
weight: ${method_default:sense}  # tuned on validation
steps: ${method_default:sense}
