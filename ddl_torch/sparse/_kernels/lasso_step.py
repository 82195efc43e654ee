"""One signal's active set in the lasso's CPU kernels, and its updates."""

from typing import NamedTuple

import numpy as np

from ddl_torch._jit.compilation import kernel
from ddl_torch._jit.simd import (
    LANES,
    inlined_kernel,
    inner_kernel,
    load,
    splat,
    store,
    subtract_product,
)
from ddl_torch.sparse._kernels.atom_tables import Tables
from ddl_torch.sparse._kernels.blocks_cpu import dot, scale_row, subtract_multiple
from ddl_torch.sparse.validation import MIN_L1_WEIGHT


class ActiveSet(NamedTuple):
    """One signal's active set. Active atoms fill the first slots; the entering atom takes the next.

    Attributes:
        atoms: Atom index of each slot, (width,), where width is the capacity padded to `LANES`.
        phases: Sign or phase by which each unit atom is multiplied, (width,).
        magnitudes: Non-negative coefficients of the phase-aligned unit atoms, (width,).
        products: Inner product of each phase-aligned atom with the entering one, (width,).
        inverse_factor: Matrix R, (capacity, width), such that RᵀR is the inverse Gram matrix of
            the active atoms. Columns beyond the active slots are zero.
        row_weights: Scratch buffer, (width,).
        direction: Scratch buffer, (width,).
    """

    atoms: np.ndarray
    phases: np.ndarray
    magnitudes: np.ndarray
    products: np.ndarray
    inverse_factor: np.ndarray
    row_weights: np.ndarray
    direction: np.ndarray


@kernel()
def create_active_set(capacity: int) -> ActiveSet:
    """Allocate an empty active set.

    Args:
        capacity: Maximum number of slots in use, including the entering atom's.

    Returns:
        The active set, with an uninitialised `inverse_factor`.
    """
    # In double precision, because similar atoms make the small system ill-conditioned.
    width = _round_up_to_lanes(capacity)
    return ActiveSet(
        np.zeros(width, np.intp),
        np.zeros(width, np.complex128),
        np.zeros(width),
        np.zeros(width),
        np.empty((capacity, width)),
        np.zeros(width),
        np.zeros(width),
    )


@inlined_kernel
def compute_excess_correlation(
    active: ActiveSet,
    active_count: int,
    tables: Tables,
    atom: int,
    correlation: float,
    weight: float,
    tolerance: float,
) -> float:
    """Compute how far a unit atom's correlation exceeds its entry threshold.

    Args:
        active: The signal's active set.
        active_count: Number of active atoms.
        tables: The dictionary's lookup tables.
        atom: Index of the candidate atom.
        correlation: Magnitude of the unit atom's correlation with the residual.
        weight: Weight of the l1 term, divided by the signal's norm.
        tolerance: Excess, relative to the threshold, that is ignored.

    Returns:
        The excess, or 0 if it is within `tolerance` or rounding error, or if the set is full.
    """
    threshold, l1_norm = max(weight / tables.norms[atom], tables.rounding_floor, MIN_L1_WEIGHT), 0.0
    for slot in range(active_count):
        l1_norm += active.magnitudes[slot]
    excess, rounding_error = correlation - threshold, tables.rounding_floor * max(1, l1_norm / 4)
    can_enter = active_count < len(active.inverse_factor) and excess > max(
        tolerance * threshold, rounding_error
    )
    return excess if can_enter else 0.0


