"""Kernels that predict a sample of k-space from its neighbours, fitted to a calibration block.

A window has odd sides and its target at the centre. Its taps are counted row by row.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch._utils.tensors import square_magnitude
from ddl_torch.errors import InputError
from ddl_torch.tasks.measurement import replace_zeros_with_one

Window = tuple[int, int]

_MAX_RADIUS = 7  # No coil array predicts a line from a greater distance.
_MAX_PATTERNS_PER_LINE = 16  # Above that of any line mask, even padded or partial-echo.
_GATHER_CHUNK_SIZE = 2**18  # Source values per gather, so that they stay in cache.
_HASH_FACTORS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


def require_odd_kernel(kernel: int) -> None:
    """Raise `InputError` unless a window of this size has a centre sample.

    Args:
        kernel: The side of the window, in samples.
    """
    if kernel < 1 or kernel % 2 == 0:
        raise InputError(f"kernel={kernel} must be odd and positive.")


def compute_max_radius(acs_length: int) -> int:
    """Compute the largest window radius, in samples, that an ACS region supports.

    In a wider window, the peak of k-space does not occur at every tap, and the fit does not
    generalise.

    Args:
        acs_length: The length of the ACS region along one axis.
    """
    return min((acs_length - 1) // 5, _MAX_RADIUS)


def select_window(kspace: Tensor, min_window: Window, calibration: Tensor) -> Window:
    """Select a window that spans the widest gap between lines, as far as the ACS region allows.

    Args:
        kspace: Zero-filled k-space, (coils, H, W).
        min_window: The requested minimum (height, width).
        calibration: The ACS region, (coils, h, w).

    Returns:
        An odd (height, width).
    """
    measured, sides = (kspace != 0).any(0), []
    for axis, acs_length in enumerate(calibration.shape[1:]):
        gaps = measured.any(1 - axis).nonzero()[:, 0].diff()
        gaps = gaps[gaps > 1]
        max_gap, median_gap = (int(gaps.max()), int(gaps.median())) if len(gaps) else (1, 1)
        # Even with a small ACS region, the centre of a median gap must have a source sample.
        max_radius = max(
            compute_max_radius(acs_length), min(median_gap // 2, (acs_length - 1) // 2)
        )
        sides.append(2 * min(max(min_window[axis] // 2, max_gap - 1), max_radius) + 1)
    return sides[0], sides[1]


def compute_covariance(calibration: Tensor, window: Window, balance: float = 0.0) -> Tensor:
    """Compute AᴴA, where the calibration matrix A has one row per window of the ACS region.

    Args:
        calibration: The ACS region, (coils, h, w).
        window: The window's (height, width).
        balance: Rows are divided by their norm to this power. At 0 the few rows at the peak of
            k-space dominate the fit, though the samples to be predicted are far from it.

    Returns:
        (taps, coils, taps, coils).
    """
    windows = calibration.unfold(1, window[0], 1).unfold(2, window[1], 1)
    rows = windows.permute(1, 2, 3, 4, 0).flatten(2).flatten(0, 1)
    rows = rows / replace_zeros_with_one(calibration.abs().max())
    rows = rows * replace_zeros_with_one(square_magnitude(rows).sum(1, keepdim=True)) ** (
        -balance / 2
    )
    # The result is Hermitian, so two real products do the work of four.
    real, imaginary = rows.real.contiguous(), rows.imag.contiguous()
    summed, cross = real + imaginary, real.T @ imaginary
    gram = torch.complex(summed.T @ summed - cross - cross.T, cross - cross.T)
    return gram.view(2 * (window[0] * window[1], len(calibration)))


def solve_ridge(gram: Tensor, right_hand_side: Tensor, damping: float) -> Tensor:
    """Solve (G + λI)X = B, with λ = damping · ‖G‖ / n in the Frobenius norm.

    Args:
        gram: G, complex, (n, n).
        right_hand_side: B, (n, m).
        damping: The relative Tikhonov weight.
    """
    ridge = damping * replace_zeros_with_one(torch.view_as_real(gram).norm()) / len(gram)
    return torch.linalg.solve(gram + torch.diag(ridge.expand(len(gram))), right_hand_side)


def interpolate_kspace(
    kspace: Tensor,
    sampled: Tensor,
    calibration: Tensor,
    window: Window,
    *,
    damping: float,
    balance: float,
    mixture: Tensor | None = None,
) -> Tensor:
    """Predict each missing sample from the acquired samples in its window, if there are any.

    Args:
        kspace: Zero-filled k-space, (coils, H, W).
        sampled: The boolean sampling mask, (H, W).
        calibration: The ACS region, (coils, h, w).
        window: The window's (height, width).
        damping: As for `solve_ridge`.
        balance: As for `compute_covariance`.
        mixture: Weights, (coils, signals), to predict these sums of the coils instead.

    Returns:
        K-space, (coils, H, W), or (signals, H, W) with `mixture`.

    Raises:
        InputError: If the mask has too many distinct patterns to fit a kernel for each.
    """
    coil_count, height, width = kspace.shape
    row_margin, column_margin = window[0] // 2, window[1] // 2
    padded_mask, row_stride = (
        _pad_mask(sampled, row_margin, column_margin),
        width + 2 * column_margin,
    )
    # In these flat arrays, a window is its corner's index plus fixed offsets.
    samples = (
        functional.pad(kspace, (column_margin, column_margin, row_margin, row_margin))
        .flatten(1)
        .T.contiguous()
    )
    indices = torch.arange(len(samples), device=kspace.device).view_as(padded_mask)
    offsets = indices[: window[0], : window[1]].flatten()
    moments = compute_covariance(calibration, window, balance)
    targets = moments[:, :, len(offsets) // 2]
    filled = samples.clone() if mixture is None else samples @ mixture
    targets = targets if mixture is None else targets @ mixture

    for corners in _group_by_pattern(
        indices[:height, :width], _hash_patterns(padded_mask, window), ~sampled
    ):
        taps = padded_mask.flatten()[corners[0] + offsets].nonzero()[:, 0]
        if not (source_count := len(taps) * coil_count):
            continue
        gram = moments.index_select(0, taps).index_select(2, taps).view(source_count, source_count)
        weights = solve_ridge(gram, targets[taps].flatten(0, 1), damping)
        for chunk in corners.split(max(1, _GATHER_CHUNK_SIZE // source_count)):
            sources = samples.index_select(0, (chunk[:, None] + offsets[taps]).flatten())
            filled.index_copy_(
                0,
                chunk + row_margin * row_stride + column_margin,
                sources.view(-1, source_count) @ weights,
            )
    return filled.T.unflatten(1, padded_mask.shape)[
        :, row_margin : row_margin + height, column_margin : column_margin + width
    ]


def _pad_mask(sampled: Tensor, row_margin: int, column_margin: int) -> Tensor:
    """Pad the mask. Full lines extend as sampled zeros, so their ends need no separate kernels."""
    for margin in (column_margin, row_margin):
        full_lines = sampled.all(1, keepdim=True) & (sampled == sampled[:, :1]).all()
        sampled = torch.cat(
            [full_lines.expand(-1, margin), sampled, full_lines.expand(-1, margin)], 1
        ).T
    return sampled.contiguous()


def _hash_patterns(padded_mask: Tensor, window: Window) -> Tensor:
    """Hash the mask under each window to 64 bits, which sort far faster than the windows."""
    keys = padded_mask.long()
    for axis, factor in enumerate(_HASH_FACTORS):
        keys, *remaining_taps = keys.unfold(axis, window[axis], 1).unbind(-1)
        for tap in remaining_taps:
            keys = keys * factor + tap
    return keys


def _group_by_pattern(indices: Tensor, patterns: Tensor, missing: Tensor) -> tuple[Tensor, ...]:
    """Group the indices of the missing samples by pattern. All three arguments are (H, W)."""
    patterns, order = patterns[missing].sort()
    counts = patterns.unique_consecutive(return_counts=True)[1].tolist()
    if len(counts) > _MAX_PATTERNS_PER_LINE * max(missing.shape):
        raise InputError(
            f"the samples are too scattered for grappa, which would fit {len(counts)} kernels; "
            "use spirit, which takes any pattern."
        )
    return indices[missing][order].split(counts) if counts else ()
