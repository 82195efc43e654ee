name: dual_dictionary

start: ${method_default:dual_dictionary}
start_steps: ${method_default:dual_dictionary}
start_weight: ${method_default:dual_dictionary}  # null takes the default of tv
rounds: ${method_default:dual_dictionary}
admm: ${method_default:dual_dictionary}
first_level: ${method_default:dual_dictionary}
last_level: ${method_default:dual_dictionary}
prior_weight: ${method_default:dual_dictionary}
cg_steps: ${method_default:dual_dictionary}  # 0 leaves out the data step
# for CT also sart_tv or art_tv, of which cg_steps counts the passes
data_step: ${method_default:dual_dictionary}

# exact_ksvd, mod, gpca, paddle; direct stores training patches themselves
learner: ${method_default:dual_dictionary}
coder: ${method_default:dual_dictionary}  # ormp, ista, fista, lasso, lista or linear
coupling: ${method_default:dual_dictionary}  # or stacked
features: ${method_default:dual_dictionary}  # or values, or gradients
# so many atoms are learned from errors, and the others from clean patches
artefact_atoms: ${method_default:dual_dictionary}
# true scales patches by the error level, and not by their contrast
by_level: ${method_default:dual_dictionary}
# with by_level, a pursuit stops at this many error levels a pixel
bound: ${method_default:dual_dictionary}
guided: ${method_default:dual_dictionary}  # true also reads the guide of ct_from_mri or mri_from_ct
shared_pair: ${method_default:dual_dictionary}
patch: ${method_default:dual_dictionary}
depth: ${method_default:dual_dictionary}  # slices in a block, for volumes
stride: ${method_default:dual_dictionary}
atoms: ${method_default:dual_dictionary}
# of the pursuits; also the dimension of GPCA's subspaces
sparsity: ${method_default:dual_dictionary}
threshold: ${method_default:dual_dictionary}  # of the l1 coders and PADDLE
ista_steps: ${method_default:dual_dictionary}
ksvd_rounds: ${method_default:dual_dictionary}  # passes of any learner
training_patches: ${method_default:dual_dictionary}
min_distance: ${method_default:dual_dictionary}  # between the direct method's atoms

# To study a mismatch between the two dictionaries.
misregistration: ${method_default:dual_dictionary}  # pixels
shuffled_share: ${method_default:dual_dictionary}
