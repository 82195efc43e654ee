"""Estimates that need only an operator and its data: its norm, a direct image, scale and noise.

Except in `estimate_operator_norm`, the operator has a norm of about 1, and data have as many axes
as images. Every estimate is proportional to the data.
"""

import torch
from torch import Tensor

from ddl_torch._utils.tensors import compute_norm
from ddl_torch.operators import Gradient, Operator
from ddl_torch.solvers import conjugate_gradient
from ddl_torch.tasks.image.noise_estimation import estimate_noise

_POWER_STEPS, _CG_STEPS = 20, 40
# Power iteration approaches the norm from below, and PDHG needs a bound.
_NORM_MARGIN = 1.05
# The standard deviation of an image's finite differences, as a fraction of its range.
_GRADIENT_SIGMA = 0.1
_MIN_SMOOTHING = 0.003
_SCALE_QUANTILE = 0.995


def _draw_white_noise(like: Tensor) -> Tensor:
    """Return the same unit-variance samples for each item, so that batching changes no result."""
    generator = torch.Generator().manual_seed(0)
    samples = torch.randn(like.shape[1:], dtype=like.dtype, generator=generator)
    return samples.to(like.device).expand_as(like).contiguous()


def estimate_operator_norm(operator: Operator, data: Tensor) -> float:
    """Estimate an upper bound of the largest singular value; zero for the zero map.

    Args:
        operator: Any operator, of any magnitude.
        data: (batch, *range_shape). Only its shape, dtype and device are used.
    """
    initial_value = operator.adjoint(_draw_white_noise(data))
    # Dividing by this first keeps the squares of the iterates within float32's range.
    magnitude = float(initial_value.abs().max())
    if not magnitude > 0:
        return magnitude
    norm = (1 / magnitude * operator).norm(_POWER_STEPS, initial_value / magnitude)
    return _NORM_MARGIN * magnitude * norm


def solve_smooth_least_squares(operator: Operator, data: Tensor, noise_ratio: Tensor) -> Tensor:
    """Minimise ||Ax - y||² + λ||∇x||², which also interpolates what A does not measure.

    Args:
        operator: A, with a norm of about 1.
        data: y, (batch, *range_shape).
        noise_ratio: The noise sigma over the image's range, for each item. It sets λ.

    Returns:
        Images, (batch, *domain_shape).
    """
    gradient = Gradient(operator.domain_shape)
    weight = (noise_ratio / _GRADIENT_SIGMA).square() + _MIN_SMOOTHING
    return conjugate_gradient(
        lambda image: operator.normal(image) + weight * gradient.normal(image),
        operator.adjoint(data),
        max_iterations=_CG_STEPS,
    )


def estimate_intensity_scale(images: Tensor) -> Tensor:
    """Estimate the intensity range of each image as the 99.5% quantile of its magnitudes.

    Args:
        images: Real or complex, (batch, ...).

    Returns:
        (batch, 1, ...), with as many axes as `images`. At least 25% of each maximum.
    """
    magnitudes = images.abs().flatten(1)
    rank = max(1, round(_SCALE_QUANTILE * magnitudes.shape[1]))
    # The lower bound covers sparse images, whose quantile would be near zero.
    scale = magnitudes.kthvalue(rank, 1).values.maximum(0.25 * magnitudes.amax(1))
    return scale.view(-1, *[1] * (images.ndim - 1))


def estimate_noise_sigma(operator: Operator, data: Tensor, images: Tensor) -> Tensor:
    """Estimate white noise from the part of the data that a smooth image does not explain.

    The back-projected residual is measured in its flattest patches, and compared with that of
    white noise of unit variance. Where A mixes distant pixels, as random projections do, texture
    reaches those patches too and cannot be told from noise. The estimate is then reduced, because
    too low a value costs less than too high a one.

    Args:
        operator: A, with a norm of about 1.
        data: y, (batch, *range_shape).
        images: `solve_smooth_least_squares` of `data` at a `noise_ratio` of zero.

    Returns:
        The standard deviation of one sample for each item, with as many axes as `data`.
    """
    white_noise = _draw_white_noise(data)
    noise_images = solve_smooth_least_squares(operator, white_noise, 0 * compute_norm(data))
    measured = _measure_residual_noise(operator, data, images)
    reference = _measure_residual_noise(operator, white_noise, noise_images)
    sigma = torch.where(reference > 0, measured / reference, 0).view_as(compute_norm(data))
    return sigma * (1 - _measure_mixing(operator, images)).square()


def estimate_noise_gain(operator: Operator, data: Tensor) -> float:
    """Estimate the RMS of Aᴴn for white noise n of unit variance, which is that of A's columns.

    Args:
        operator: Any operator.
        data: (batch, *range_shape). Only its shape, dtype and device are used.
    """
    return float(operator.adjoint(_draw_white_noise(data)).abs().square().mean().sqrt())


def _measure_mixing(operator: Operator, like: Tensor) -> Tensor:
    """Return from 0 to 1 how much AᴴA spreads the left half of each image to the right half."""
    source = _draw_white_noise(like)
    strip_width = max(1, like.shape[-1] // 8)
    source[..., 4 * strip_width :] = 0
    response = operator.normal(source)
    inside, outside = (
        compute_norm(response[..., k * strip_width : (k + 1) * strip_width]) for k in (1, 5)
    )
    return torch.where(inside > 0, outside / inside, 0).square().clamp(max=1)


def _measure_residual_noise(operator: Operator, data: Tensor, images: Tensor) -> Tensor:
    """Return the median, over each item's planes, of the noise in Aᴴ(y - Ax)."""
    residual = operator.adjoint(data - operator(images))
    if residual.is_complex():
        residual = torch.cat([residual.real, residual.imag], 1)
    planes = residual.reshape(-1, 1, *residual.shape[-2:])
    return estimate_noise(planes).view(len(data), -1).median(1).values
