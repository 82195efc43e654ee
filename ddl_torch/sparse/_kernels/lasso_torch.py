"""The lasso's active-set method in plain torch, for any device."""

from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from ddl_torch.sparse.codes import SparseCodes
from ddl_torch.sparse.prepared_atoms import UnitAtoms
from ddl_torch.sparse.validation import (
    MIN_L1_WEIGHT,
    compute_squared_magnitude,
    get_rounding_floor,
    normalise_rows,
)


@dataclass
class _ActiveSets:
    """The active sets of N unfinished signals, in S slots. A free slot has phase 0."""

    signal_indices: Tensor  # (N,): rows of the chunk
    indices: Tensor  # (N, S)
    phases: Tensor  # (N, S)
    magnitudes: Tensor  # (N, S): coefficients of the phase-aligned unit atoms
    inverse_factor: Tensor  # (N, S, S): R, where RᵀR is the active atoms' inverse Gram matrix
    entering_slot: Tensor  # (N,): slot of the atom that has not finished entering, or -1

    def select_rows(self, rows: Tensor) -> _ActiveSets:
        return _ActiveSets(*(getattr(self, field.name)[rows] for field in fields(self)))

    def add_slot(self) -> None:
        self.indices, self.phases, self.magnitudes = (
            pad(x, (0, 1)) for x in (self.indices, self.phases, self.magnitudes)
        )
        self.inverse_factor = pad(self.inverse_factor, (0, 1, 0, 1))


def solve_lasso_torch(
    signals: Tensor,
    unit_dictionary: UnitAtoms,
    weight: float,
    tolerance: float,
    capacity: int,
    max_steps: int,
) -> SparseCodes:
    """Solve the lasso for one chunk of signals, adding or removing one atom per signal and step.

    Args:
        signals: Signals in the dictionary's dtype, (N, n).
        unit_dictionary: The normalised atoms.
        weight: Weight of the l1 term.
        tolerance: Relative amount by which a correlation must exceed `weight` for its atom to
            enter.
        capacity: Maximum size of a signal's active set.
        max_steps: Maximum number of steps.

    Returns:
        Codes with at most `capacity` slots. A complex atom may occupy several slots.
    """
    signal_count, floor = len(signals), get_rounding_floor(signals.dtype)
    # The small systems can be ill-conditioned, and cost little beside the correlations.
    precise_dtype = torch.promote_types(
        signals.dtype, signals.dtype if signals.is_mps else torch.float64
    )
    targets, signal_norms = normalise_rows(signals.to(precise_dtype))
    atoms, conjugate_atoms = (
        unit_dictionary.rows.to(precise_dtype),
        unit_dictionary.rows.mH.resolve_conj(),
    )
    squared_relative_norms = unit_dictionary.relative_norms.square()
    out = SparseCodes.zeros(signal_count, capacity, signals)
    sets = _ActiveSets(
        torch.arange(signal_count, device=signals.device),
        out.indices.new_zeros(signal_count, 1),
        targets.new_zeros(signal_count, 1),
        signal_norms.new_zeros(signal_count, 1),
        signal_norms.new_zeros(signal_count, 1, 1),
        out.indices.new_full((signal_count,), -1),
    )

    for step in range(max_steps + 1):
        if sets.magnitudes.shape[1] < capacity and sets.phases.all(1).any():
            sets.add_slot()
        codes = SparseCodes(sets.indices, sets.phases * sets.magnitudes)
        residuals = targets[sets.signal_indices] - codes.synthesise(atoms)
        scores = compute_squared_magnitude(residuals.to(signals.dtype) @ conjugate_atoms)
        needs_new_atom = sets.entering_slot < 0
        has_free_slot, free_slot = (sets.phases == 0).max(1)
        slot = torch.where(needs_new_atom, free_slot, sets.entering_slot)
        slot_index = torch.arange(len(slot), device=slot.device), slot
        best_atom = torch.where(
            needs_new_atom, scores.mul_(squared_relative_norms).argmax(1), sets.indices[slot_index]
        )
        correlation = torch.linalg.vecdot(atoms[best_atom], residuals)
        phase = torch.where(needs_new_atom, correlation.sgn(), sets.phases[slot_index])
        threshold = weight / signal_norms[sets.signal_indices] / unit_dictionary.norms[best_atom]
        threshold.clamp_(min=max(floor, MIN_L1_WEIGHT))
        excess = (correlation * phase.conj()).real - threshold

        rounding_error = floor * (sets.magnitudes.sum(1) / 4).clamp_(min=1)
        unfinished = ~needs_new_atom | (
            has_free_slot & (excess > rounding_error.maximum(tolerance * threshold))
        )
        unfinished &= step < max_steps
        finished_rows, slot_count = sets.signal_indices[~unfinished], sets.magnitudes.shape[1]
        out.indices[finished_rows, :slot_count] = codes.indices[~unfinished]
        values = (
            codes.values[~unfinished]
            * signal_norms[finished_rows, None]
            / unit_dictionary.norms[codes.indices[~unfinished]]
        )
        out.values[finished_rows, :slot_count] = values.to(signals.dtype)
        if len(finished_rows) == len(unfinished):
            break
        sets.indices[slot_index], sets.phases[slot_index], sets.entering_slot = (
            best_atom,
            phase,
            slot,
        )
        if len(finished_rows):
            sets, excess = sets.select_rows(unfinished), excess[unfinished]
        _update_active_sets(sets, atoms, excess, get_rounding_floor(precise_dtype))
    return _compact_slots(out)


