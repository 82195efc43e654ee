"""A linear filter that sharpens a bicubic enlargement, fitted by least squares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method
from ddl_torch.networks import apply_tiled
from ddl_torch.solvers.regression import RidgeRegression
from ddl_torch.tasks import Example, Measurement, Task


@dataclass(frozen=True)
class LinearSettings:
    """The settings of `linear`.

    Attributes:
        size: The side of the square filter in pixels. Odd, and at least 3.
    """

    size: int = 9

    def __post_init__(self) -> None:
        if self.size < 3 or self.size % 2 == 0:
            raise InputError(f"size={self.size} must be odd and at least 3.")


class Linear(Method):
    """One filter after bicubic, fitted by least squares."""

    name = "linear"
    families = ("sr",)
    Settings = LinearSettings
    constructor_settings = ("size",)
    needs_fit = True

    def __init__(
        self, settings: LinearSettings | None = None, task: Task | None = None, **values: Any
    ) -> None:
        super().__init__(settings, task, **values)
        self.taps = nn.Buffer(torch.zeros(1, 1, self.settings.size, self.settings.size))

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        regression = RidgeRegression()
        for measurement, targets in examples:
            for image, target in zip(measurement.reconstruct_direct(), targets, strict=True):
                windows = functional.unfold(self._pad_borders(image), self.settings.size).T
                error = (target - image).reshape(-1, 1)
                # PSNR is averaged in decibels, so each image is weighted by its inverse RMSE.
                weight = (error.square().mean() + 1e-6).rsqrt()
                regression.add(weight * (windows - windows.mean(1, keepdim=True)), weight * error)
        taps = regression.solve(ridge=1e-9)
        self.taps.copy_((taps - taps.mean()).reshape_as(self.taps))

    def reconstruct(self, measurement: Measurement) -> Tensor:
        def sharpen(images: Tensor) -> Tensor:
            return images + functional.conv2d(self._pad_borders(images), self.taps)

        return apply_tiled(
            sharpen,
            measurement.reconstruct_direct(),
            receptive_radius=self.settings.size,
            tile_size=512,
        )

    def render_atoms(self) -> Tensor:
        return self.taps[0]

    def _pad_borders(self, images: Tensor) -> Tensor:
        return functional.pad(images, (self.settings.size // 2,) * 4, "replicate")
