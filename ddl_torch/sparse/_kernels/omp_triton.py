"""OMP of real signals on CUDA: one matrix product and one kernel per step."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ddl_torch.sparse.codes import SparseCodes
from ddl_torch.sparse.prepared_atoms import UnitAtoms
from ddl_torch.sparse.validation import get_rounding_floor, normalise_rows

MAX_SIGNAL_LENGTH = 1024  # a Triton program holds entire signals in registers
_ENTRIES_PER_PROGRAM, _ATOM_BLOCK_SIZE = 512, 256


@triton.jit(do_not_specialize=["signal_count", "step"])
def _omp_step_kernel(
    correlations: tl.tensor,
    squared_distances: tl.tensor,
    mask: tl.tensor,
    atoms: tl.tensor,
    residual_limits: tl.tensor,
    residuals: tl.tensor,
    basis: tl.tensor,
    inverse_factor: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    signal_count: tl.int32,
    step: tl.int32,
    atom_count: tl.int32,
    signal_length: tl.int32,
    sparsity: tl.int32,
    FLOOR: tl.constexpr,
    ROWS: tl.constexpr,
    ATOMS: tl.constexpr,
    ENTRIES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """Perform one step of `run_omp_torch`, but store the inverse factor to avoid a final solve.

    A finished signal is marked by an infinite residual limit.
    """
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row_valid = row < signal_count
    real_type = residuals.dtype.element_ty
    best_score, best_atom = tl.zeros((ROWS,), real_type), tl.zeros((ROWS,), tl.int32)
    for block_start in range(0, atom_count, ATOMS):
        atom = block_start + tl.arange(0, ATOMS)
        offsets, in_bounds = (
            row[:, None] * atom_count + atom,
            row_valid[:, None] & (atom < atom_count),
        )
        scores = tl.load(correlations + offsets, in_bounds, 0)
        scores *= scores
        if squared_distances is not None:
            squared_distance = tl.load(squared_distances + offsets, in_bounds, 1)
            scores = tl.where(
                squared_distance > FLOOR, scores / (tl.abs(squared_distance) + FLOOR), 0
            )
        peak, peak_index = tl.max(scores, 1, return_indices=True)
        best_atom = tl.where(peak > best_score, block_start + peak_index, best_atom)
        best_score = tl.where(peak > best_score, peak, best_score)

    entry, slot = tl.arange(0, ENTRIES), tl.arange(0, SLOTS)
    entries, has_entry = (
        row[:, None] * signal_length + entry,
        row_valid[:, None] & (entry < signal_length),
    )
    slots, has_slot = row[:, None] * sparsity + slot, row_valid[:, None] & (slot < sparsity)
    direction = tl.load(atoms + best_atom[:, None] * signal_length + entry, has_entry, 0)
    if mask is not None:
        direction = tl.where(tl.load(mask + entries, has_entry, 0), direction, 0)
    column = tl.zeros((ROWS, SLOTS), real_type) + (slot == step).to(real_type)
    for _ in range(step):
        basis_vector = tl.load(basis + entries, has_entry, 0)
        overlap = tl.sum(basis_vector * direction, 1)[:, None]
        direction -= overlap * basis_vector
        column -= overlap * tl.load(inverse_factor + slots, has_slot, 0)
        basis += signal_count * signal_length
        inverse_factor += signal_count * sparsity

    residual, limit = (
        tl.load(residuals + entries, has_entry, 0),
        tl.load(residual_limits + row, row_valid, 0),
    )
    squared_pivot = tl.sum(direction * direction, 1)
    active = (best_score > FLOOR * FLOOR) & (squared_pivot > FLOOR)
    active &= tl.sum(residual * residual, 1) > limit * limit
    inverse_pivot = tl.where(active, 1 / tl.sqrt(tl.where(active, squared_pivot, 1)), 0)[:, None]
    direction, column = direction * inverse_pivot, column * inverse_pivot
    projection = tl.sum(direction * residual, 1)[:, None]
    code = tl.load(values + slots, has_slot, 0) + projection * column
    tl.debug_barrier()  # all threads must finish reading before any thread overwrites
    tl.store(basis + entries, direction, has_entry)
    tl.store(inverse_factor + slots, column, has_slot)
    tl.store(residuals + entries, residual - projection * direction, has_entry)
    tl.store(values + slots, code, has_slot)
    tl.store(indices + row * sparsity + step, best_atom, row_valid & active)
    tl.store(residual_limits + row, float("inf"), row_valid & ~active)


def run_omp_triton(
    signals: Tensor,
    unit_dictionary: UnitAtoms,
    tolerances: Tensor,
    mask: Tensor | None,
    order_recursive: bool,
    out: SparseCodes,
) -> None:
    """Run OMP on one chunk of real signals with the Triton kernel.

    Args:
        signals: CUDA signals, (N, n). Neither n nor the sparsity may exceed `MAX_SIGNAL_LENGTH`.
        unit_dictionary: The normalised real atoms.
        tolerances: Residual norm at which each signal stops, (N,).
        mask: True at the known entries, (N, n), or None if all are known.
        order_recursive: Whether to select the atom that reduces the residual most.
        out: Zero-initialised codes, (N, sparsity), filled in place.
    """
    (signal_count, sparsity), atoms, signal_length = (
        out.indices.shape,
        unit_dictionary.rows.contiguous(),
        signals.shape[1],
    )
    residuals, signal_norms = normalise_rows(signals if mask is None else signals.where(mask, 0))
    residuals, residual_limits, squared_distances = (
        residuals.contiguous(),
        tolerances / signal_norms,
        None,
    )
    if mask is not None:
        mask, squared_distances = mask.contiguous(), mask.to(atoms.dtype) @ atoms.square().T
    elif order_recursive:
        squared_distances = atoms.new_ones(signal_count, len(atoms))
    basis, inverse_factor = (
        atoms.new_empty(sparsity, signal_count, size) for size in (signal_length, sparsity)
    )
    entries, slots, padded_atom_count = map(
        triton.next_power_of_2, (signal_length, sparsity, len(atoms))
    )
    rows_per_program = max(1, _ENTRIES_PER_PROGRAM // max(entries, slots, 32))
    state: list[Any] = [
        squared_distances,
        mask,
        atoms,
        residual_limits,
        residuals,
        basis,
        inverse_factor,
    ]
    state += [out.indices, out.values, signal_count]
    sizes: list[Any] = [len(atoms), signal_length, sparsity, get_rounding_floor(atoms.dtype)]
    sizes += [rows_per_program, min(padded_atom_count, _ATOM_BLOCK_SIZE), entries, slots]
    with torch.cuda.device_of(signals):
        for step in range(sparsity):
            if squared_distances is not None and order_recursive and step:
                overlaps = basis[step - 1] @ atoms.T
                squared_distances.addcmul_(overlaps, overlaps, value=-1)
            _omp_step_kernel[(triton.cdiv(signal_count, rows_per_program),)](
                residuals @ atoms.T, *state, step, *sizes
            )
    out.values.mul_(signal_norms[:, None] / unit_dictionary.norms[out.indices])
