"""Inpainting."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.operators import Mask
from ddl_torch.tasks.base import Seed, create_generator, draw_index
from ddl_torch.tasks.image.base import (
    ProjectionLeastSquares,
    Restoration,
    RestorationMeasurement,
    build_scale_and_noise,
    round_to_three_digits,
)
from ddl_torch.tasks.image.hole_filling import fill_holes
from ddl_torch.tasks.measurement import Example, cast_batch


@dataclass(frozen=True)
class InpaintMeasurement(RestorationMeasurement):
    """Images with zeros in their holes."""

    family = "inpaint"

    operator: Mask

    @classmethod
    def from_images(
        cls, images: Tensor, known: Tensor, *, noise: float | Tensor = 0.0, peak: float = 1.0
    ) -> Self:
        """Create a measurement from images with missing pixels.

        Args:
            images: Images, (batch, 1, H, W), from 0 to about `peak`.
            known: Boolean mask that broadcasts to `images`. Other pixels may hold any value, even
                NaN.
            noise: Sigma of the known pixels, in the units of `images`.
            peak: The nominal maximum of `images`.
        """
        images = cast_batch(images, torch.float32, "batch, 1, H, W")
        operator = Mask(known.to(images.device).expand_as(images))
        return cls(operator(images), operator, *build_scale_and_noise(images, noise, peak))

    @property
    def known(self) -> Tensor:
        """The boolean mask of measured pixels, (batch, 1, H, W)."""
        return self.operator.known

    def reconstruct_direct(self) -> Tensor:
        return fill_holes(self.data, self.known)

    @cached_property
    def data_term(self) -> ProjectionLeastSquares:
        return ProjectionLeastSquares(self.operator, self.data)

    def get_acquisition_parameters(self) -> dict[str, float | str]:
        return {
            "missing": round_to_three_digits(float((~self.known).float().mean())),
            **super().get_acquisition_parameters(),
        }


@dataclass(frozen=True, kw_only=True)
class Inpaint(Restoration):
    """Fill in missing pixels.

    Attributes:
        missing: The fraction of pixels that are removed.
        hole: The side length of each removed square, in pixels.
        noise: Sigma of white Gaussian noise, as a fraction of the intensity range.
    """

    name = "inpaint"
    family = "inpaint"

    missing: float = 0.5
    hole: int = 1
    noise: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "hole")
        if not 0 < self.missing < 1:
            raise InputError(f"missing={self.missing:g} must be a fraction in (0, 1).")

    def sample_mask(self, size: Sequence[int], seed: Seed) -> Tensor:
        """Sample the mask of known pixels. At least one square is known.

        Args:
            size: The image size, (H, W).
            seed: Only `seed.scan` is used, so all slices of a scan have the same mask.

        Returns:
            Boolean mask, (H, W).
        """
        generator = create_generator(seed.scan, "holes")
        # The grid is shifted at random, or a network could learn where squares begin.
        rows, columns = (
            (torch.arange(n) + draw_index(self.hole, generator)) // self.hole for n in size
        )
        cell_indices = rows[:, None] * (columns[-1] + 1) + columns
        areas = cell_indices.flatten().bincount()
        order = torch.randperm(len(areas), generator=generator)
        # Squares at the border are cut, so they are counted by area.
        is_missing = areas[order].cumsum(0) - areas[order] / 2 < self.missing * cell_indices.numel()
        is_missing[-1] = False
        return ~is_missing[order.argsort()][cell_indices]

    def degrade(self, images: Tensor, seeds: Sequence[Seed], peak: float = 1.0) -> Tensor:
        return Mask(self._sample_batch_masks(images, seeds))(super().degrade(images, seeds, peak))

    def simulate(self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]) -> Example:
        noisy, known = super().degrade(images, seeds), self._sample_batch_masks(images, seeds)
        return Example(InpaintMeasurement.from_images(noisy, known, noise=self.noise), images)

    def get_training_range(self) -> dict[str, list[Any]]:
        return {"missing": self.get_training_values("missing"), **super().get_training_range()}

    def _sample_batch_masks(self, images: Tensor, seeds: Sequence[Seed]) -> Tensor:
        return torch.stack([self.sample_mask(images.shape[2:], seed) for seed in seeds])[:, None]
