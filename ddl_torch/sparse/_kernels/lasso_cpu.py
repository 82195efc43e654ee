"""Numba backend of the active-set lasso: selection of the entering atom."""

import numpy as np
import torch
from torch import Tensor

from ddl_torch._jit.compilation import kernel, run_in_parallel
from ddl_torch._jit.simd import (
    LANES,
    absolute,
    convert_to_double,
    inlined_kernel,
    inner_kernel,
    load,
    maximum,
    multiply,
    multiply_add,
    reduce_max,
    reduce_sum,
    select_greater,
    splat,
    store,
    subtract_product,
)
from ddl_torch.sparse._kernels.atom_tables import Tables, view_as_real_rows
from ddl_torch.sparse._kernels.blocks_cpu import (
    SIGNAL_BLOCK_SIZE,
    correlate_block,
    dot,
    fill_block,
    find_magnitude,
    load_squared_magnitudes,
    subtract_multiple,
)
from ddl_torch.sparse._kernels.lasso_step import (
    ActiveSet,
    add_entering_atom,
    compute_excess_correlation,
    create_active_set,
    write_code,
)
from ddl_torch.sparse.codes import SparseCodes
from ddl_torch.sparse.prepared_atoms import UnitAtoms
from ddl_torch.sparse.validation import FLOAT64_ROUNDING_FLOOR

# Without a Gram matrix, each segment of this many atoms yields one candidate per SIMD lane.
_SEGMENT_SIZE = 128 * LANES


def solve_lasso_cpu(
    signals: Tensor,
    unit_dictionary: UnitAtoms,
    weight: float,
    tolerance: float,
    capacity: int,
    max_steps: int,
) -> SparseCodes:
    """Solve the lasso for one chunk of signals with the Numba kernels.

    Args:
        signals: CPU signals in the dictionary's dtype, (N, n).
        unit_dictionary: The normalised atoms.
        weight: Weight of the l1 term.
        tolerance: Relative amount by which a correlation must exceed `weight` for its atom to
            enter.
        capacity: Maximum size of a signal's active set.
        max_steps: Maximum number of atoms that enter, per signal.

    Returns:
        Codes with at most `capacity` slots. A complex atom may occupy several slots.
    """
    tables, out = unit_dictionary.tables, SparseCodes.zeros(len(signals), capacity, signals)
    solve = _solve_by_gram if len(tables.gram) and not signals.is_complex() else _solve_by_residual
    # No atom can enter for a signal whose norm is below this.
    min_norms = (weight / unit_dictionary.norms[unit_dictionary.relative_norms.argmax()]).expand(
        len(signals)
    )
    empty_mask, active_counts = (
        torch.empty(len(signals), 0, dtype=torch.bool),
        torch.ones(len(signals)).long(),
    )
    per_signal_tensors = (
        view_as_real_rows(signals),
        min_norms,
        empty_mask,
        out.indices,
        view_as_real_rows(out.values),
        active_counts,
    )
    arrays = [x.contiguous().numpy() for x in per_signal_tensors]

    def solve_range(start: int, stop: int) -> None:
        solve(*(x[start:stop] for x in arrays), tables, weight, tolerance, max_steps)

    run_in_parallel(solve_range, len(signals))
    slot_count = max(1, int(active_counts.max()))
    return SparseCodes(
        out.indices[:, :slot_count].contiguous(), out.values[:, :slot_count].contiguous()
    )


@kernel(error_model="numpy")
def _solve_by_gram(
    signals: np.ndarray,
    min_norms: np.ndarray,
    mask: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    active_counts: np.ndarray,
    tables: Tables,
    weight: float,
    tolerance: float,
    max_steps: int,
) -> None:
    block = np.zeros((SIGNAL_BLOCK_SIZE, tables.rows.shape[1]), signals.dtype)
    rows, signal_indices, signal_norms = (
        np.arange(SIGNAL_BLOCK_SIZE),
        np.arange(SIGNAL_BLOCK_SIZE),
        np.zeros(SIGNAL_BLOCK_SIZE),
    )
    correlations = np.empty((SIGNAL_BLOCK_SIZE, len(tables.gram)), signals.dtype)
    scores = np.empty(len(tables.gram), signals.dtype)
    active = create_active_set(indices.shape[1])

    next_signal = 0
    while next_signal < len(signals):
        next_signal, block_count = fill_block(
            signals, min_norms, mask, values, next_signal, block, signal_indices, signal_norms
        )
        correlate_block(block, rows[:block_count], tables.panels, correlations)
        for row in range(block_count):
            signal = signal_indices[row]
            active_counts[signal] = _solve_signal_by_gram(
                active, correlations[row], scores, values[signal], tables,
                weight / signal_norms[row], tolerance, max_steps,
            )  # fmt: skip
            write_code(
                active,
                active_counts[signal],
                tables,
                signal_norms[row],
                indices[signal],
                values[signal],
            )


