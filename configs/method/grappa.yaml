name: grappa
kernel: ${method_default:grappa}  # tuned on validation
weight: ${method_default:grappa}  # tuned on validation
balance: ${method_default:grappa}
