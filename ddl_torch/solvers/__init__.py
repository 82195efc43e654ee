"""Optimisation algorithms that are independent of the imaging modality."""

from ddl_torch.solvers.cg import conjugate_gradient
from ddl_torch.solvers.data_terms import FilteredLeastSquares, LeastSquares, estimate_filtered_norm
from ddl_torch.solvers.least_squares import conjugate_least_squares, gradient_descent, landweber
from ddl_torch.solvers.newton_cg import newton
from ddl_torch.solvers.pdhg import solve_pdhg
from ddl_torch.solvers.total_variation import minimise_total_variation

__all__ = [
    "FilteredLeastSquares",
    "LeastSquares",
    "conjugate_gradient",
    "conjugate_least_squares",
    "estimate_filtered_norm",
    "gradient_descent",
    "landweber",
    "minimise_total_variation",
    "newton",
    "solve_pdhg",
]
