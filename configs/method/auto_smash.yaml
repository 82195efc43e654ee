name: auto_smash
kernel: ${method_default:auto_smash}  # tuned on validation
weight: ${method_default:auto_smash}  # tuned on validation
balance: ${method_default:auto_smash}
