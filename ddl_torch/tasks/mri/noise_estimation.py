"""Estimation of the noise level from centred k-space alone."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch.operators import crop_or_pad
from ddl_torch.tasks.measurement import compute_masked_median
from ddl_torch.tasks.mri.calibration import MIN_ACS_SIZE, find_acs_size

# The ACS estimate is biased low by correlated coil noise, so it only bounds the periphery's.
_ACS_BOUND_FACTOR = 4


def estimate_kspace_noise_sigma(kspace: Tensor, calibration: Tensor, mask: Tensor) -> Tensor:
    """Estimate the noise standard deviation of a complex k-space sample.

    Args:
        kspace: (batch, coils, H, W), with zeros where unmeasured.
        calibration: (batch, coils, H, W) k-space that holds the ACS region; it may be `kspace`.
        mask: (batch, 1, H, W) sampling mask of `calibration`.

    Returns:
        (batch, 1, 1, 1) sigma, in the units of `kspace`.
    """
    sigmas = []
    for item_kspace, item_calibration, item_mask in zip(
        kspace, calibration, mask[:, 0], strict=True
    ):
        sigma, acs_region = (
            _estimate_from_periphery(item_kspace),
            crop_or_pad(item_calibration, find_acs_size(item_mask)),
        )
        if min(acs_region.shape[1:]) >= MIN_ACS_SIZE and acs_region.any():
            sigma = sigma.minimum(_ACS_BOUND_FACTOR * _estimate_from_acs(acs_region))
        sigmas.append(sigma)
    return torch.stack(sigmas)


def _estimate_from_periphery(kspace: Tensor) -> Tensor:
    """Use the outer samples: they are noise, unless the object is sharp and the matrix small."""
    y, x = ((torch.arange(n, device=kspace.device) - n // 2) / n for n in kspace.shape[1:])
    radius = torch.hypot(y[:, None], x) * (kspace != 0).any(0)
    magnitudes = kspace[None, :, radius >= 0.8 * radius.max()].abs()
    # The magnitude of complex noise has a Rayleigh distribution, with median σ sqrt(ln 2).
    return compute_masked_median(magnitudes, magnitudes > 0) / math.sqrt(math.log(2))


def _estimate_from_acs(acs_region: Tensor) -> Tensor:
    """Estimate the noise from the median singular value of the k-space windows in `acs_region`.

    The signal in those windows has low rank over coils.
    """
    windows = functional.unfold(acs_region[None, acs_region.flatten(1).any(1)], 3)[0]
    return torch.linalg.svdvals(windows).median() / math.sqrt(max(windows.shape))
