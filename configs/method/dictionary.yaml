name: dictionary

# learned from each image in hand; dct, or training for one learned beforehand
source: ${method_default:dictionary}
learner: ${method_default:dictionary}  # exact_ksvd, mod, gpca, paddle or direct
# lasso for CT, else omp; or ormp, ista, fista, lasso, lista or linear
coder: ${method_default:dictionary}
patch: ${method_default:dictionary}
depth: ${method_default:dictionary}  # slices in a block; above 1 only for ddl infer
stride: ${method_default:dictionary}
atoms: ${method_default:dictionary}
sparsity: ${method_default:dictionary}
# a pursuit's residual, in error levels a pixel; tuned on validation
bound: ${method_default:dictionary}
threshold: ${method_default:dictionary}  # the l1 coders' weight, over the bound
ista_steps: ${method_default:dictionary}
ksvd_rounds: ${method_default:dictionary}
training_patches: ${method_default:dictionary}
min_distance: ${method_default:dictionary}

# null takes the task's default.
rounds: ${method_default:dictionary}
first_level: ${method_default:dictionary}
last_level: ${method_default:dictionary}
prior_weight: ${method_default:dictionary}
