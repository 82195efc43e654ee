"""Generalised principal component analysis: signals as a union of subspaces."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.sparse.learners.polynomials import (
    MAX_AMBIENT_DIMENSION,
    compute_max_subspace_count,
    estimate_tangent_spaces,
)
from ddl_torch.sparse.learners.training_set import (
    compute_row_peaks,
    draw_permutation,
    drop_zero_signals,
    validate_rows,
)
from ddl_torch.sparse.validation import (
    compute_squared_magnitude,
    get_rounding_floor,
    normalise_rows,
)

# Signals that fit the polynomials of one split, and how many of them propose a subspace.
_FIT_SAMPLE_COUNT, _PROPOSAL_COUNT = 1024, 256
_ROW_CHUNK_SIZE = 4096


@dataclass(frozen=True, eq=False)
class Subspaces:
    """A union of S subspaces, fitted to N signals.

    Attributes:
        bases: Orthonormal basis of each subspace, (S, dimension, n).
        labels: Index of each signal's nearest subspace, (N,).
    """

    bases: Tensor
    labels: Tensor


@torch.no_grad()
def gpca(
    signals: Tensor, subspace_count: int, dimension: int, *, rounds: int, generator: torch.Generator
) -> Subspaces:
    """Minimise the squared distances of signals from the nearest of several subspaces.

    Vanishing polynomials repeatedly split the worst-fitted group of signals, and K-subspaces
    refines the result. The polynomials use a group's 8 leading principal axes, so they separate
    subspaces only up to dimension 7.

    Args:
        signals: Real or complex signals, (N, n).
        subspace_count: Maximum number of subspaces. Fewer result if no group can be split.
        dimension: Dimension of each subspace, from 1 to n - 1.
        rounds: Number of K-subspaces iterations.
        generator: Source of randomness for the order of the signals.

    Returns:
        The subspaces' bases and the signals' labels.

    Raises:
        InputError: If an option is invalid, or the signals are too few or not finite.
    """
    signals = validate_rows(signals)
    if subspace_count < 1 or not 1 <= dimension < signals.shape[1]:
        raise InputError(
            f"cannot fit {subspace_count} subspaces of dimension {dimension} to signals of length "
            f"{signals.shape[1]}; subspace_count and dimension must be at least 1, "
            "with dimension below that length."
        )
    points = drop_zero_signals(signals)
    if len(points) <= dimension:
        raise InputError(
            f"{len(points)} non-zero training signals are too few for a subspace of dimension "
            f"{dimension}; add data."
        )
    peak = compute_row_peaks(points).max()
    points = points[draw_permutation(points, generator)] / peak
    with torch.autocast(signals.device.type, enabled=False):
        bases = _split_recursively(points, subspace_count, dimension)
        for _ in range(rounds):
            groups = _group_by_subspace(points, bases, dimension) or [points]
            bases = torch.stack([_compute_principal_axes(group, dimension) for group in groups])
        return Subspaces(bases, _find_nearest_subspaces(signals / peak, bases))


def _split_recursively(points: Tensor, subspace_count: int, dimension: int) -> Tensor:
    """Return up to `subspace_count` bases (S, dimension, n) for shuffled points (N, n)."""
    final_groups: list[Tensor] = []
    pending_groups = [(_compute_residual_energy(points, dimension), points)]
    while pending_groups and len(final_groups) + len(pending_groups) < subspace_count:
        pending_groups.sort(key=lambda entry: entry[0])
        remaining_count, total_energy = (
            subspace_count - len(final_groups) - len(pending_groups),
            sum(entry[0] for entry in pending_groups),
        )
        residual_energy, group = pending_groups.pop()
        # Allocate the remaining subspaces in proportion to each group's residual energy.
        extra_count = (
            max(1, round(remaining_count * residual_energy / total_energy))
            if residual_energy
            else 0
        )
        subgroups = _split_group(group, 1 + extra_count, dimension)
        if len(subgroups) < 2:
            final_groups.append(group)
        else:
            pending_groups += [
                (_compute_residual_energy(subgroup, dimension), subgroup) for subgroup in subgroups
            ]
    groups = final_groups + [group for _, group in pending_groups]
    return torch.stack([_compute_principal_axes(group, dimension) for group in groups])


def _split_group(points: Tensor, group_count: int, dimension: int) -> list[Tensor]:
    """Split points into at most `group_count` groups, using vanishing polynomials."""
    sample = normalise_rows(
        points[:_FIT_SAMPLE_COUNT].to(torch.promote_types(points.dtype, torch.float64))
    )[0]
    axes = _compute_principal_axes(sample, MAX_AMBIENT_DIMENSION)
    sample, reduced_dimension = normalise_rows(sample @ axes.mH)[0], min(dimension, len(axes) - 1)
    group_count = min(
        group_count,
        compute_max_subspace_count(len(axes), reduced_dimension),
        len(points) // (dimension + 1),
    )
    if group_count < 2:
        return []
    proposals = estimate_tangent_spaces(sample, group_count, reduced_dimension)[:_PROPOSAL_COUNT]
    # Gradients vanish where subspaces meet, so take the proposals that most points agree with.
    distances = (1 - _compute_projection_energies(sample, proposals)).clamp(min=0).sqrt()
    selected_proposals, min_distances = [], torch.ones_like(distances[:, :1])
    for _ in range(group_count):
        selected_proposals.append(int(torch.minimum(distances, min_distances).sum(0).argmin()))
        min_distances = torch.minimum(distances[:, selected_proposals[-1], None], min_distances)
    return _group_by_subspace(
        points, (proposals[selected_proposals] @ axes).to(points.dtype), dimension
    )


def _group_by_subspace(points: Tensor, bases: Tensor, dimension: int) -> list[Tensor]:
    """Group points by nearest subspace, dropping groups of at most `dimension` points."""
    labels, order = _find_nearest_subspaces(points, bases).sort(stable=True)
    groups = points[order].split(labels.bincount().tolist())
    return [group for group in groups if len(group) > dimension]


def _find_nearest_subspaces(points: Tensor, bases: Tensor) -> Tensor:
    return torch.cat(
        [
            _compute_projection_energies(chunk, bases).argmax(1)
            for chunk in points.split(_ROW_CHUNK_SIZE)
        ]
    )


def _compute_projection_energies(points: Tensor, bases: Tensor) -> Tensor:
    """Return the squared norm of each point's projection on each subspace, (N, S)."""
    coordinates = points @ bases.flatten(0, 1).mH
    return compute_squared_magnitude(coordinates).unflatten(1, bases.shape[:2]).sum(2)


def _compute_principal_axes(points: Tensor, axis_count: int) -> Tensor:
    return (
        torch.linalg.eigh(points.mH @ points).eigenvectors.flip(1)[:, :axis_count].mH.resolve_conj()
    )


def _compute_residual_energy(points: Tensor, dimension: int) -> float:
    """Return the energy outside the best-fitting subspace, or 0 if it is rounding error."""
    energies = torch.linalg.eigvalsh(points.mH @ points)
    residual_energy = float(energies[:-dimension].sum())
    return (
        residual_energy
        if residual_energy > get_rounding_floor(points.dtype) * energies.sum()
        else 0.0
    )
