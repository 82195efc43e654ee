"""The base class of tasks, which simulate measurements from clean images reproducibly."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ddl_torch.operators import crop_or_pad
from ddl_torch.tasks.measurement import Example

_MAX_SCORED_LENGTH = 2048


def create_generator(*key: object) -> torch.Generator:
    """Create a CPU generator seeded from `key`, so that draws are the same on every device.

    Args:
        *key: Values whose `repr` is hashed into the seed.
    """
    digest = hashlib.blake2b(repr(key).encode(), digest_size=7).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest))


def draw_index(count: int, generator: torch.Generator) -> int:
    """Draw an integer uniformly from [0, `count`).

    Args:
        count: The number of possible indices.
        generator: A CPU generator.
    """
    return int(torch.randint(count, (), generator=generator))


def draw_uniform(low: float, high: float, generator: torch.Generator) -> float:
    """Draw a float uniformly from [`low`, `high`).

    Args:
        low: The lower bound.
        high: The upper bound.
        generator: A CPU generator.
    """
    return low + (high - low) * float(torch.rand((), generator=generator))


class Seed(NamedTuple):
    """The key from which the random parts of one item's simulation are drawn.

    Attributes:
        scan: Identifies the scan. Masks and coil sensitivities depend on it alone.
        slice: The slice's index. Noise and phase depend on both fields.
    """

    scan: str
    slice: int = 0


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A simulated acquisition. Clean images are (batch, 1, H, W), in about [0, 1].

    Attributes:
        vary: For any setting, the values that training draws from. Evaluation ignores it.
    """

    name: ClassVar[str]
    family: ClassVar[str]
    channels: ClassVar[int] = 1  # Real values per pixel: 2 for complex images.
    guided: ClassVar[bool] = False  # Whether channel 1 of clean images is a registered guide.

    vary: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def depth(self) -> int:
        """The slice count of clean images. Above 1, they are volumes, (batch, 1, depth, H, W)."""
        return 1

    def draw_variant(self, generator: torch.Generator) -> Self:
        """Return a copy with one value drawn for each setting in `vary`.

        Args:
            generator: A CPU generator.
        """
        drawn_settings = {
            key: values[draw_index(len(values), generator)] for key, values in self.vary.items()
        }
        return replace(self, **drawn_settings)

    def get_loading_settings(self) -> dict[str, Any]:
        """Return the settings that are applied once, when scans are loaded, and not per batch."""
        return {}

    def get_training_values(self, setting: str) -> list[Any]:
        """Return the values that a setting takes during training.

        Args:
            setting: The name of a field of this task.
        """
        return self.vary.get(setting, [getattr(self, setting)])

    @abstractmethod
    def prepare_images(self, images: Tensor) -> Tensor:
        """Crop, pad or resize clean images to the grid that `simulate` expects.

        Args:
            images: Clean images, (batch, channels, H, W), or (batch, channels, slices, H, W).
        """

    @abstractmethod
    def simulate(self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]) -> Example:
        """Simulate the acquisition of a batch.

        Args:
            images: The output of `prepare_images`.
            field_mm: The length of each image's longer side in millimetres, (batch,).
            seeds: One seed per item.

        Returns:
            The measurement and its target images.
        """

    def compute_normalised_targets(
        self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]
    ) -> Tensor:
        """Return the targets of `simulate` at unit scale. A subclass may skip the simulation.

        Args:
            images: The output of `prepare_images`.
            field_mm: The length of each image's longer side in millimetres, (batch,).
            seeds: One seed per item.
        """
        return self.simulate(images, field_mm, seeds).normalise_intensity().target

    @abstractmethod
    def get_training_range(self) -> dict[str, list[Any]]:
        """Return the values of `Measurement.get_acquisition_parameters` that occur in training."""


def pad_to_square(images: Tensor) -> Tensor:
    """Zero-pad images symmetrically to the length of their longer side.

    Args:
        images: (..., H, W).
    """
    side = max(images.shape[-2:])
    return crop_or_pad(images, (side, side))


def crop_middle_slices(volumes: Tensor) -> Tensor:
    """Crop volumes to the middle half of their slices, beyond which cone-beam data are incomplete.

    Args:
        volumes: (batch, channels, slices, H, W).
    """
    margin = volumes.shape[2] // 4
    return volumes[:, :, margin : volumes.shape[2] - margin]


def crop_scored_region(images: Tensor) -> Tensor:
    """Centre-crop images to at most 2048 pixels per axis, to bound the memory of evaluation.

    Args:
        images: (batch, channels, H, W), or (batch, channels, slices, H, W).
    """
    return crop_or_pad(images, [min(length, _MAX_SCORED_LENGTH) for length in images.shape[2:]])