def _update_active_sets(
    sets: _ActiveSets, atoms: Tensor, excess: Tensor, min_squared_pivot: float
) -> None:
    """Grow each entering coefficient until its excess correlation is zero or an atom leaves."""
    rows, slot_count = torch.arange(len(excess), device=excess.device), sets.magnitudes.shape[1]
    aligned_atoms = atoms[sets.indices].mul_(sets.phases[..., None])
    products = torch.linalg.vecdot(
        aligned_atoms[rows, sets.entering_slot, None], aligned_atoms
    ).real
    overlaps = torch.linalg.vecdot(sets.inverse_factor, products[:, None])
    squared_pivot = (products[rows, sets.entering_slot] - overlaps.square().sum(1)).clamp_(
        min=min_squared_pivot
    )
    direction = (
        one_hot(sets.entering_slot, slot_count) - (overlaps[:, None] @ sets.inverse_factor)[:, 0]
    )
    max_step_length, leaving_slot = torch.where(
        direction < 0, sets.magnitudes / -direction, torch.inf
    ).min(1)
    step_length = (excess / squared_pivot).clamp_(min=0)
    sets.magnitudes.addcmul_(
        torch.minimum(step_length, max_step_length)[:, None], direction
    ).clamp_(min=0)

    has_entered = step_length <= max_step_length
    sets.inverse_factor[rows, sets.entering_slot] = (
        direction * (has_entered * squared_pivot.rsqrt())[:, None]
    )
    sets.entering_slot[has_entered] = -1
    rows, leaving_slot = rows[~has_entered], leaving_slot[~has_entered]
    # A Householder reflection maps the leaving atom's column onto its row; both are then zeroed.
    inverse_factor, normal = sets.inverse_factor[rows], sets.inverse_factor[rows, :, leaving_slot]
    diagonal = sets.inverse_factor[rows, leaving_slot, leaving_slot]
    normal += one_hot(leaving_slot, slot_count) * normal.norm(dim=1).copysign(diagonal)[:, None]
    normal = normalise_rows(normal)[0][:, None]
    sets.inverse_factor[rows] = inverse_factor.baddbmm_(
        normal.mT, normal @ inverse_factor, alpha=-2
    )
    sets.inverse_factor[rows, leaving_slot] = sets.inverse_factor[rows, :, leaving_slot] = 0
    sets.phases[rows, leaving_slot] = sets.magnitudes[rows, leaving_slot] = 0


def _compact_slots(codes: SparseCodes) -> SparseCodes:
    """Move the non-zero coefficients to the first slots, and drop the slots that no code uses."""
    is_used = codes.values != 0
    order = is_used.argsort(dim=1, descending=True, stable=True)[
        :, : max(1, int(is_used.sum(1).max()))
    ]
    return SparseCodes(codes.indices.gather(1, order), codes.values.gather(1, order))