@inner_kernel
def add_entering_atom(
    active: ActiveSet, active_count: int, excess: float, min_squared_pivot: float
) -> int:
    """Increase the entering atom's coefficient until its excess correlation is zero.

    Args:
        active: Active set, updated in place. Slot `active_count` holds the entering atom.
        active_count: Number of active atoms, without the entering one.
        excess: Amount by which the entering atom's correlation exceeds its threshold.
        min_squared_pivot: Lower bound on its squared distance from the span of the active atoms.

    Returns:
        The new number of active atoms. Atoms whose coefficient reached zero have been removed.
    """
    inverse_factor, magnitudes, direction = (
        active.inverse_factor,
        active.magnitudes,
        active.direction,
    )
    magnitudes[active_count] = 0
    while True:
        width = _round_up_to_lanes(active_count + 1)
        squared_pivot = active.products[active_count]
        for row in range(active_count):
            overlap = active.row_weights[row] = dot(inverse_factor[row], active.products[:width])
            squared_pivot -= overlap * overlap
        # If the active atoms span the entering one, it grows until one of them leaves.
        squared_pivot = max(squared_pivot, min_squared_pivot)
        _combine_rows(active, active_count, width)
        direction[active_count] = 1

        step_length, leaving_slot = max(excess / squared_pivot, 0), -1
        for slot in range(active_count):
            if magnitudes[slot] + step_length * direction[slot] < 0 and direction[slot] < 0:
                step_length, leaving_slot = max(magnitudes[slot] / -direction[slot], 0), slot
        subtract_multiple(magnitudes, -step_length, direction[:width])
        if leaving_slot < 0:
            scale_row(direction[:width], 1 / np.sqrt(squared_pivot))
            zero = splat(0.0)
            for start in range(0, inverse_factor.shape[1], LANES):
                store(
                    inverse_factor[active_count],
                    start,
                    load(direction, start) if start < width else zero,
                )
            return active_count + 1
        excess -= step_length * squared_pivot
        _remove_atom(active, active_count, leaving_slot)
        active_count -= 1


@inner_kernel
def _remove_atom(active: ActiveSet, active_count: int, leaving_slot: int) -> None:
    """Reflect the leaving atom's column into the last row, drop both, and compact the slots."""
    inverse_factor, normal, last_slot, width = (
        active.inverse_factor,
        active.row_weights,
        active_count - 1,
        _round_up_to_lanes(active_count),
    )
    squared_norm = 0.0
    for row in range(active_count):
        normal[row] = inverse_factor[row, leaving_slot]
        squared_norm += normal[row] ** 2
    signed_norm = np.copysign(np.sqrt(squared_norm), normal[last_slot])
    normal[last_slot] += signed_norm
    _combine_rows(active, active_count, width)
    factor = -1 / (signed_norm * normal[last_slot])
    for row in range(last_slot):
        subtract_multiple(inverse_factor[row], factor * normal[row], active.direction[:width])
    for row in range(last_slot):
        inverse_factor[row, leaving_slot] = inverse_factor[row, last_slot]
        inverse_factor[row, last_slot] = 0
    for target, source in ((leaving_slot, last_slot), (last_slot, active_count)):
        active.atoms[target], active.phases[target] = active.atoms[source], active.phases[source]
        active.magnitudes[target], active.products[target] = (
            active.magnitudes[source],
            active.products[source],
        )


@inlined_kernel
def _combine_rows(active: ActiveSet, active_count: int, width: int) -> None:
    """Set `direction` to -row_weights · inverse_factor."""
    inverse_factor = active.inverse_factor
    for start in range(0, width, LANES):
        sums = splat(0.0)
        for row in range(active_count):
            entries = load(inverse_factor, row * inverse_factor.shape[1] + start)
            sums = subtract_product(sums, splat(active.row_weights[row]), entries)
        store(active.direction, start, sums)


@inner_kernel
def write_code(
    active: ActiveSet,
    active_count: int,
    tables: Tables,
    signal_norm: float,
    indices: np.ndarray,
    values: np.ndarray,
) -> None:
    """Write the active set as a code for the unnormalised signal and atoms.

    Args:
        active: The signal's active set.
        active_count: Number of active atoms.
        tables: The dictionary's lookup tables.
        signal_norm: Euclidean norm of the signal.
        indices: Output for the atom indices, (capacity,).
        values: Output for the coefficients, (capacity,), or (2·capacity,) with interleaved real
            and imaginary parts.
    """
    for slot in range(active_count):
        atom = indices[slot] = active.atoms[slot]
        value = active.phases[slot] * (active.magnitudes[slot] * signal_norm / tables.norms[atom])
        if len(values) == len(indices):
            values[slot] = value.real
        else:
            values[2 * slot], values[2 * slot + 1] = value.real, value.imag


@inlined_kernel
def _round_up_to_lanes(count: int) -> int:
    return (count + LANES - 1) // LANES * LANES
