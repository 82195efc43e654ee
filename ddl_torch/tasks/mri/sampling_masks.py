"""Sampling patterns of centred k-space. A 1D mask selects whole columns."""

import math
from typing import Literal

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.operators import crop_or_pad
from ddl_torch.tasks.mri.calibration import MIN_ACS_SIZE

SamplingPattern = Literal[
    "regular", "equispaced", "random", "variable_density", "variable_density_2d", "poisson"
]
_2D_PATTERNS = "variable_density_2d", "poisson"


def create_sampling_mask(
    size: tuple[int, ...],
    pattern: SamplingPattern,
    acceleration: float,
    calibration: int | None,
    generator: torch.Generator,
) -> Tensor:
    """Create an undersampling mask with a fully sampled centre.

    Args:
        size: The k-space size, (H, W).
        pattern: "regular" takes every R-th line and adds the centre, so its true acceleration is
            below R. The others count the centre within their fraction 1 / R of the samples.
            "equispaced" and "random" are fastMRI's.
        acceleration: The nominal acceleration R.
        calibration: The number of central lines, or the side of the central square for 2D patterns.
            None follows fastMRI: 8% of the lines at R = 4, and 4% at R = 8.
        generator: The source of random numbers; unused for "regular".

    Returns:
        An (H, W) boolean mask, true where sampled.

    Raises:
        InputError: The centre exceeds `size`, or the number of samples that `acceleration` allows.
    """
    height, width = size
    if calibration is None:
        calibration = max(MIN_ACS_SIZE, round(0.32 * min(size) / acceleration))
    if calibration > min(size):
        raise InputError(f"calibration={calibration} exceeds the image of {height} x {width}.")
    row_count = height if pattern in _2D_PATTERNS else 1
    acs_region = torch.ones(min(row_count, calibration), calibration, dtype=torch.bool)
    acs_mask = crop_or_pad(acs_region, (row_count, width))
    offsets = torch.arange(width) - width // 2
    if pattern == "regular":
        on_grid = ((offsets / acceleration).round() * acceleration).round() == offsets
        return (acs_mask | on_grid).expand(size)

    sample_budget = round(acs_mask.numel() / acceleration)
    if sample_budget < acs_mask.sum():
        raise InputError(
            f"calibration={calibration} takes {int(acs_mask.sum())} samples, but acceleration="
            f"{acceleration:g} allows {sample_budget} of {acs_mask.numel()}; lower one of them."
        )
    radius = torch.hypot(
        (torch.arange(row_count)[:, None] - row_count // 2) / row_count, offsets / width
    )
    candidates, sample_count = (
        (~acs_mask).flatten().nonzero()[:, 0],
        sample_budget - int(acs_mask.sum()),
    )
    if pattern == "equispaced":
        steps = torch.arange(sample_count) + 0.999 * torch.rand((), generator=generator)
        selected = candidates[(steps * len(candidates) / max(1, sample_count)).long()]
    elif pattern == "poisson":
        selected = _select_poisson_disc_samples(candidates, sample_count, radius, generator)
    else:
        density = 1 if pattern == "random" else (0.1 + radius) ** -2
        # The earliest of exponential waiting times are a weighted draw without replacement.
        arrival_times = torch.empty(row_count, width).exponential_(generator=generator) / density
        selected = candidates[
            arrival_times.flatten()[candidates].topk(sample_count, largest=False).indices
        ]
    return acs_mask.flatten().index_fill(0, selected, True).reshape(row_count, width).expand(size)


def compute_max_acs_size(
    size: tuple[int, ...], pattern: SamplingPattern, acceleration: float
) -> int:
    """Compute the largest `calibration` that `create_sampling_mask` accepts.

    Args:
        size: The k-space size, (H, W).
        pattern: The sampling pattern.
        acceleration: The nominal acceleration R.

    Returns:
        The number of central lines, or the side of the central square for 2D patterns.
    """
    if pattern in _2D_PATTERNS:
        return min(*size, math.isqrt(round(math.prod(size) / acceleration)))
    return min(*size, size[1] if pattern == "regular" else round(size[1] / acceleration))


def _select_poisson_disc_samples(
    candidates: Tensor, sample_count: int, radius: Tensor, generator: torch.Generator
) -> Tensor:
    """Select `sample_count` candidates at the largest spacing, which doubles towards the edge."""
    from ddl_torch.tasks.mri._kernels.poisson_disc_cpu import (
        sample_poisson_disc,  # Importing Numba is slow.
    )

    order = candidates[torch.randperm(len(candidates), generator=generator)].numpy()
    # On a grid, a constant radius gives few distinct densities; jitter makes the others reachable.
    relative_radii = (
        (1 + 2 * radius) * (1 + 0.3 * torch.rand(radius.shape, generator=generator))
    ).numpy()
    lower_scale, upper_scale = 0.0, math.sqrt(len(candidates) / max(1, sample_count))
    for _ in range(8):
        scale = (lower_scale + upper_scale) / 2
        has_enough_samples = len(sample_poisson_disc(order, scale * relative_radii)) >= sample_count
        lower_scale, upper_scale = (
            (scale, upper_scale) if has_enough_samples else (lower_scale, scale)
        )
    return torch.from_numpy(sample_poisson_disc(order, lower_scale * relative_radii)[:sample_count])


def infer_sampling_mask(kspace: Tensor) -> Tensor:
    """Infer the sampling mask from the non-zero samples of any coil.

    Zero padding around them counts as measured, so that solvers do not extrapolate into it.

    Args:
        kspace: (batch, coils, H, W).

    Returns:
        A (batch, 1, H, W) boolean mask.
    """
    sampled = (kspace != 0).any(1, keepdim=True)
    rows = torch.stack([_find_zero_padding(item.any(1)) for item in sampled[:, 0]])
    columns = torch.stack([_find_zero_padding(item.any(0)) for item in sampled[:, 0]])
    return sampled | rows[:, None, :, None] | columns[:, None, None, :]


def _find_zero_padding(is_sampled: Tensor) -> Tensor:
    """Mask the symmetric empty margins, if they exceed twice the widest step between lines."""
    positions = is_sampled.nonzero()[:, 0]
    lines = torch.arange(len(is_sampled), device=is_sampled.device)
    if len(positions) < 2:
        return torch.zeros_like(is_sampled)
    # Use the narrower margin, because the excess of the other is partial Fourier.
    margin = min(int(positions[0]), len(is_sampled) - 1 - int(positions[-1]))
    if margin <= 2 * positions.diff().max():
        margin = 0
    return (lines < margin) | (lines >= len(is_sampled) - margin)
