name: base_ct
atoms: ${method_default:base_ct}
stiffness: ${method_default:base_ct}  # of the alignment between the training pairs
