"""The loop that K-SVD and MOD share: sparse coding, atom update and atom replacement."""

import math

import torch
from torch import Tensor

from ddl_torch.sparse.codes import Coder, SparseCodes, code_in_chunks
from ddl_torch.sparse.learners.atom_initialisation import find_duplicate_atoms, replace_atoms
from ddl_torch.sparse.learners.atom_updates import MIN_USAGE_COUNT, AtomUpdate, count_atom_usage
from ddl_torch.sparse.learners.training_set import compute_row_peaks, split_into_random_batches
from ddl_torch.sparse.omp_coder import omp

# Signals per atom in the batches of the first round.
_INITIAL_SIGNALS_PER_ATOM = 8
# The first round's OMP tolerance as a fraction of the RMS signal norm, and its decay per round.
_INITIAL_TOLERANCE_FRACTION, _TOLERANCE_DECAY = 0.4, 0.8


def run_alternating_minimisation(
    signals: Tensor,
    atoms: Tensor,
    update: AtomUpdate,
    coder: Coder | None,
    sparsity: int,
    *,
    rounds: int,
    generator: torch.Generator,
    resumed: bool,
) -> Tensor:
    """Minimise ||X - ZD||² over unit atoms D by alternating sparse coding and atom updates.

    Random atoms improve as much from a few signals as from all, so batches start small and double
    every round. After each round, duplicate and rarely used atoms are replaced.

    Without `coder`, codes come from order-recursive OMP. Its sparsity increases during the first
    round, which avoids poor local minima. While a round has several batches, it uses a decaying
    residual tolerance and skips signals whose norm is below it.

    Args:
        signals: Non-zero training signals X, (N, n).
        atoms: Initial unit atoms, (K, n). They are not modified.
        update: In-place atom update, applied after each batch is coded.
        coder: Sparse coder, or None for order-recursive OMP.
        sparsity: Maximum number of atoms per signal for the default coder.
        rounds: Number of passes over the signals.
        generator: Source of randomness for batches and replacement atoms.
        resumed: Whether `atoms` are already trained. If so, each round is a single batch, and
            unused atoms are kept.

    Returns:
        Unit atoms, (K, n).
    """
    atoms, peak = (
        atoms.clone(memory_format=torch.contiguous_format),
        compute_row_peaks(signals).max(),
    )
    scaled_signals = signals / peak
    signal_norms = torch.linalg.vector_norm(scaled_signals, dim=1)
    round_tolerance = _compute_initial_tolerance(signal_norms)
    batch_size = len(signals) if resumed else _INITIAL_SIGNALS_PER_ATOM * len(atoms)
    for round_index in range(rounds):
        tolerance = round_tolerance if coder is None and 2 * batch_size <= len(signals) else 0
        eligible_rows = (signal_norms >= tolerance).nonzero()[:, 0]
        row_batches, residual_norms = (
            split_into_random_batches(eligible_rows, batch_size, generator),
            torch.zeros_like(signal_norms),
        )
        usage_counts = torch.zeros(len(atoms), dtype=torch.long, device=atoms.device)
        for batch_number, rows in enumerate(row_batches, 1):
            batch = scaled_signals.index_select(0, rows)
            if coder is None:
                batch_sparsity = (
                    sparsity
                    if round_index
                    else math.ceil(sparsity * batch_number / len(row_batches))
                )
                codes = omp(batch, atoms, batch_sparsity, tolerance=tolerance, order_recursive=True)
            else:
                # The coder's tolerance or weight is in the units of the unscaled signals.
                codes = code_in_chunks(coder, signals[rows], atoms)
                codes = SparseCodes(codes.indices, codes.values.to(atoms.dtype) / peak)
            residuals = batch.sub_(codes.synthesise(atoms))
            update(atoms, codes, residuals)
            usage_counts += count_atom_usage(codes, len(atoms))
            # A signal with a zero code is noise, and would make a poor replacement atom.
            residual_norms[rows] = torch.linalg.vector_norm(residuals, dim=1) * codes.values.any(1)
        needs_replacement = (
            find_duplicate_atoms(atoms)
            if resumed
            else find_duplicate_atoms(atoms) | (usage_counts < MIN_USAGE_COUNT)
        )
        replace_atoms(atoms, needs_replacement, signals, residual_norms, generator)
        batch_size, round_tolerance = (
            min(2 * batch_size, len(signals)),
            round_tolerance * _TOLERANCE_DECAY,
        )
    return atoms


def _compute_initial_tolerance(signal_norms: Tensor) -> float:
    """Return a fraction of the RMS norm, capped at the upper quartile to resist outliers."""
    upper_quartile = signal_norms.kthvalue(1 + 3 * len(signal_norms) // 4).values
    return float(
        torch.minimum(
            _INITIAL_TOLERANCE_FRACTION * signal_norms.square().mean().sqrt(), upper_quartile
        )
    )
