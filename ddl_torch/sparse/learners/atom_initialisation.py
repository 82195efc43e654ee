"""Initialisation and replacement of atoms, such that none copies a training signal or atom.

Dictionaries learned from patient scans are distributed. Atoms therefore start as mixtures, and an
atom that converges to a training signal is perturbed.
"""

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.sparse.learners.similarity import compute_max_cosines, select_distinct_rows
from ddl_torch.sparse.learners.training_set import draw_permutation
from ddl_torch.sparse.validation import normalise_rows

_DUPLICATE_COSINE = 0.99
_COPY_COSINE = 0.9999
# Below this signal length, every direction is close to some signal of a large training set.
_MIN_COPY_CHECK_LENGTH = 8


def initialise_atoms(signals: Tensor, atom_count: int, generator: torch.Generator) -> Tensor:
    """Create initial atoms by perturbing randomly selected signals, without repetition.

    Args:
        signals: Training signals, (N, n), with N ≥ `atom_count`.
        atom_count: Number of atoms.
        generator: Source of randomness.

    Returns:
        Unit atoms, (atom_count, n).
    """
    return _create_mixtures(
        signals[draw_permutation(signals, generator)[:atom_count]], signals, generator
    )


def _create_mixtures(base_signals: Tensor, signals: Tensor, generator: torch.Generator) -> Tensor:
    """Blend each base signal with a random training signal and with noise, at unit norm."""
    random_indices = torch.randint(
        len(signals), (len(base_signals),), generator=generator, device=generator.device
    )
    base_signals, random_signals = (
        normalise_rows(base_signals)[0],
        normalise_rows(signals[random_indices.to(signals.device)])[0],
    )
    perturbation = 0.4 * random_signals + 0.3 * _draw_unit_noise(base_signals, generator)
    # Keep only the part orthogonal to the base signal, which the random signal may equal.
    perturbation -= torch.linalg.vecdot(base_signals, perturbation)[:, None] * base_signals
    return normalise_rows(base_signals + perturbation)[0]


def find_duplicate_atoms(atoms: Tensor) -> Tensor:
    """Find the atoms that nearly repeat an earlier atom, up to sign or phase.

    Args:
        atoms: Unit atoms, (K, n).

    Returns:
        Boolean mask, (K,), true where |cosine| with an earlier non-duplicate atom exceeds 0.99.
    """
    return ~select_distinct_rows(atoms, _DUPLICATE_COSINE, len(atoms))


def replace_atoms(
    atoms: Tensor,
    replace_mask: Tensor,
    signals: Tensor,
    residual_norms: Tensor,
    generator: torch.Generator,
) -> None:
    """Replace atoms in place by perturbed versions of the worst-fitted signals.

    Args:
        atoms: Unit atoms, (K, n).
        replace_mask: True for the atoms to replace, (K,). At most N are replaced.
        signals: Training signals, (N, n).
        residual_norms: Norm of each signal's coding residual, (N,).
        generator: Source of randomness.
    """
    indices = replace_mask.nonzero()[: len(signals), 0]
    if len(indices):
        atoms[indices] = _create_mixtures(
            signals[residual_norms.topk(len(indices)).indices], signals, generator
        )


def perturb_copied_atoms(atoms: Tensor, signals: Tensor, generator: torch.Generator) -> Tensor:
    """Perturb atoms that copy a training signal or another atom, as happens when signals repeat.

    Args:
        atoms: Unit atoms, (K, n). They are not modified.
        signals: Training signals, (N, n). For n < 8, atoms are compared with each other only.
        generator: Source of randomness.

    Returns:
        Unit atoms, (K, n), whose |cosine| with any signal or other atom is at most 0.9999.

    Raises:
        InputError: If copies remain after 100 attempts.
    """
    atoms, indices_to_check = atoms.clone(), torch.arange(len(atoms), device=atoms.device)
    for _ in range(100):
        is_copy = ~select_distinct_rows(atoms, _COPY_COSINE, len(atoms))
        if signals.shape[1] >= _MIN_COPY_CHECK_LENGTH:
            is_copy[indices_to_check] |= (
                compute_max_cosines(atoms[indices_to_check], signals) > _COPY_COSINE
            )
        indices_to_check = is_copy.nonzero()[:, 0]
        if len(indices_to_check) == 0:
            return atoms
        copies = atoms[indices_to_check]
        atoms[indices_to_check] = normalise_rows(
            copies + 0.02 * _draw_unit_noise(copies, generator)
        )[0]
    raise InputError(
        f"signals of length {signals.shape[1]} are too short for {len(atoms)} distinct atoms; "
        "use fewer atoms."
    )


def perturb_copied_rows(rows: Tensor, signals: Tensor, generator: torch.Generator) -> Tensor:
    """Perturb rows that copy a training signal or another row, preserving their norms.

    Args:
        rows: Atoms whose norms matter, such as the high atoms of a pair, (K, m).
        signals: Training signals, (N, m).
        generator: Source of randomness.

    Returns:
        The perturbed rows, (K, m), or `rows` itself for m < 8.
    """
    if signals.shape[1] < _MIN_COPY_CHECK_LENGTH:
        return rows
    directions, norms = normalise_rows(rows)
    return perturb_copied_atoms(directions, signals, generator) * norms[:, None]


def _draw_unit_noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Draw random unit rows with the shape, dtype and device of `like`."""
    noise = torch.randn(like.shape, dtype=like.dtype, generator=generator, device=generator.device)
    return normalise_rows(noise.to(like.device))[0]
