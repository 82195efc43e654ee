"""Dictionary learners."""

from ddl_torch.sparse.learners.dct import dct_dictionary
from ddl_torch.sparse.learners.dictionary import Dictionary
from ddl_torch.sparse.learners.generalised_pca import Subspaces, gpca
from ddl_torch.sparse.learners.learn import Coupling, Learner, ksvd, learn_dictionary, learn_pair
from ddl_torch.sparse.learners.least_squares import fit_dual
from ddl_torch.sparse.learners.robust import RobustPair, learn_robust_pair

__all__ = [
    "Coupling",
    "Dictionary",
    "Learner",
    "RobustPair",
    "Subspaces",
    "dct_dictionary",
    "fit_dual",
    "gpca",
    "ksvd",
    "learn_dictionary",
    "learn_pair",
    "learn_robust_pair",
]
