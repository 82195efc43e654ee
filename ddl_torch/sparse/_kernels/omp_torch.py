"""Orthogonal matching pursuit in plain torch, for any device."""

import torch
from torch import Tensor

from ddl_torch.sparse.codes import SparseCodes
from ddl_torch.sparse.prepared_atoms import UnitAtoms
from ddl_torch.sparse.validation import (
    compute_squared_magnitude,
    get_rounding_floor,
    normalise_rows,
)


def run_omp_torch(
    signals: Tensor,
    unit_dictionary: UnitAtoms,
    tolerances: Tensor,
    mask: Tensor | None,
    order_recursive: bool,
    out: SparseCodes,
) -> None:
    """Run OMP on one chunk, extending each signal's QR factorisation by one column per step.

    Args:
        signals: Signals in the dictionary's dtype, (N, n).
        unit_dictionary: The normalised atoms.
        tolerances: Residual norm at which each signal stops, (N,).
        mask: True at the known entries, (N, n), or None if all are known.
        order_recursive: Whether to select the atom that reduces the residual most.
        out: Zero-initialised codes, (N, sparsity), filled in place.
    """
    (signal_count, sparsity), atoms, floor = (
        out.indices.shape,
        unit_dictionary.rows,
        get_rounding_floor(signals.dtype),
    )
    residuals, signal_norms = normalise_rows(signals if mask is None else signals.where(mask, 0))
    conjugate_atoms = atoms.mH.resolve_conj()
    projections = signals.new_zeros(signal_count, sparsity)
    triangular_factor = torch.diag_embed(torch.ones_like(projections))
    basis: list[Tensor] = []
    # Each atom's squared distance from the span of the chosen ones, on the known entries.
    squared_distances = signal_norms.new_ones(())
    if mask is not None:
        squared_distances = mask.to(signal_norms.dtype) @ compute_squared_magnitude(atoms).T
    active = torch.ones_like(signal_norms, dtype=torch.bool)

    for step in range(sparsity):
        scores = compute_squared_magnitude(residuals @ conjugate_atoms)
        if order_recursive and basis:
            squared_distances = squared_distances - compute_squared_magnitude(
                basis[-1] @ conjugate_atoms
            )
        if order_recursive or mask is not None:
            # Adding the floor breaks ties in favour of the atom with the smaller coefficient.
            scores = torch.where(squared_distances > floor, scores / (squared_distances + floor), 0)
        best_scores, best_atoms = scores.max(1)

        direction = atoms[best_atoms] if mask is None else atoms[best_atoms] * mask
        for previous, basis_vector in enumerate(basis):
            overlap = torch.linalg.vecdot(basis_vector, direction)
            direction.addcmul_(overlap[:, None], basis_vector, value=-1)
            triangular_factor[:, previous, step] = overlap
        squared_pivot = compute_squared_magnitude(direction).sum(1)
        active &= (best_scores > floor**2) & (squared_pivot > floor)
        active &= compute_squared_magnitude(residuals).sum(1).sqrt() * signal_norms > tolerances

        # A finished signal gets a zero direction, and so a zero coefficient.
        pivot = torch.where(active, squared_pivot, 1).sqrt()
        basis.append(direction * (active / pivot)[:, None])
        triangular_factor[:, step, step] = pivot
        out.indices[:, step] = best_atoms * active
        projections[:, step] = torch.linalg.vecdot(basis[-1], residuals)
        residuals.addcmul_(projections[:, step, None], basis[-1], value=-1)

    values = torch.linalg.solve_triangular(triangular_factor, projections[..., None], upper=True)
    out.values.copy_(values[..., 0] * signal_norms[:, None] / unit_dictionary.norms[out.indices])
