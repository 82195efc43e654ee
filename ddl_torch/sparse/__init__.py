"""Sparse coders and dictionary learners on plain matrices, with signals and atoms as rows."""

from ddl_torch.sparse.codes import SparseCodes
from ddl_torch.sparse.ista_coder import fista, ista, soft_threshold
from ddl_torch.sparse.lasso_coder import lasso
from ddl_torch.sparse.learners import (
    Coupling,
    Dictionary,
    Learner,
    RobustPair,
    Subspaces,
    dct_dictionary,
    fit_dual,
    gpca,
    ksvd,
    learn_dictionary,
    learn_pair,
    learn_robust_pair,
)
from ddl_torch.sparse.omp_coder import omp
from ddl_torch.sparse.prepared_atoms import PreparedAtoms

__all__ = [
    "Coupling",
    "Dictionary",
    "Learner",
    "PreparedAtoms",
    "RobustPair",
    "SparseCodes",
    "Subspaces",
    "dct_dictionary",
    "fista",
    "fit_dual",
    "gpca",
    "ista",
    "ksvd",
    "lasso",
    "learn_dictionary",
    "learn_pair",
    "learn_robust_pair",
    "omp",
    "soft_threshold",
]
