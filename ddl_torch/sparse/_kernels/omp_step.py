"""Steps shared by both CPU kernels of OMP: atom selection and back-substitution."""

import numpy as np

from ddl_torch._jit.simd import (
    LANES,
    add,
    divide,
    inlined_kernel,
    load,
    maximum,
    reduce_max,
    select_greater,
    splat,
    store,
)
from ddl_torch.sparse._kernels.blocks_cpu import find_magnitude, load_squared_magnitudes


@inlined_kernel
def select_best_atom(
    correlations: np.ndarray, squared_distances: np.ndarray, scores: np.ndarray, floor: float
) -> int:
    """Select the atom that maximises |correlation|² / squared distance.

    Args:
        correlations: Correlations with the residual, (K,), or (2·K,) with the real parts first.
        squared_distances: Each atom's squared distance from the span of the selected atoms, (K,),
            or an empty array to omit the division.
        scores: Scratch buffer, (K,).
        floor: Rounding floor of the dtype.

    Returns:
        The atom's index, or -1 if the best score is rounding error.
    """
    real_type = correlations.dtype.type
    peaks = zero = splat(real_type(0))
    floor_vector = splat(real_type(floor))
    for start in range(0, len(scores), LANES):
        score = load_squared_magnitudes(correlations, start, len(scores))
        if len(squared_distances):
            # Adding the floor breaks ties in favour of the atom with the smaller coefficient.
            squared_distance = load(squared_distances, start)
            score = select_greater(
                squared_distance,
                floor_vector,
                divide(score, add(squared_distance, floor_vector)),
                zero,
            )
        store(scores, start, score)
        peaks = maximum(score, peaks)
    peak = reduce_max(peaks)
    return find_magnitude(scores, peak) if peak > floor**2 else -1


@inlined_kernel
def solve_coefficients(
    cholesky_factor: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    selected_count: int,
    signal_norm: float,
    atom_norms: np.ndarray,
) -> None:
    """Convert a unit signal's projections to the coefficients of the unnormalised problem.

    Args:
        cholesky_factor: Lower Cholesky factor of the selected atoms' Gram matrix, with its
            diagonal inverted.
        indices: Indices of the selected atoms, (sparsity,).
        values: Projections on the orthonormalised atoms, (parts·sparsity,), overwritten with the
            coefficients.
        selected_count: Number of valid entries in `values`. A complex atom has two.
        signal_norm: Euclidean norm of the signal.
        atom_norms: Original atom norms, (K,).
    """
    for slot in range(selected_count - 1, -1, -1):
        value = values[slot]
        for later_slot in range(slot + 1, selected_count):
            value -= cholesky_factor[later_slot, slot] * values[later_slot]
        values[slot] = value * cholesky_factor[slot, slot]
    for slot in range(selected_count):
        atom = indices[slot // 2 if len(values) > len(indices) else slot]
        values[slot] *= signal_norm / atom_norms[atom]
