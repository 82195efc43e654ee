"""Accelerated multi-coil MRI."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.operators import centred_fft, centred_ifft, crop_or_pad, resize
from ddl_torch.tasks.base import Seed, Task, create_generator, pad_to_square
from ddl_torch.tasks.measurement import Example
from ddl_torch.tasks.mri.calibration import (
    DEFAULT_ACS_SIZE,
    MIN_ACS_SIZE,
    compute_low_resolution_images,
)
from ddl_torch.tasks.mri.coils import simulate_image_phase, simulate_sensitivity_maps
from ddl_torch.tasks.mri.espirit import compute_unit_phasor
from ddl_torch.tasks.mri.measurement import MriMeasurement
from ddl_torch.tasks.mri.sampling_masks import (
    SamplingPattern,
    compute_max_acs_size,
    create_sampling_mask,
    infer_sampling_mask,
)
from ddl_torch.tasks.mri.self_supervision import (
    SelfSupervisedExample,
    create_self_supervised_example,
    is_undersampled,
)

_MAX_PIXEL_COUNT = 1024**2
# -150 to 150 HU in normalised units, which covers fat and muscle, where MRI has most contrast.
_SOFT_TISSUE_RANGE = 0.425, 0.575


@dataclass(frozen=True, kw_only=True)
class Mri(Task):
    """Reconstruct undersampled multi-coil k-space, with maps estimated from its centre.

    Complex inputs are measured k-space, (batch, coils, H, W), for which only the mask is simulated.

    Attributes:
        acceleration: The nominal undersampling factor R.
        mask: The sampling pattern; see `create_sampling_mask`.
        calibration: The number of fully sampled central lines. None uses fastMRI's fraction.
        coils: The number of simulated receive coils.
        noise: The standard deviation of a complex sample, relative to the image's range.
        size: The side in pixels to which slices are resampled after padding to a square. None keeps
            their grid.
        resolution: The central fraction of k-space that is acquired along each axis. Below 1, the
            image is smaller and has Gibbs ringing.
        field: The central fraction of the columns that is encoded. The others alias into it.
        slices: The number of adjacent slices in one image, which are measured as a batch.
    """

    name = "mri"
    family = "mri"
    channels = 2

    acceleration: float = 4
    mask: SamplingPattern = "regular"
    calibration: int | None = 24
    coils: int = 8
    noise: float = 0.01
    size: int | None = None
    resolution: float = 1.0
    field: float = 1.0
    slices: int = 1

    def __post_init__(self) -> None:
        require_positive(self, "coils", "size", "slices")
        has_valid_calibration = self.calibration is None or self.calibration >= MIN_ACS_SIZE
        for name, is_valid, requirement in (
            ("acceleration", self.acceleration >= 1, "at least 1"),
            ("noise", self.noise >= 0, "non-negative"),
            ("calibration", has_valid_calibration, f"at least {MIN_ACS_SIZE}, or null"),
            ("resolution", 0 < self.resolution <= 1, "in (0, 1]"),
            ("field", 0 < self.field <= 1, "in (0, 1]"),
        ):
            if not is_valid:
                raise InputError(f"task.{name}={getattr(self, name)} must be {requirement}.")

    @property
    def depth(self) -> int:
        return self.slices

    def draw_variant(self, generator: torch.Generator) -> Self:
        """Draw settings, and limit a drawn `calibration` to what the drawn mask allows.

        Args:
            generator: The source of random numbers.

        Returns:
            A task with one draw of the settings in `vary`.
        """
        task = super().draw_variant(generator)
        if "calibration" not in self.vary or task.size is None or task.calibration is None:
            return task
        max_acs_size = compute_max_acs_size(
            task.compute_matrix_size((task.size,) * 2), task.mask, task.acceleration
        )
        return replace(
            task, calibration=max(MIN_ACS_SIZE, min(task.calibration, max_acs_size * 2 // 3))
        )

    def compute_matrix_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """Compute the size of the acquired k-space, after `field` and `resolution` are applied.

        Args:
            size: The (H, W) of preprocessed images.

        Returns:
            The (rows, columns) of k-space.
        """
        return tuple(max(1, round(self.resolution * n)) for n in self._compute_encoded_size(size))

    def prepare_images(self, images: Tensor) -> Tensor:
        if images.is_complex():
            return images
        if self.size is not None:
            size = (*images.shape[2:-2], self.size, self.size)
            images = resize(pad_to_square(images), size)
        if (rows := images.shape[-2]) * (columns := images.shape[-1]) > _MAX_PIXEL_COUNT:
            raise InputError(
                f"Slices of {rows} x {columns} are too large to simulate MRI "
                "from; resample them with task.size=1024 or less."
            )
        return images.clamp(min=0)

    def acquire(self, images: Tensor, seeds: Sequence[Seed]) -> tuple[Tensor, Tensor, Tensor]:
        """Simulate an undersampled multi-coil acquisition.

        Args:
            images: (batch, 1, H, W) magnitudes with a nominal range of 0 to 1.
            seeds: One for each item. Slices of one scan share their coils and mask.

        Returns:
            Noisy undersampled k-space, (batch, coils, h, w); its boolean mask, (batch, 1, h, w);
            and the noiseless coil images, (batch, coils, h, w). `compute_matrix_size` gives (h, w).
        """
        size = tuple(images.shape[2:])
        masks, coil_images, noise = [], [], []
        for image, seed in zip(images[:, 0], seeds, strict=True):
            scan_generator, slice_generator = create_generator(seed.scan), create_generator(*seed)
            maps = simulate_sensitivity_maps(size, self.coils, scan_generator).to(image.device)
            masks.append(self._create_mask(self.compute_matrix_size(size), scan_generator))
            coil_images.append(
                maps * torch.polar(image, simulate_image_phase(image, slice_generator))
            )
            shape = self.coils, *self.compute_matrix_size(size)
            noise.append(torch.randn(shape, dtype=maps.dtype, generator=slice_generator))
        clean = self._alias_and_truncate(torch.stack(coil_images))
        mask = torch.stack(masks)[:, None].to(images.device)
        return mask * (centred_fft(clean) + self.noise * torch.stack(noise).to(clean)), mask, clean

    def simulate(self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]) -> Example:
        if images.ndim == 5:
            slice_seeds = [seed for seed in seeds for _ in range(images.shape[2])]
            example = self._simulate_slab(images.transpose(1, 2).flatten(0, 1), slice_seeds)
            assert isinstance(example.measurement, MriMeasurement)
            if isinstance(example, SelfSupervisedExample):
                raise InputError("undersampled files are taken one slice at a time; set slices=1.")
            return Example(example.measurement.equalise_scales(), example.target)
        if images.is_complex():
            return self._undersample(images, seeds)
        return self._create_example(*self.acquire(images, seeds))

    def compute_normalised_targets(
        self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]
    ) -> Tensor:
        if images.is_complex():
            return super().compute_normalised_targets(images, field_mm, seeds)
        pairs = zip(images[:, 0], seeds, strict=True)
        phases = torch.stack(
            [simulate_image_phase(image, create_generator(*seed)) for image, seed in pairs]
        )
        targets = self._alias_and_truncate(torch.polar(images[:, :1], phases[:, None]))
        # Remove the low-resolution phase, which estimated maps would absorb.
        size, acs_size = tuple(targets.shape[2:]), self.calibration or DEFAULT_ACS_SIZE
        acs_region = crop_or_pad(
            centred_fft(targets), [min(acs_size, DEFAULT_ACS_SIZE, n) for n in size]
        )
        targets = (
            targets * compute_unit_phasor(compute_low_resolution_images(acs_region, size)).conj()
        )
        # The lower bound keeps a dark crop dark, as it would be within a brighter slice.
        scale = targets.abs().flatten(1).quantile(0.995, 1).clamp(min=0.5)
        return targets / scale.view(-1, 1, 1, 1)

    def get_training_range(self) -> dict[str, list[Any]]:
        nominal = self.get_training_values("acceleration")
        # The calibration lines leave the true rate of a regular mask well below it.
        min_acceleration = round(max(1.0, min(nominal) * 0.6), 2)
        return {
            "acceleration": [min_acceleration, *nominal],
            "coils": self.get_training_values("coils"),
        }

    def _create_mask(self, size: tuple[int, ...], generator: torch.Generator) -> Tensor:
        return create_sampling_mask(size, self.mask, self.acceleration, self.calibration, generator)

    def _compute_encoded_size(self, size: Sequence[int]) -> tuple[int, int]:
        return size[0], max(1, round(self.field * size[1]))

    def _alias_and_truncate(self, images: Tensor) -> Tensor:
        """Alias (batch, coils, H, W) images into `field`, and crop k-space to `resolution`."""
        size, matrix = (
            self._compute_encoded_size(images.shape[2:]),
            self.compute_matrix_size(images.shape[2:]),
        )
        if (width := images.shape[3]) > size[1]:
            offsets = torch.arange(width, device=images.device) - width // 2
            aliased_columns = (offsets + size[1] // 2) % size[1]
            images = images.new_zeros(*images.shape[:2], *size).index_add_(
                3, aliased_columns, images
            )
        if matrix == size:
            return images
        gain = math.sqrt(math.prod(matrix) / math.prod(size))
        return centred_ifft(gain * crop_or_pad(centred_fft(images), matrix))

    def _simulate_slab(self, slices: Tensor, seeds: Sequence[Seed]) -> Example:
        if slices.is_complex():
            return self._undersample(slices, seeds)
        # Adjacent slices share a seed so that their phases are similar, but need independent noise.
        kspace, mask, clean = replace(self, noise=0).acquire(slices, seeds)
        noise = torch.randn(
            kspace.shape, dtype=kspace.dtype, generator=create_generator(*seeds, "noise")
        )
        return self._create_example(kspace + self.noise * noise.to(kspace), mask, clean)

    def _undersample(self, kspace: Tensor, seeds: Sequence[Seed]) -> Example:
        acquired = infer_sampling_mask(kspace)
        if is_undersampled(acquired):
            return create_self_supervised_example(kspace)
        masks = [
            self._create_mask(tuple(kspace.shape[2:]), create_generator(seed.scan))
            for seed in seeds
        ]
        padding = (kspace == 0).all(1, keepdim=True)  # counts as measured, as in `infer`
        mask = acquired & (padding | torch.stack(masks)[:, None].to(kspace.device))
        return self._create_example(kspace, mask, centred_ifft(kspace))

    @staticmethod
    def _create_example(kspace: Tensor, mask: Tensor, coil_images: Tensor) -> Example:
        measurement = MriMeasurement.from_kspace(kspace, mask)
        return Example(measurement, measurement.combine_coil_images(coil_images))


@dataclass(frozen=True, kw_only=True)
class MriFromCt(Mri):
    """Reconstruct a slice from very few lines of k-space and a registered CT image."""

    name = "mri_from_ct"
    guided = True

    acceleration: float = 12
    calibration: int | None = 12
    coils: int = 4
    size: int | None = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.slices > 1 or self.resolution < 1 or self.field < 1:
            raise InputError(
                "mri_from_ct requires slices=1, resolution=1 and field=1; got "
                f"slices={self.slices}, resolution={self.resolution} and field={self.field}."
            )

    def prepare_images(self, images: Tensor) -> Tensor:
        # Crop, because padding would add a common straight edge that biases in favour of the guide.
        return super().prepare_images(crop_or_pad(images, (min(images.shape[-2:]),) * 2))

    def simulate(self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]) -> Example:
        measurement, target = super().simulate(images[:, :1], field_mm, seeds)
        return Example(replace(measurement, guide=apply_soft_tissue_window(images[:, 1:])), target)


def apply_soft_tissue_window(ct_images: Tensor) -> Tensor:
    """Convert CT images to guide images with expanded soft-tissue contrast.

    Args:
        ct_images: Images of any shape, in which 0 to 1 represents -1000 to 1000 HU.

    Returns:
        Images of the same shape in [0, 1], where -150 to 150 HU spans 0.25 to 1.
    """
    low, high = _SOFT_TISSUE_RANGE
    return 0.25 * (ct_images / low).clamp(0, 1) + 0.75 * ((ct_images - low) / (high - low)).clamp(
        0, 1
    )
