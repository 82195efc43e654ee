"""Shared parts of the coders' CPU kernels: blocks of unit signals and their atom correlations.

The matrix product does not call BLAS, whose rounding depends on a row's position and whose threads
would compete with the kernels' thread pool. Rows are padded to a multiple of `LANES`.
"""

from typing import Any

import numpy as np

from ddl_torch._jit.simd import (
    LANES,
    absolute,
    divide,
    find_first_equal,
    inlined_kernel,
    inner_kernel,
    load,
    maximum,
    multiply,
    multiply_add,
    reduce_max,
    reduce_sum,
    splat,
    store,
    subtract_product,
)

# Signals per block. Their correlations with a few thousand atoms fit in the L2 cache.
SIGNAL_BLOCK_SIZE = 24


@inner_kernel
def fill_block(
    signals: np.ndarray,
    tolerances: np.ndarray,
    mask: np.ndarray,
    values: np.ndarray,
    next_signal: int,
    block: np.ndarray,
    signal_indices: np.ndarray,
    signal_norms: np.ndarray,
) -> tuple[int, int]:
    """Fill a block with the next signals whose norm exceeds their tolerance, normalised.

    Args:
        signals: Real signals, (N, n).
        tolerances: Norm up to which each signal is skipped, (N,).
        mask: True at the known entries, (N, n), or (N, 0) if all entries are known.
        values: Output coefficients, (N, slots). A non-finite signal is skipped and gets NaN here.
        next_signal: Index of the first signal to examine.
        block: Output for the unit signals, (SIGNAL_BLOCK_SIZE, padded n).
        signal_indices: Output for each block row's index in `signals`, (SIGNAL_BLOCK_SIZE,).
        signal_norms: Output for each block row's original norm, (SIGNAL_BLOCK_SIZE,).

    Returns:
        The index of the first signal not yet examined, and the number of rows filled.
    """
    count = 0
    while next_signal < len(signals) and count < SIGNAL_BLOCK_SIZE:
        row = block[count]
        if mask.shape[1]:
            for i in range(signals.shape[1]):
                row[i] = signals[next_signal, i] if mask[next_signal, i] else row.dtype.type(0)
        else:
            for i in range(signals.shape[1]):
                row[i] = signals[next_signal, i]
        norm = _normalise_row(row)
        if not np.isfinite(norm):
            values[next_signal] = np.nan
            row[:] = 0
        elif norm > tolerances[next_signal]:
            signal_indices[count], signal_norms[count] = next_signal, norm
            count += 1
        next_signal += 1
    return next_signal, count


@inlined_kernel
def _normalise_row(row: np.ndarray) -> float:
    """Scale `row` to unit norm in place, and return its original norm."""
    real_type = row.dtype.type
    peaks = splat(real_type(0))
    for start in range(0, len(row), LANES):
        peaks = maximum(absolute(load(row, start)), peaks)
    # Dividing by the peak first keeps the squares from overflowing or underflowing.
    peak = reduce_max(peaks) or real_type(1)
    for start in range(0, len(row), LANES):
        store(row, start, divide(load(row, start), splat(peak)))
    norm = np.sqrt(dot(row, row))
    if norm > 0:
        scale_row(row, 1 / norm)
    return np.float64(peak) * norm


@inner_kernel
def correlate_block(
    block: np.ndarray, rows: np.ndarray, panels: np.ndarray, out: np.ndarray
) -> None:
    """Compute out[rows] = block[rows] · atomsᵀ, in register tiles of two signals by one panel.

    Args:
        block: Signals, (SIGNAL_BLOCK_SIZE, padded n).
        rows: Indices of the block rows to correlate.
        panels: Transposed atoms, (K / LANES, n, LANES), as in `Tables.panels`.
        out: Output for the correlations, (SIGNAL_BLOCK_SIZE, K).
    """
    signal_length, atom_count = panels.shape[1], out.shape[1]
    for panel in range(len(panels)):
        for pair in range(0, len(rows), 2):
            upper, lower = rows[pair], rows[min(pair + 1, len(rows) - 1)]
            upper_row, lower_row = block[upper], block[lower]
            upper_sums = lower_sums = splat(block.dtype.type(0))
            for i in range(signal_length):
                entries = load(panels, (panel * signal_length + i) * LANES)
                upper_sums = multiply_add(splat(upper_row[i]), entries, upper_sums)
                lower_sums = multiply_add(splat(lower_row[i]), entries, lower_sums)
            store(out, upper * atom_count + panel * LANES, upper_sums)
            store(out, lower * atom_count + panel * LANES, lower_sums)


@inlined_kernel
def load_squared_magnitudes(correlations: np.ndarray, start: int, atom_count: int) -> Any:
    """Load the squared correlation magnitudes of `LANES` consecutive atoms.

    Args:
        correlations: One signal's correlations, (K,), or (2·K,) with the real parts first.
        start: Index of the first atom.
        atom_count: Number of atoms K, padded to a multiple of `LANES`.

    Returns:
        A SIMD vector.
    """
    real_part = load(correlations, start)
    squares = multiply(real_part, real_part)
    if len(correlations) > atom_count:
        imaginary_part = load(correlations, atom_count + start)
        squares = multiply_add(imaginary_part, imaginary_part, squares)
    return squares


@inlined_kernel
def find_magnitude(values: np.ndarray, magnitude: float) -> int:
    """Find the first element with a given absolute value.

    Args:
        values: Array whose length is a multiple of `LANES`.
        magnitude: Absolute value to search for.

    Returns:
        The element's index, or 0 if there is none.
    """
    for start in range(0, len(values), LANES):
        lane = find_first_equal(absolute(load(values, start)), splat(magnitude))
        if lane < LANES:
            return start + lane
    return 0


@inlined_kernel
def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Compute the inner product of two real arrays over the length of `b`.

    Args:
        a: Array at least as long as `b`.
        b: Array whose length is a positive multiple of `LANES`.

    Returns:
        The sum of a[i] · b[i].
    """
    sums = multiply(load(a, 0), load(b, 0))
    for start in range(LANES, len(b), LANES):
        sums = multiply_add(load(a, start), load(b, start), sums)
    return reduce_sum(sums)


@inlined_kernel
def scale_row(row: np.ndarray, factor: float) -> None:
    """Multiply a row by a scalar in place.

    Args:
        row: Array whose length is a multiple of `LANES`.
        factor: The multiplier.
    """
    for start in range(0, len(row), LANES):
        store(row, start, multiply(load(row, start), splat(row.dtype.type(factor))))


@inlined_kernel
def subtract_multiple(row: np.ndarray, factor: float, other: np.ndarray) -> None:
    """Compute row -= factor · other in place, over the length of `other`.

    Args:
        row: Array at least as long as `other`.
        factor: The multiplier.
        other: Array whose length is a multiple of `LANES`.
    """
    factors = splat(row.dtype.type(factor))
    for start in range(0, len(other), LANES):
        store(row, start, subtract_product(load(row, start), factors, load(other, start)))
