"""l1-wavelet reconstruction with cycle spinning, by FISTA (Beck and Teboulle 2009)."""

import math

import torch
from torch import Tensor

from ddl_torch._utils.tensors import square_magnitude
from ddl_torch.solvers.data_terms import LeastSquares

# The minimum initial threshold, as a fraction of the image's range. It speeds up de-aliasing.
_INITIAL_THRESHOLD = 0.01


@torch.no_grad()
def minimise_wavelet_norm(
    term: LeastSquares, initial_value: Tensor, weight: Tensor, *, levels: int, steps: int
) -> Tensor:
    """Minimise term(x) + weight · ||Wx||₁, averaged over every shift of a periodic Haar basis W.

    Args:
        term: The data term.
        initial_value: The first iterate, (batch, channels, H, W), of about unit range.
        weight: The final threshold, in image units, broadcastable to `initial_value`.
        levels: The number of wavelet levels.
        steps: The number of iterations.

    Returns:
        The last iterate after one more gradient step on `term`, (batch, channels, H, W).
    """
    initial_threshold = weight.clamp(min=_INITIAL_THRESHOLD)
    image = extrapolated = initial_value
    momentum = 1.0
    for step in range(steps):
        progress = min(1.0, 1.5 * step / steps)
        threshold = initial_threshold ** (1 - progress) * weight**progress
        previous, image = (
            image,
            shrink_with_cycle_spinning(_take_gradient_step(term, extrapolated), threshold, levels),
        )
        previous_momentum, momentum = momentum, (1 + math.sqrt(1 + 4 * momentum**2)) / 2
        extrapolated = torch.lerp(previous, image, 1 + (previous_momentum - 1) / momentum)
    return _take_gradient_step(term, image)


def shrink_with_cycle_spinning(
    image: Tensor, threshold: Tensor, levels: int, dilation: int = 1
) -> Tensor:
    """Soft-threshold the Haar detail coefficients, and average over all cyclic shifts.

    Args:
        image: Real or complex images, (..., H, W).
        threshold: The threshold of the finest level, which is halved for each coarser level.
        levels: The number of wavelet levels.
        dilation: The distance between the filter taps of the finest level, in pixels.

    Returns:
        The images, (..., H, W).
    """
    if not levels:
        return image
    # Sums and differences of four pixels are twice the orthonormal coefficients.
    (low_pass, *details), band_threshold = _decompose_haar(image, dilation), 2 * threshold
    low_pass = shrink_with_cycle_spinning(low_pass, threshold, levels - 1, 2 * dilation)
    details = [
        band * (1 - band_threshold * square_magnitude(band).rsqrt_()).clamp_(min=0)
        for band in details
    ]
    rows = (
        _merge_bands(low_pass, details[0], dilation, -1),
        _merge_bands(details[1], details[2], dilation, -1),
    )
    return _merge_bands(*rows, dilation, -2) / 16


def _decompose_haar(image: Tensor, dilation: int) -> list[Tensor]:
    bands = [image]
    for axis in (-2, -1):
        pairs = [(band, band.roll(dilation, axis)) for band in bands]
        bands = [
            part for original, shifted in pairs for part in (original + shifted, original - shifted)
        ]
    return bands


def _merge_bands(sums: Tensor, differences: Tensor, dilation: int, axis: int) -> Tensor:
    return (sums - differences).roll(-dilation, axis).add_(sums).add_(differences)


def _take_gradient_step(term: LeastSquares, image: Tensor) -> Tensor:
    return image + term.back_projection - term.normal(image)
