"""AUTO-SMASH (Jakob et al. 1998), fitted over all calibration lines (Heidemann et al. 2001)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.methods.classical.mri import kspace_interpolation as kernels
from ddl_torch.methods.classical.mri.coil_by_coil import CoilByCoil
from ddl_torch.methods.classical.mri.grappa import GrappaSettings
from ddl_torch.operators import centred_ifft, crop_or_pad
from ddl_torch.tasks.measurement import replace_zeros_with_one
from ddl_torch.tasks.mri.calibration import (
    DEFAULT_ACS_SIZE,
    compute_low_resolution_images,
    compute_virtual_coils,
)
from ddl_torch.tasks.mri.coils import normalise_sensitivity_maps, root_sum_of_squares
from ddl_torch.tasks.mri.espirit import compute_unit_phasor

_MIXTURE_ITERATIONS = 40
# Below this fraction of their maximum, blurred images do not determine the sensitivities.
_MIN_RELATIVE_MAGNITUDE = 0.03
_DAMPING = 0.1  # Large weights that cancel would amplify the noise of the composite.


@dataclass(frozen=True)
class AutoSmashSettings(GrappaSettings):
    """The settings of `auto_smash`: those of `grappa`, with another meaning of `kernel`.

    Attributes:
        kernel: The window's length along a line. The papers use 1.
    """

    kernel: int = 3


class AutoSmash(CoilByCoil):
    """AUTO-SMASH: the missing lines of one weighted sum of the coils."""

    name = "auto_smash"
    Settings = AutoSmashSettings

    def reconstruct_coil_images(
        self, kspace: Tensor, sampled: Tensor, calibration: Tensor, variance: float
    ) -> Tensor:
        settings = self.settings
        if _is_column_mask(sampled):
            min_window = settings.kernel, 3
        elif _is_column_mask(sampled.T):
            min_window = 3, settings.kernel
        else:
            raise InputError("auto_smash needs a mask of whole lines; use grappa or spirit.")
        centre = crop_or_pad(calibration, [min(DEFAULT_ACS_SIZE, n) for n in calibration.shape[1:]])
        centre = centre / replace_zeros_with_one(centre.abs().max())
        mixture = fit_uniform_mixture(
            compute_low_resolution_images(centre, (2 * DEFAULT_ACS_SIZE, 2 * DEFAULT_ACS_SIZE))
        )
        window = kernels.select_window(kspace, min_window, calibration)
        composite = kernels.interpolate_kspace(
            kspace,
            sampled,
            calibration,
            window,
            damping=settings.weight * variance,
            balance=settings.balance,
            mixture=mixture,
        )

        # Divide by the composite's sensitivity to remove its shading.
        blurred = compute_low_resolution_images(centre, tuple(sampled.shape))
        magnitudes, composite_image = (
            root_sum_of_squares(blurred),
            torch.tensordot(mixture.T, blurred, 1),
        )
        min_magnitude = _MIN_RELATIVE_MAGNITUDE * replace_zeros_with_one(magnitudes.max())
        gain = (
            magnitudes.hypot(min_magnitude)
            / composite_image.abs().hypot(min_magnitude)
            * compute_unit_phasor(composite_image).conj()
        )
        return normalise_sensitivity_maps(blurred) * (gain * centred_ifft(composite))

    def search_space(self) -> dict[str, list[Any]]:
        return {"weight": [50.0, 150.0, 450.0], "kernel": [1, 3, 5]}


def fit_uniform_mixture(images: Tensor) -> Tensor:
    """Fit coil weights whose composite's magnitude approximates the root sum of squares.

    A plain sum has signal voids where phases cancel. This alternates between fitting the weights
    and a free phase. A void is a local minimum, so the fit starts from every coil and every virtual
    coil, and keeps the result with the largest minimum magnitude.

    Args:
        images: Low-resolution coil images, (coils, h, w).

    Returns:
        Complex weights, (coils, 1).
    """
    magnitudes = root_sum_of_squares(images).flatten()
    pixels = (
        normalise_sensitivity_maps(images)
        .flatten(1)
        .T[magnitudes >= 3 * _MIN_RELATIVE_MAGNITUDE * magnitudes.max()]
    )
    pseudo_inverse = kernels.solve_ridge(pixels.mH @ pixels, pixels.mH, _DAMPING)
    mixtures = torch.cat(
        [torch.eye(len(images)).to(images), compute_virtual_coils(images).conj()], 1
    )
    for _ in range(_MIXTURE_ITERATIONS):
        mixtures = pseudo_inverse @ (pixels @ mixtures).sgn()
    min_responses = (pixels @ mixtures).abs().amin(0)
    return mixtures[:, min_responses.argmax(), None]


def _is_column_mask(sampled: Tensor) -> bool:
    """Return whether the mask selects columns, ignoring zero padding and a partial echo."""
    return len(sampled.unique_consecutive(dim=0)) <= 4 and not sampled[len(sampled) // 2].all()
