"""Orthogonal matching pursuit on the CPU without a Gram matrix.

The signals of a block advance in lockstep, and each step correlates their residuals with all
atoms. This supports dictionaries of any size, and masks, which give each signal a different Gram
matrix.
"""

import numpy as np

from ddl_torch._jit.compilation import kernel
from ddl_torch._jit.simd import (
    LANES,
    inner_kernel,
    load,
    multiply,
    store,
    subtract,
)
from ddl_torch.sparse._kernels.atom_tables import Tables
from ddl_torch.sparse._kernels.blocks_cpu import (
    SIGNAL_BLOCK_SIZE,
    correlate_block,
    dot,
    fill_block,
    load_squared_magnitudes,
    scale_row,
    subtract_multiple,
)
from ddl_torch.sparse._kernels.omp_step import select_best_atom, solve_coefficients


@kernel(error_model="numpy")
def run_omp_residual(
    signals: np.ndarray,
    tolerances: np.ndarray,
    mask: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    tables: Tables,
    order_recursive: bool,
) -> None:
    """Run OMP with an explicit residual and an incremental QR factorisation per signal.

    Args:
        signals: Real signals, or complex ones with interleaved parts, (N, parts·n).
        tolerances: Residual norm at which each signal stops, (N,).
        mask: True at the known entries, (N, parts·n), or (N, 0) if all entries are known.
        indices: Zero-initialised output for the atom indices, (N, sparsity).
        values: Zero-initialised output for the coefficients, (N, parts·sparsity).
        tables: The dictionary's lookup tables.
        order_recursive: Whether to select the atom that reduces the residual most.
    """
    atom_count, width, dtype = len(tables.norms), tables.rows.shape[1], signals.dtype
    part_count, has_mask = len(tables.rows) // atom_count, mask.shape[1] > 0
    max_steps = min(indices.shape[1], signals.shape[1] // part_count)
    residuals, known_entries = (
        np.zeros((SIGNAL_BLOCK_SIZE, width), dtype),
        np.ones((SIGNAL_BLOCK_SIZE, width), dtype),
    )
    rows, signal_indices, signal_norms = (
        np.arange(SIGNAL_BLOCK_SIZE),
        np.arange(SIGNAL_BLOCK_SIZE),
        np.zeros(SIGNAL_BLOCK_SIZE),
    )
    correlations = np.empty((SIGNAL_BLOCK_SIZE, part_count * atom_count), dtype)
    scores = np.empty(atom_count, dtype)
    # Each atom's squared distance from the span of the chosen ones, on the known entries.
    squared_distances = np.empty(
        (SIGNAL_BLOCK_SIZE, atom_count if has_mask or order_recursive else 0), dtype
    )
    # An atom's first part holds all its energy.
    squared_panels = tables.panels[: atom_count // LANES if has_mask else 0] ** 2
    # The QR factorisation of each signal's chosen atoms, R transposed and its diagonal inverted.
    basis = np.empty((part_count * max_steps, SIGNAL_BLOCK_SIZE, width), dtype)
    factors = np.empty((SIGNAL_BLOCK_SIZE, part_count * max_steps, part_count * max_steps), dtype)

    next_signal = 0
    while next_signal < len(signals):
        next_signal, block_count = fill_block(
            signals, tolerances, mask, values, next_signal, residuals, signal_indices, signal_norms
        )
        for row in range(block_count):
            rows[row] = row
            for i in range(mask.shape[1]):
                known_entries[row, i] = mask[signal_indices[row], i]
        if has_mask:
            correlate_block(known_entries, rows[:block_count], squared_panels, squared_distances)
        else:
            squared_distances[:block_count] = 1

        for step in range(max_steps):
            if order_recursive and step:
                correlate_block(
                    basis[part_count * (step - 1)], rows[:block_count], tables.panels, correlations
                )
                for row in rows[:block_count]:
                    _update_squared_distances(squared_distances[row], correlations[row])
            correlate_block(residuals, rows[:block_count], tables.panels, correlations)
            unfinished_count = 0
            for row in rows[:block_count]:
                signal, residual = signal_indices[row], residuals[row]
                best_atom = select_best_atom(
                    correlations[row], squared_distances[row], scores, tables.rounding_floor
                )
                extended = best_atom >= 0 and _extend_basis(
                    tables, best_atom, step, known_entries[row], basis, row, factors[row], residual,
                    values[signal],
                )  # fmt: skip
                if extended:
                    indices[signal, step] = best_atom
                residual_norm = np.sqrt(dot(residual, residual)) * signal_norms[row]
                if extended and step + 1 < max_steps and residual_norm > tolerances[signal]:
                    rows[unfinished_count] = row
                    unfinished_count += 1
                    continue
                selected_count = part_count * (step + extended)
                solve_coefficients(
                    factors[row],
                    indices[signal],
                    values[signal],
                    selected_count,
                    signal_norms[row],
                    tables.norms,
                )
            block_count = unfinished_count
            if block_count == 0:
                break


@inner_kernel
def _update_squared_distances(squared_distances: np.ndarray, overlaps: np.ndarray) -> None:
    for start in range(0, len(squared_distances), LANES):
        squared_overlaps = load_squared_magnitudes(overlaps, start, len(squared_distances))
        store(squared_distances, start, subtract(load(squared_distances, start), squared_overlaps))


@inner_kernel
def _extend_basis(
    tables: Tables,
    best_atom: int,
    step: int,
    known_entries: np.ndarray,
    basis: np.ndarray,
    row: int,
    factor: np.ndarray,
    residual: np.ndarray,
    projections: np.ndarray,
) -> bool:
    """Project an atom's parts out of the residual, or return False if the basis spans it."""
    atom_count = len(tables.norms)
    part_count = len(tables.rows) // atom_count
    for part in range(part_count):
        slot = part_count * step + part
        atom, direction = tables.rows[part * atom_count + best_atom], basis[slot, row]
        for start in range(0, len(atom), LANES):
            store(direction, start, multiply(load(atom, start), load(known_entries, start)))
        for previous in range(slot):
            factor[slot, previous] = dot(basis[previous, row], direction)
            subtract_multiple(direction, factor[slot, previous], basis[previous, row])
        squared_pivot = dot(direction, direction)
        # Both parts have the same pivot.
        if part == 0 and not squared_pivot > tables.rounding_floor:
            return False
        factor[slot, slot] = 1 / np.sqrt(squared_pivot)
        scale_row(direction, factor[slot, slot])
        projections[slot] = dot(direction, residual)
        subtract_multiple(residual, projections[slot], direction)
    return True
