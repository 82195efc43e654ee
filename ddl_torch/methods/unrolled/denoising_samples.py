"""Noisy and clean crops, on which a prior trains far faster than inside the unrolled loop."""

import math

import torch
from torch import Tensor

from ddl_torch.methods.layout import complex_to_channels, flatten_to_slices
from ddl_torch.operators import Patches

_CROP_SIZE, _CROPS_PER_IMAGE = 48, 12
_LOG_SIGMA_RANGE = math.log(0.004), math.log(0.12)


def sample_noisy_crops(images: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Select the crops with the largest mean gradient, and add white noise of log-uniform sigma.

    Args:
        images: Clean images or volumes at unit scale, (batch, 1, ...), real or complex.
        generator: A CPU generator.

    Returns:
        The noisy and the clean crops, each (n, planes, side, side), and sigma, (n, 1, 1, 1).
    """
    planes = flatten_to_slices(complex_to_channels(images))
    side = min(_CROP_SIZE, *planes.shape[2:])
    crops = Patches(tuple(planes.shape[1:]), side, max(1, side - 8))(planes)
    crops = crops.reshape(-1, planes.shape[1], side, side)
    mean_gradient = crops.diff().abs().mean((1, 2, 3))
    clean = crops[mean_gradient.topk(min(_CROPS_PER_IMAGE * len(images), len(crops))).indices]
    log_sigma = torch.empty(len(clean), 1, 1, 1).uniform_(*_LOG_SIGMA_RANGE, generator=generator)
    sigma, noise = log_sigma.exp().to(clean), torch.randn(clean.shape, generator=generator)
    return clean + sigma * noise.to(clean), clean, sigma