@inner_kernel
def _solve_signal_by_gram(
    active: ActiveSet,
    correlations: np.ndarray,
    scores: np.ndarray,
    coefficients: np.ndarray,
    tables: Tables,
    weight: float,
    tolerance: float,
    max_steps: int,
) -> int:
    """Solve for one unit signal from its correlations, and return the number of active atoms."""
    gram, atom_count, active_count = tables.gram, len(tables.gram), 0
    for _ in range(max_steps):
        for slot in range(active_count):
            coefficients[slot] = active.phases[slot].real * active.magnitudes[slot]
        # Recompute the residual's correlations at each step, so rounding does not accumulate.
        peaks = splat(gram.dtype.type(0))
        for start in range(0, atom_count, LANES):
            score = load(correlations, start)
            for slot in range(active_count):
                entries = load(gram, active.atoms[slot] * atom_count + start)
                score = subtract_product(score, splat(coefficients[slot]), entries)
            score = multiply(score, load(tables.relative_norms, start))
            store(scores, start, score)
            peaks = maximum(absolute(score), peaks)
        best_atom = find_magnitude(scores, reduce_max(peaks))
        coefficients[:active_count] = 0

        correlation = scores[best_atom] / tables.relative_norms[best_atom]
        excess = compute_excess_correlation(
            active, active_count, tables, best_atom, abs(correlation), weight, tolerance
        )
        if not excess:
            break
        sign = np.sign(correlation)
        active.atoms[active_count], active.phases[active_count] = best_atom, sign
        for slot in range(active_count + 1):
            product = gram[active.atoms[slot], best_atom]
            active.products[slot] = sign * active.phases[slot].real * product
        active_count = add_entering_atom(active, active_count, excess, tables.rounding_floor)
    return active_count


