name: tv
weight: ${method_default:tv}  # tuned on validation
steps: ${method_default:tv}  # tuned on validation
