"""Denoising."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ddl_torch.operators import Identity
from ddl_torch.tasks.base import Seed
from ddl_torch.tasks.image.base import (
    ProjectionLeastSquares,
    Restoration,
    RestorationMeasurement,
    build_scale_and_noise,
)
from ddl_torch.tasks.measurement import Example, cast_batch


@dataclass(frozen=True)
class DenoiseMeasurement(RestorationMeasurement):
    """Images with white Gaussian noise."""

    family = "denoise"

    @classmethod
    def from_images(
        cls, images: Tensor, *, noise: float | Tensor | None = None, peak: float = 1.0
    ) -> Self:
        """Create a measurement from noisy images.

        Args:
            images: Noisy images, (batch, 1, H, W), from 0 to about `peak`.
            noise: Sigma in the units of `images`, or None to estimate it from each image.
            peak: The nominal maximum of `images`.
        """
        images = cast_batch(images, torch.float32, "batch, 1, H, W")
        return cls(images, Identity(images.shape[1:]), *build_scale_and_noise(images, noise, peak))

    @cached_property
    def effective_sigma(self) -> Tensor:
        """The noise sigma, since the model is exact, with a floor that keeps it positive."""
        return torch.maximum(self.noise, 0.05 * super().effective_sigma)

    @cached_property
    def data_term(self) -> ProjectionLeastSquares:
        return ProjectionLeastSquares(self.operator, self.data)


@dataclass(frozen=True, kw_only=True)
class Denoise(Restoration):
    """Remove white Gaussian noise.

    Attributes:
        noise: Sigma of the noise, as a fraction of the intensity range.
    """

    name = "denoise"
    family = "denoise"

    noise: float = 0.05

    def simulate(self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]) -> Example:
        noisy = self.degrade(images, seeds)
        return Example(DenoiseMeasurement.from_images(noisy, noise=self.noise), images)
