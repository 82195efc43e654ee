"""Batch orthogonal matching pursuit on the CPU.

Each block of signals is correlated with the atoms once; each later step reads one row of the Gram
matrix.
"""

import numpy as np

from ddl_torch._jit.compilation import kernel
from ddl_torch._jit.simd import (
    LANES,
    absolute,
    divide,
    inner_kernel,
    load,
    maximum,
    multiply,
    reduce_max,
    splat,
    store,
    subtract_product,
)
from ddl_torch.sparse._kernels.atom_tables import Tables
from ddl_torch.sparse._kernels.blocks_cpu import (
    SIGNAL_BLOCK_SIZE,
    correlate_block,
    fill_block,
    find_magnitude,
)
from ddl_torch.sparse._kernels.omp_step import select_best_atom, solve_coefficients


@kernel(error_model="numpy")
def run_omp_gram(
    signals: np.ndarray,
    tolerances: np.ndarray,
    mask: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    tables: Tables,
    order_recursive: bool,
) -> np.ndarray:
    """Run batch OMP from the Gram matrix, skipping signals whose atoms are nearly dependent.

    Args:
        signals: Real signals, or complex ones with interleaved parts, (N, parts·n).
        tolerances: Residual norm at which each signal stops, (N,).
        mask: Empty array, (N, 0). This kernel does not support masks.
        indices: Zero-initialised output for the atom indices, (N, sparsity).
        values: Zero-initialised output for the coefficients, (N, parts·sparsity).
        tables: The dictionary's lookup tables, with a Gram matrix.
        order_recursive: Whether to select the atom that reduces the residual most.

    Returns:
        Indices of the skipped signals, whose outputs are invalid.
    """
    sparsity, atom_count, dtype = values.shape[1], len(tables.gram), signals.dtype
    block = np.zeros((SIGNAL_BLOCK_SIZE, tables.rows.shape[1]), dtype)
    rows, signal_indices, signal_norms = (
        np.arange(SIGNAL_BLOCK_SIZE),
        np.arange(SIGNAL_BLOCK_SIZE),
        np.zeros(SIGNAL_BLOCK_SIZE),
    )
    correlations = np.empty((SIGNAL_BLOCK_SIZE, atom_count), dtype)
    # Each atom's squared distance from the span of the chosen ones, and its order-recursive score.
    squared_distances, scores = np.empty((2, atom_count), dtype)
    # Row k holds every atom's inner product with the k-th orthonormalised chosen atom.
    overlaps = np.empty((sparsity, atom_count), dtype)
    # The Cholesky factor of the chosen atoms' Gram matrix, with its diagonal inverted.
    cholesky_factor = np.empty((sparsity, sparsity), dtype)

    next_signal, skipped = 0, np.zeros(len(signals), np.bool_)
    while next_signal < len(signals):
        next_signal, block_count = fill_block(
            signals, tolerances, mask, values, next_signal, block, signal_indices, signal_norms
        )
        correlate_block(block, rows[:block_count], tables.panels, correlations)
        for row in range(block_count):
            signal = signal_indices[row]
            # The residual's energy comes from subtraction, so allow for its rounding.
            max_residual_energy = (
                tolerances[signal] / signal_norms[row]
            ) ** 2 - tables.rounding_floor
            selected_count = _select_atoms(
                correlations[row], tables.gram, max_residual_energy, tables.rounding_floor,
                order_recursive,
                indices[signal], values[signal], overlaps, cholesky_factor, squared_distances,
                scores,
            )  # fmt: skip
            skipped[signal] = selected_count < 0
            solve_coefficients(
                cholesky_factor,
                indices[signal],
                values[signal],
                selected_count,
                signal_norms[row],
                tables.norms,
            )
    return np.flatnonzero(skipped)


@inner_kernel
def _select_atoms(
    correlations: np.ndarray,
    gram: np.ndarray,
    max_residual_energy: float,
    floor: float,
    order_recursive: bool,
    indices: np.ndarray,
    values: np.ndarray,
    overlaps: np.ndarray,
    cholesky_factor: np.ndarray,
    squared_distances: np.ndarray,
    scores: np.ndarray,
) -> int:
    """Select real atoms for one unit signal, and return their count, or -1 if one is dependent.

    `values` receives the signal's projections on the orthonormalised atoms, and `correlations` is
    updated with the residual. A complex atom takes two steps, one for each part.
    """
    atom_count, real_type = len(gram), gram.dtype.type
    zero, min_squared_distance = splat(real_type(0)), splat(real_type(floor))
    residual_energy, is_complex, imaginary_offset = 1.0, len(values) > len(indices), atom_count // 2
    # The order-recursive rule seeks out small pivots, which magnify the Gram matrix's rounding.
    min_squared_pivot = np.sqrt(floor) if order_recursive else floor
    if order_recursive:
        squared_distances[:] = 1
    peaks = zero
    for start in range(0, atom_count, LANES):
        peaks = maximum(absolute(load(correlations, start)), peaks)
    best_atom = find_magnitude(correlations, reduce_max(peaks))

    for step in range(len(values)):
        slot, is_second_part = (step // 2, step % 2 == 1) if is_complex else (step, False)
        if is_second_part:
            best_atom = indices[slot] + imaginary_offset
        elif is_complex:
            best_atom = select_best_atom(
                correlations,
                squared_distances[: imaginary_offset * order_recursive],
                scores[:imaginary_offset],
                floor,
            )
        if best_atom < 0:
            return step
        squared_pivot, repeated = gram[best_atom, best_atom], False
        for previous in range(step):
            inner_product = cholesky_factor[step, previous] = overlaps[previous, best_atom]
            squared_pivot -= inner_product * inner_product
        for previous in range(slot):
            repeated |= indices[previous] == best_atom
        dependent = repeated or not squared_pivot > min_squared_pivot
        # Only under the standard rule does a negligible correlation imply that all others are.
        if not (
            is_complex or abs(correlations[best_atom]) > floor or (order_recursive and dependent)
        ):
            return step
        if dependent:
            return -1
        if not is_second_part:
            indices[slot] = best_atom
        inverse_pivot = real_type(1) / np.sqrt(squared_pivot)
        projection = correlations[best_atom] * inverse_pivot
        cholesky_factor[step, step], values[step] = inverse_pivot, projection
        residual_energy -= projection * projection
        converged = max_residual_energy > 0 and residual_energy <= max_residual_energy
        if step + 1 == len(values) or (converged and is_second_part == is_complex):
            break

        # One pass orthonormalises the new atom, updates the correlations and finds their peak.
        peaks = zero
        for start in range(0, atom_count, LANES):
            overlap = load(gram, best_atom * atom_count + start)
            for previous in range(step):
                entries = load(overlaps, previous * atom_count + start)
                overlap = subtract_product(overlap, splat(cholesky_factor[step, previous]), entries)
            overlap = multiply(overlap, splat(inverse_pivot))
            store(overlaps, step * atom_count + start, overlap)
            updated = subtract_product(load(correlations, start), splat(projection), overlap)
            store(correlations, start, updated)
            score = absolute(updated)
            if order_recursive:
                squared_distance = subtract_product(
                    load(squared_distances, start), overlap, overlap
                )
                store(squared_distances, start, squared_distance)
                score = divide(
                    multiply(score, score), maximum(squared_distance, min_squared_distance)
                )
                store(scores, start, score)
            peaks = maximum(score, peaks)
        best_atom = find_magnitude(scores if order_recursive else correlations, reduce_max(peaks))
    return step + 1
