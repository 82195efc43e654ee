"""Base classes of denoising, deblurring and inpainting, whose data lie on the image grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.operators import Operator
from ddl_torch.solvers import LeastSquares
from ddl_torch.tasks.base import Seed, Task, create_generator, crop_scored_region
from ddl_torch.tasks.image.noise_estimation import estimate_noise
from ddl_torch.tasks.measurement import Measurement


@dataclass(frozen=True)
class RestorationMeasurement(Measurement):
    """Degraded images, (batch, 1, H, W), with white noise."""

    def reconstruct_direct(self) -> Tensor:
        return self.data

    def get_acquisition_parameters(self) -> dict[str, float | str]:
        return {"noise": round_to_three_digits(float(self.normalise_intensity().noise.median()))}


def round_to_three_digits(value: float) -> float:
    """Round to three significant digits.

    Args:
        value: The number to round.
    """
    return float(f"{value:.3g}")


def build_scale_and_noise(
    images: Tensor, noise: float | Tensor | None, peak: float
) -> tuple[Tensor, Tensor]:
    """Build the intensity scale and the noise sigma of a measurement.

    Args:
        images: Degraded images, (batch, 1, H, W).
        noise: Sigma in the units of `images`: a scalar, one for each image, or None to estimate it.
        peak: The nominal maximum of `images`.

    Returns:
        The scale and sigma, each (batch, 1, 1, 1).
    """
    ones = images.new_ones(len(images), 1, 1, 1)
    noise_sigma = estimate_noise(images) if noise is None else torch.as_tensor(noise).to(ones)
    return peak * ones, noise_sigma.reshape(-1, 1, 1, 1) * ones


class ProjectionLeastSquares(LeastSquares):
    """½||Ax - y||² for a diagonal A of zeros and ones, whose prox has a closed form.

    Args:
        operator: The projection A.
        data: The measured y, (batch, 1, H, W).
    """

    def __init__(self, operator: Operator, data: Tensor) -> None:
        super().__init__(operator, data, norm=1.0)

    def apply_prox(self, prior_mean: Tensor, weight: float | Tensor, *, steps: int) -> Tensor:
        return prior_mean + self.operator(self.data - prior_mean) / (1 + weight)


@dataclass(frozen=True, kw_only=True)
class Restoration(Task):
    """Base class of tasks that degrade an image on its own grid.

    Attributes:
        noise: Sigma of white Gaussian noise, as a fraction of the intensity range.
    """

    noise: float

    def __post_init__(self) -> None:
        if not 0 <= self.noise <= 1:
            raise InputError(f"noise={self.noise:g} must be a fraction of the range, in [0, 1].")

    def prepare_images(self, images: Tensor) -> Tensor:
        return crop_scored_region(images)

    def degrade(self, images: Tensor, seeds: Sequence[Seed], peak: float = 1.0) -> Tensor:
        """Simulate the measured data of clean images.

        Args:
            images: Clean images, (batch, 1, H, W).
            seeds: One seed for each image.
            peak: The intensity range of `images`, by which `noise` is multiplied.

        Returns:
            Degraded images, (batch, 1, H, W), in the units of `images`.
        """
        noise_samples = [
            torch.randn(images.shape[1:], generator=create_generator(*seed)) for seed in seeds
        ]
        return images + self.noise * peak * torch.stack(noise_samples).to(images)

    def get_training_range(self) -> dict[str, list[Any]]:
        return {"noise": self.get_training_values("noise")}
