"""Super-resolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.operators import Resize, resize
from ddl_torch.solvers import LeastSquares
from ddl_torch.tasks.base import Seed, Task, crop_scored_region
from ddl_torch.tasks.measurement import Example, Measurement, cast_batch

MAX_SCALE = 16


@dataclass(frozen=True)
class SrMeasurement(Measurement):
    """Low-resolution images, modelled as the antialiased bicubic downscaling of larger ones.

    Attributes:
        factor: The upscaling factor.
    """

    family = "sr"

    factor: float

    @classmethod
    def from_images(
        cls, images: Tensor, scale: float, *, size: tuple[int, ...] | None = None, peak: float = 1.0
    ) -> Self:
        """Create a measurement from low-resolution images.

        Args:
            images: Images, (batch, 1, h, w), from 0 to about `peak`.
            scale: The upscaling factor.
            size: The output size, (H, W). By default, `scale` times the input size, rounded.
            peak: The nominal maximum of `images`.
        """
        images = cast_batch(images, torch.float32, "batch, 1, h, w")
        input_size = tuple(images.shape[2:])
        operator = Resize(size or compute_upscaled_size(input_size, scale), input_size)
        ones = images.new_ones(len(images), 1, 1, 1)
        return cls(images, operator, scale=peak * ones, noise=0 * ones, factor=scale)

    def reconstruct_direct(self) -> Tensor:
        return resize(self.data, self.operator.domain_shape[1:])

    @cached_property
    def data_term(self) -> LeastSquares:
        # Constants pass unchanged; the kernel's ripple adds under 2% at fractional scales.
        pixel_ratio = math.prod(self.operator.range_shape) / math.prod(self.operator.domain_shape)
        return LeastSquares(self.operator, self.data, 1.02 * math.sqrt(pixel_ratio))

    def get_acquisition_parameters(self) -> dict[str, float | str]:
        return {"scale": self.factor}


def compute_upscaled_size(size: Sequence[int], scale: float) -> tuple[int, ...]:
    """Return the size after upscaling, rounded to integers.

    Args:
        size: The length of each axis, in pixels.
        scale: The upscaling factor, in (1, 16].
    """
    require_scale(scale)
    return tuple(round(length * scale) for length in size)


def require_scale(scale: float) -> None:
    """Validate an upscaling factor.

    Args:
        scale: The factor to validate.

    Raises:
        InputError: `scale` is outside (1, 16].
    """
    if not 1 < scale <= MAX_SCALE:
        raise InputError(f"scale={scale:g} must be above 1 and at most {MAX_SCALE}.")


@dataclass(frozen=True, kw_only=True)
class SuperResolution(Task):
    """Enlarge images that were shrunk by antialiased bicubic resampling.

    Attributes:
        scale: The upscaling factor, in (1, 16].
    """

    name = "sr"
    family = "sr"

    scale: float = 2

    def __post_init__(self) -> None:
        require_scale(self.scale)

    def prepare_images(self, images: Tensor) -> Tensor:
        """Crop to an integer number of low-resolution pixels, as published benchmarks do."""
        images = crop_scored_region(images)
        height, width = compute_upscaled_size(
            [int(n / self.scale) for n in images.shape[2:]], self.scale
        )
        return images[..., :height, :width]

    def simulate(self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]) -> Example:
        size = tuple(images.shape[2:])
        downscaled = resize(images, self.compute_downscaled_size(size))
        return Example(SrMeasurement.from_images(downscaled, self.scale, size=size), images)

    def compute_downscaled_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """Return the size of the low-resolution image, with at least 1 pixel on each axis.

        Args:
            size: The high-resolution size, (H, W).
        """
        return tuple(max(1, round(length / self.scale)) for length in size)

    def get_training_range(self) -> dict[str, list[Any]]:
        return {"scale": self.get_training_values("scale")}