@kernel(error_model="numpy")
def _solve_by_residual(
    signals: np.ndarray,
    min_norms: np.ndarray,
    mask: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    active_counts: np.ndarray,
    tables: Tables,
    weight: float,
    tolerance: float,
    max_steps: int,
) -> None:
    """Alternate between correlating with all atoms and solving over the best-correlated ones."""
    capacity, dtype = indices.shape[1], signals.dtype
    block = np.zeros((SIGNAL_BLOCK_SIZE, tables.rows.shape[1]), dtype)
    rows, signal_indices, signal_norms = (
        np.arange(SIGNAL_BLOCK_SIZE),
        np.arange(SIGNAL_BLOCK_SIZE),
        np.zeros(SIGNAL_BLOCK_SIZE),
    )
    correlations = np.empty((SIGNAL_BLOCK_SIZE, len(tables.rows)), dtype)
    candidates = np.empty(LANES * (len(tables.norms) // _SEGMENT_SIZE + 1) + capacity, np.intp)
    scratch = np.empty(LANES, dtype)
    active_sets = [create_active_set(capacity) for _ in range(SIGNAL_BLOCK_SIZE)]

    next_signal = 0
    while next_signal < len(signals):
        next_signal, block_count = fill_block(
            signals, min_norms, mask, values, next_signal, block, signal_indices, signal_norms
        )
        residuals, remaining_steps = block.copy(), np.full(SIGNAL_BLOCK_SIZE, max_steps)
        for row in range(block_count):
            rows[row], active_counts[signal_indices[row]] = row, 0
        while block_count:
            correlate_block(residuals, rows[:block_count], tables.panels, correlations)
            unfinished_count = 0
            for row in rows[:block_count]:
                signal, active = signal_indices[row], active_sets[row]
                candidate_count = _select_candidates(
                    candidates, correlations[row], tables.relative_norms, scratch
                )
                # Active atoms are candidates too: they may leave and re-enter, or need a new phase.
                for slot in range(active_counts[signal]):
                    candidates[candidate_count + slot] = active.atoms[slot]
                active_counts[signal], step_count = _solve_on_candidates(
                    candidates[: candidate_count + active_counts[signal]], active,
                    active_counts[signal], block[row], residuals[row], tables,
                    weight / signal_norms[row], tolerance, remaining_steps[row],
                )  # fmt: skip
                remaining_steps[row] -= step_count
                if step_count:
                    rows[unfinished_count] = row
                    unfinished_count += 1
                else:
                    signal_norm = signal_norms[row]
                    write_code(
                        active,
                        active_counts[signal],
                        tables,
                        signal_norm,
                        indices[signal],
                        values[signal],
                    )
            block_count = unfinished_count


@inner_kernel
def _select_candidates(
    candidates: np.ndarray,
    correlations: np.ndarray,
    relative_norms: np.ndarray,
    scratch: np.ndarray,
) -> int:
    """Write the best atom of each lane of each segment to `candidates`, and return their count."""
    real_type, candidate_count = relative_norms.dtype.type, 0
    for segment_start in range(0, len(relative_norms), _SEGMENT_SIZE):
        peaks = peak_offsets = splat(real_type(0))
        for start in range(
            segment_start, min(segment_start + _SEGMENT_SIZE, len(relative_norms)), LANES
        ):
            atom_norms = load(relative_norms, start)
            squares = load_squared_magnitudes(correlations, start, len(relative_norms))
            score = multiply(squares, multiply(atom_norms, atom_norms))
            peak_offsets = select_greater(
                score, peaks, splat(real_type(start - segment_start)), peak_offsets
            )
            peaks = maximum(score, peaks)
        store(scratch, 0, peak_offsets)
        for lane in range(LANES):
            candidates[candidate_count + lane] = segment_start + int(scratch[lane]) + lane
        candidate_count += LANES
    return candidate_count


@inner_kernel
def _solve_on_candidates(
    candidates: np.ndarray,
    active: ActiveSet,
    active_count: int,
    signal: np.ndarray,
    residual: np.ndarray,
    tables: Tables,
    weight: float,
    tolerance: float,
    max_steps: int,
) -> tuple[int, int]:
    """Add candidates until none can enter, and return the counts of active atoms and of steps."""
    for step in range(max_steps):
        best_atom, correlation, peak = 0, 0j, 0.0
        for atom in candidates:
            product = _correlate_atom(residual, tables, atom)
            score = (product.real**2 + product.imag**2) * tables.relative_norms[atom] ** 2
            if score > peak:
                best_atom, correlation, peak = atom, product, score
        excess = compute_excess_correlation(
            active, active_count, tables, best_atom, abs(correlation), weight, tolerance
        )
        if not excess:
            return active_count, step
        active.atoms[active_count], active.phases[active_count] = (
            best_atom,
            correlation / abs(correlation),
        )
        _compute_inner_products(active, active_count, tables.rows, len(tables.norms))
        active_count = add_entering_atom(active, active_count, excess, FLOAT64_ROUNDING_FLOOR)

        for start in range(0, len(signal), LANES):
            store(residual, start, load(signal, start))
        for slot in range(active_count):
            coefficient = active.phases[slot] * active.magnitudes[slot]
            _subtract_atom(residual, coefficient, tables, active.atoms[slot])
    return active_count, max_steps


@inner_kernel
def _compute_inner_products(
    active: ActiveSet, active_count: int, rows: np.ndarray, atom_count: int
) -> None:
    """Fill `active.products` in double precision, so that steps follow the true residual."""
    entering_atom = rows[active.atoms[active_count]]
    for slot in range(active_count + 1):
        atom, relative_phase = (
            active.atoms[slot],
            active.phases[slot] * active.phases[active_count].conjugate(),
        )
        active.products[slot] = relative_phase.real * _dot_in_double(entering_atom, rows[atom])
        if relative_phase.imag:
            active.products[slot] += relative_phase.imag * _dot_in_double(
                entering_atom, rows[atom + atom_count]
            )


@inlined_kernel
def _dot_in_double(a: np.ndarray, b: np.ndarray) -> float:
    sums = splat(0.0)
    for start in range(0, len(a), LANES):
        sums = multiply_add(
            convert_to_double(load(a, start)), convert_to_double(load(b, start)), sums
        )
    return reduce_sum(sums)


@inlined_kernel
def _correlate_atom(row: np.ndarray, tables: Tables, atom: int) -> complex:
    imaginary_row = atom + len(tables.norms)
    imaginary = dot(row, tables.rows[imaginary_row]) if imaginary_row < len(tables.rows) else 0.0
    return complex(dot(row, tables.rows[atom]), imaginary)


@inlined_kernel
def _subtract_atom(row: np.ndarray, coefficient: complex, tables: Tables, atom: int) -> None:
    subtract_multiple(row, coefficient.real, tables.rows[atom])
    if coefficient.imag:
        subtract_multiple(row, coefficient.imag, tables.rows[atom + len(tables.norms)])
