name: l1_espirit
weight: ${method_default:l1_espirit}  # tuned on validation
steps: ${method_default:l1_espirit}  # tuned on validation
levels: ${method_default:l1_espirit}
