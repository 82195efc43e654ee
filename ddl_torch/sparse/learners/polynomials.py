"""GPCA's algebraic step: subspaces from the gradients of the polynomials that vanish on them."""

import math
from itertools import combinations_with_replacement

import torch
from torch import Tensor

# These limits give 330 monomials, where 64 dimensions would give 766,480.
MAX_AMBIENT_DIMENSION, _MAX_DEGREE = 8, 4


def compute_max_subspace_count(ambient_dimension: int, dimension: int) -> int:
    """Compute how many subspaces one fit can separate while enough polynomials vanish on them.

    Args:
        ambient_dimension: Dimension of the space that contains the subspaces.
        dimension: Dimension of each subspace.

    Returns:
        A count from 4 to 16.
    """
    max_constraint_count = 3 * _count_monomials(ambient_dimension, _MAX_DEGREE) // 4
    return max(
        _MAX_DEGREE, min(16, max_constraint_count // _count_monomials(dimension, _MAX_DEGREE))
    )


def estimate_tangent_spaces(points: Tensor, subspace_count: int, dimension: int) -> Tensor:
    """Estimate the subspace through each point of a union of subspaces.

    A polynomial that vanishes on the union has a gradient normal to the subspace through the
    point, so that subspace is the orthogonal complement of all such gradients.

    Args:
        points: Unit points, (N, p).
        subspace_count: Number of subspaces in the union.
        dimension: Dimension of each subspace.

    Returns:
        One orthonormal basis per point, (N, dimension, p).
    """
    ambient_dimension, degree = points.shape[1], min(subspace_count, _MAX_DEGREE)
    values, gradients = _evaluate_monomials(points, degree)
    # Value over gradient is a first-order distance. Plain values favour flat polynomials in noise.
    stacked_gradients = gradients.flatten(0, 1)
    eigenvalues, eigenvectors = torch.linalg.eigh(stacked_gradients.mH @ stacked_gradients)
    whitening = eigenvectors * eigenvalues.clamp(min=1e-12 * eigenvalues[-1]).rsqrt()
    whitened = values @ whitening
    polynomials = whitening @ torch.linalg.eigh(whitened.mH @ whitened).eigenvectors
    # Vanishing on a subspace imposes one linear constraint per monomial in its coordinates.
    vanishing_count = values.shape[1] - subspace_count * _count_monomials(dimension, degree)
    normals = gradients @ polynomials[:, : max(vanishing_count, ambient_dimension - dimension)]
    return torch.linalg.eigh(normals @ normals.mH).eigenvectors[..., :dimension].mH


def _count_monomials(variable_count: int, degree: int) -> int:
    return math.comb(variable_count + degree - 1, degree)


def _evaluate_monomials(points: Tensor, degree: int) -> tuple[Tensor, Tensor]:
    """Evaluate all M monomials of one degree, (N, M), and their gradients, (N, p, M)."""
    point_count, ambient_dimension = points.shape
    terms = list(combinations_with_replacement(range(ambient_dimension), degree))
    variables = torch.tensor(terms, device=points.device).T
    factors = [points[:, variable] for variable in variables]
    gradients = points.new_zeros(point_count, ambient_dimension, len(terms))
    for position, variable in enumerate(variables):
        partial_product = torch.stack(factors[:position] + factors[position + 1 :]).prod(0)
        gradients.scatter_add_(1, variable.expand(point_count, 1, -1), partial_product[:, None])
    return torch.stack(factors).prod(0), gradients
