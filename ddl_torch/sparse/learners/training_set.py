"""Validation and random sampling of training signals."""

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.sparse.validation import normalise_rows


def compute_row_peaks(rows: Tensor) -> Tensor:
    """Compute the largest magnitude in each row.

    Args:
        rows: Real or complex matrix, (N, n).

    Returns:
        The maxima, (N,).
    """
    if rows.is_complex():
        return rows.abs().amax(1)
    # Two reductions cost less than a copy of the magnitudes.
    return torch.maximum(rows.amax(1), -rows.amin(1))


def validate_rows(rows: Tensor, name: str = "training signals") -> Tensor:
    """Check that `rows` is a finite matrix, and convert it to at least single precision.

    Args:
        rows: Tensor or array, (N, n), with n ≥ 1.
        name: Plural description of the rows for error messages.

    Returns:
        A detached floating-point tensor, (N, n).

    Raises:
        InputError: If `rows` has the wrong shape or is not finite.
    """
    rows = torch.as_tensor(rows)
    if rows.ndim != 2 or rows.shape[1] == 0:
        raise InputError(f"the {name} must be the rows of a matrix, not {tuple(rows.shape)}.")
    rows = rows.detach().to(torch.promote_types(rows.dtype, torch.float32)).resolve_conj()
    if not compute_row_peaks(rows).isfinite().all():
        raise InputError(f"the {name} contain NaN or infinite values; remove them.")
    return rows


def validate_pairs(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Validate paired signals, and drop the pairs whose `low` signal is zero and so has no code.

    Args:
        low: Input signals, (N, n).
        high: Paired target signals, (N, m).

    Returns:
        The remaining rows of `low` and `high`, in a common dtype on the device of `low`.

    Raises:
        InputError: If either is not a finite matrix, or their row counts differ.
    """
    low, high = validate_rows(low), validate_rows(high, "paired signals")
    if len(low) != len(high):
        raise InputError(
            f"there are {len(low)} training signals but {len(high)} paired signals; "
            "the counts must be equal, and the order the same."
        )
    dtype, is_nonzero = torch.promote_types(low.dtype, high.dtype), compute_row_peaks(low) > 0
    return low[is_nonzero].to(dtype), high.to(low.device, dtype)[is_nonzero]


def drop_zero_signals(signals: Tensor) -> Tensor:
    """Remove the signals whose entries are all zero.

    Args:
        signals: Signals, (N, n).

    Returns:
        The non-zero rows, or `signals` itself if no row is zero.
    """
    is_nonzero = compute_row_peaks(signals) > 0
    return signals if is_nonzero.all() else signals[is_nonzero]


def check_signal_count(signals: Tensor, atom_count: int) -> None:
    """Check that there is at least one training signal per atom.

    Args:
        signals: Non-zero training signals, (N, n).
        atom_count: Number of atoms to learn.

    Raises:
        InputError: If N is less than `atom_count`.
    """
    if len(signals) < atom_count:
        raise InputError(
            f"{len(signals)} non-zero training signals are too few for {atom_count} atoms; "
            "add data or use fewer atoms."
        )


def compute_rms_norm(rows: Tensor) -> Tensor:
    """Compute the root mean square of the rows' Euclidean norms.

    Args:
        rows: Real or complex matrix, (N, n).

    Returns:
        A real scalar tensor, which is 1 if all rows are zero.
    """
    if not rows.any():
        return rows.real.new_ones(())
    return normalise_rows(rows.reshape(1, -1))[1][0] / len(rows) ** 0.5


def draw_permutation(signals: Tensor, generator: torch.Generator) -> Tensor:
    """Draw a random permutation of the signals' indices.

    Args:
        signals: Tensor with N rows.
        generator: Source of randomness.

    Returns:
        Indices, (N,), on the signals' device.
    """
    order = torch.randperm(len(signals), generator=generator, device=generator.device)
    return order.to(signals.device)


def split_into_random_batches(
    rows: Tensor, batch_size: int, generator: torch.Generator
) -> tuple[Tensor, ...]:
    """Shuffle rows and split them into batches of nearly equal size.

    Args:
        rows: Tensor with N rows.
        batch_size: Minimum number of rows per batch. If N is smaller, there is one batch.
        generator: Source of randomness.

    Returns:
        Batches that together contain every row once.
    """
    return rows[draw_permutation(rows, generator)].tensor_split(max(1, len(rows) // batch_size))
