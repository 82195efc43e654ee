"""Deblurring with a known point-spread function."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.operators import Blur, gaussian_psf
from ddl_torch.solvers import LeastSquares
from ddl_torch.tasks.base import Seed
from ddl_torch.tasks.image.base import (
    Restoration,
    RestorationMeasurement,
    build_scale_and_noise,
    round_to_three_digits,
)
from ddl_torch.tasks.measurement import Example, cast_batch

MAX_BLUR = 100


@dataclass(frozen=True)
class DeblurMeasurement(RestorationMeasurement):
    """Blurred, noisy images.

    Attributes:
        operator: The convolution with the point-spread function.
        width: The standard deviation of the blur along one axis, in pixels.
    """

    family = "deblur"

    operator: Blur
    width: float

    @classmethod
    def from_images(
        cls,
        images: Tensor,
        blur: float | Tensor,
        *,
        noise: float | Tensor | None = None,
        peak: float = 1.0,
    ) -> Self:
        """Create a measurement from blurred images.

        Args:
            images: Blurred images, (batch, 1, H, W), from 0 to about `peak`.
            blur: A Gaussian's sigma in pixels, or a 2D point-spread function centred at index
                n // 2, which is normalised to unit sum.
            noise: Sigma in the units of `images`, or None to estimate it from each image.
            peak: The nominal maximum of `images`.
        """
        images, psf = cast_batch(images, torch.float32, "batch, 1, H, W"), build_psf(blur)
        width = _compute_psf_sigma(psf) if isinstance(blur, Tensor) else blur
        operator = Blur(images.shape[2:], psf)
        return cls(images, operator, *build_scale_and_noise(images, noise, peak), width)

    @cached_property
    def data_term(self) -> LeastSquares:
        return LeastSquares(self.operator, self.data, self.operator.compute_norm_bound())

    def get_acquisition_parameters(self) -> dict[str, float | str]:
        return {"blur": round_to_three_digits(self.width), **super().get_acquisition_parameters()}


def build_psf(blur: float | Tensor) -> Tensor:
    """Build a validated 2D point-spread function of unit sum.

    Args:
        blur: A Gaussian's sigma in pixels, or an unnormalised 2D point-spread function.

    Raises:
        InputError: Sigma is outside (0, 100], or the array is not 2D and finite with a positive
            sum.
    """
    if not isinstance(blur, Tensor):
        if not 0 < blur <= MAX_BLUR:
            raise InputError(f"blur={blur:g} must be above 0 and at most {MAX_BLUR} pixels.")
        return gaussian_psf(blur)
    psf = blur.double()
    if psf.ndim != 2 or not psf.isfinite().all() or psf.sum() <= 1e-6 * psf.abs().sum():
        raise InputError("a point-spread function must be 2D and finite, with a positive sum.")
    return psf / psf.sum()


def _compute_psf_sigma(psf: Tensor) -> float:
    """Return the sigma of the Gaussian with the same second moment, in pixels."""
    weights = (psf.abs() / psf.abs().sum()).flatten().cpu()
    coordinates = torch.cartesian_prod(*(torch.arange(n).double() for n in psf.shape))
    return float((weights @ (coordinates - weights @ coordinates).square()).mean().sqrt())


@dataclass(frozen=True, kw_only=True)
class Deblur(Restoration):
    """Sharpen noisy images with a known blur.

    Attributes:
        blur: Sigma of the Gaussian point-spread function, in pixels.
        noise: Sigma of white Gaussian noise, as a fraction of the intensity range.
    """

    name = "deblur"
    family = "deblur"

    blur: float = 1.5
    noise: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        build_psf(self.blur)

    def degrade(self, images: Tensor, seeds: Sequence[Seed], peak: float = 1.0) -> Tensor:
        return super().degrade(Blur(images.shape[2:], build_psf(self.blur))(images), seeds, peak)

    def simulate(self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]) -> Example:
        blurred = self.degrade(images, seeds)
        return Example(DeblurMeasurement.from_images(blurred, self.blur, noise=self.noise), images)

    def get_training_range(self) -> dict[str, list[Any]]:
        return {"blur": self.get_training_values("blur"), **super().get_training_range()}
