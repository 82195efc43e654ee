"""Dictionary updates that reduce ||X - ZD||² over unit atoms D, for given codes Z.

Each update modifies the atoms in place, and skips those that fewer than `MIN_USAGE_COUNT` signals
use.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ddl_torch.sparse.codes import SparseCodes
from ddl_torch.sparse.learners.least_squares import fit_atoms
from ddl_torch.sparse.validation import normalise_rows

AtomUpdate = Callable[[Tensor, SparseCodes, Tensor], None]

# An atom refitted to fewer signals would become a copy of one of them.
MIN_USAGE_COUNT = 3


def count_atom_usage(codes: SparseCodes, atom_count: int) -> Tensor:
    """Count the signals that use each atom.

    Args:
        codes: Sparse codes.
        atom_count: Number of atoms in the dictionary.

    Returns:
        The number of non-zero coefficients per atom, (atom_count,).
    """
    is_nonzero = (codes.values != 0).flatten().long()
    return is_nonzero.new_zeros(atom_count).index_add_(0, codes.indices.flatten(), is_nonzero)


def update_approximate_ksvd(atoms: Tensor, codes: SparseCodes, residuals: Tensor) -> None:
    """Refit each atom and its coefficients sequentially, by one power iteration.

    Args:
        atoms: Contiguous unit atoms D, (K, n), updated in place.
        codes: Sparse codes Z of N signals.
        residuals: Contiguous residuals X - ZD, (N, n), updated in place.
    """
    if atoms.is_cpu:
        from ddl_torch.sparse._kernels.atom_updates_cpu import refit_atoms_cpu

        refit_atoms_cpu(atoms, codes, residuals, MIN_USAGE_COUNT)
    else:
        refit_atoms_sequentially(atoms, codes, residuals, apply_power_iteration)


def update_exact_ksvd(atoms: Tensor, codes: SparseCodes, residuals: Tensor) -> None:
    """Refit each atom and its coefficients sequentially, as the best rank-one approximation.

    Args:
        atoms: Unit atoms D, (K, n), updated in place.
        codes: Sparse codes Z of N signals.
        residuals: Residuals X - ZD, (N, n), updated in place.
    """
    refit_atoms_sequentially(atoms, codes, residuals, _compute_leading_singular_vector)


def update_optimal_directions(atoms: Tensor, codes: SparseCodes, residuals: Tensor) -> None:
    """Refit all atoms jointly by least squares: the method of optimal directions (MOD).

    Args:
        atoms: Unit atoms D, (K, n), updated in place.
        codes: Sparse codes Z of N signals.
        residuals: Residuals X - ZD, (N, n). They are not modified.
    """
    # Solving for the change makes the ridge hold a little-used atom in place, not shrink it.
    refitted = normalise_rows(atoms + fit_atoms(codes, residuals, len(atoms), ridge=1e-4))[0]
    has_min_usage = count_atom_usage(codes, len(atoms)) >= MIN_USAGE_COUNT
    atoms[has_min_usage] = refitted[has_min_usage]


def refit_atoms_sequentially(
    atoms: Tensor,
    codes: SparseCodes,
    residuals: Tensor,
    fit_direction: Callable[[Tensor, Tensor], Tensor],
) -> None:
    """Run one K-SVD sweep over the atoms in plain torch.

    Args:
        atoms: Unit atoms D, (K, n), updated in place.
        codes: Sparse codes Z of N signals.
        residuals: Residuals X - ZD, (N, n), updated in place.
        fit_direction: Function that returns an atom's unnormalised direction, (n,). For the M
            signals that use the atom, it takes the weighted residuals with the atom's contribution
            added back, (M, n), and the weighted coefficients, (M,).
    """
    rows, slots = codes.values.nonzero(as_tuple=True)
    order = codes.indices[rows, slots].argsort(stable=True)
    usage_counts = count_atom_usage(codes, len(atoms)).tolist()
    groups = rows[order].split(usage_counts), codes.values[rows, slots][order].split(usage_counts)
    initial_residuals = residuals.clone()
    for atom, signal_indices, values in zip(atoms, *groups, strict=True):
        if len(signal_indices) < MIN_USAGE_COUNT:
            continue
        targets = residuals.index_select(0, signal_indices).addr_(values, atom)
        # Preserve an l1 coder's shrinkage, or its codes barely move the atoms. For OMP it is zero.
        shrinkage = initial_residuals.index_select(0, signal_indices) @ atom.conj()
        # Cap the influence of the largest coefficients, or one strong signal becomes the atom.
        magnitudes = values.abs()
        weights = 1 / magnitudes.clamp(min=magnitudes.topk(MIN_USAGE_COUNT).values[-1])
        direction = normalise_rows(
            fit_direction(weights[:, None] * targets, weights * values)[None]
        )[0][0]
        atom.copy_(torch.where(direction.any(), direction, atom))
        residuals.index_copy_(
            0, signal_indices, targets.addr_(shrinkage - targets @ atom.conj(), atom)
        )


def apply_power_iteration(targets: Tensor, values: Tensor) -> Tensor:
    """Estimate the leading right singular vector of `targets` by one power iteration.

    Args:
        targets: Residuals with the atom's contribution added back, (M, n).
        values: The atom's coefficients, (M,), which approximate the left singular vector.

    Returns:
        An unnormalised direction, (n,).
    """
    return values.conj() @ targets


def _compute_leading_singular_vector(targets: Tensor, values: Tensor) -> Tensor:
    # From the smaller of the two Gram matrices, which is several times faster than an SVD.
    if len(targets) < targets.shape[1]:
        leading = torch.linalg.eigh(targets @ targets.mH).eigenvectors[:, -1].conj() @ targets
    else:
        leading = torch.linalg.eigh(targets.mH @ targets).eigenvectors[:, -1].conj()
    # The singular vector's phase is arbitrary, so align it with the atom's.
    return leading * torch.linalg.vecdot(leading, apply_power_iteration(targets, values)).sgn()
