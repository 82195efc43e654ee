"""Smooth interpolation across holes of any size."""

import torch
from torch import Tensor
from torch.nn import functional

_SMOOTHING_ITERATIONS = 8


def fill_holes(images: Tensor, known: Tensor) -> Tensor:
    """Interpolate unknown pixels by approximately solving Laplace's equation.

    Each pyramid level is initialised from the next coarser one, so a few iterations suffice.

    Args:
        images: Images, (batch, 1, H, W). Unknown pixels may hold any value.
        known: Boolean mask of the valid pixels, (batch, 1, H, W).

    Returns:
        Filled images, (batch, 1, H, W). An image with no known pixel is zero.
    """
    images = torch.where(known, images, 0)
    rows, columns = images.shape[2:]
    if rows * columns == 1 or known.all():
        return images
    known_fraction = _downsample_by_two(known.to(images))
    coarse = fill_holes(
        _downsample_by_two(images) / known_fraction.clamp(min=0.25), known_fraction > 0
    )
    estimate = functional.interpolate(coarse, scale_factor=2, mode="bilinear")[..., :rows, :columns]
    for _ in range(_SMOOTHING_ITERATIONS):
        estimate = _apply_binomial_filter(torch.where(known, images, estimate))
    return torch.where(known, images, estimate)


def _downsample_by_two(images: Tensor) -> Tensor:
    return functional.avg_pool2d(images, 2, ceil_mode=True, divisor_override=4)


def _apply_binomial_filter(images: Tensor) -> Tensor:
    """Convolve with (1, 2, 1) / 4 along both axes."""
    x = functional.pad(images, (1, 1, 1, 1), "replicate")
    x = (x[..., :-2] + x[..., 2:]).add_(x[..., 1:-1], alpha=2)
    return (x[..., :-2, :] + x[..., 2:, :]).add_(x[..., 1:-1, :], alpha=2).div_(16)
