name: spirit
kernel: ${method_default:spirit}
weight: ${method_default:spirit}  # tuned on validation
kernel_weight: ${method_default:spirit}  # tuned on validation
steps: ${method_default:spirit}
coils: ${method_default:spirit}
