"""Simulated CT tasks: few-view, limited-angle, low-dose and MR-guided."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.operators import (
    ConeBeam,
    FanBeam,
    Geometry,
    ParallelBeam,
    Projector,
    crop_or_pad,
    resize,
)
from ddl_torch.tasks.base import Seed, Task, create_generator, pad_to_square
from ddl_torch.tasks.ct.measurement import CtMeasurement
from ddl_torch.tasks.measurement import Example

# Projecting on the reconstruction grid would hide all discretisation error (an inverse crime).
_OVERSAMPLING = 2
# In image widths, as in a clinical scanner with a 30 cm field of view.
_SOURCE_TO_AXIS, _SOURCE_TO_DETECTOR = 2.0, 4.0


@dataclass(frozen=True, kw_only=True)
class CtTask(Task):
    """Noisy, evenly spaced projections of clean images that hold 0 for air and 0.5 for water.

    Attributes:
        size: The side of the reconstruction, in pixels.
        views: The number of views.
        beam: The beam type.
        photons: The unattenuated count per ray; None disables the noise.
        outliers: The fraction of rays that are replaced by uniform values in the sinogram's range.
        water_per_mm: The attenuation of water.
    """

    family = "ct"

    size: int = 256
    views: int = 40
    beam: Literal["fan", "parallel"] = "fan"
    photons: float | None = 1e5
    outliers: float = 0.0
    water_per_mm: float = 0.02

    def __post_init__(self) -> None:
        require_positive(self, "size", "views", "photons", "water_per_mm")
        if not 0 <= self.outliers < 1:
            raise InputError(f"outliers={self.outliers} must be a fraction in [0, 1).")

    def compute_angles(self) -> list[float]:
        """Return the view angles in radians: evenly spaced over 360°, or 180° if parallel."""
        angular_range = math.pi if self.beam == "parallel" else 2 * math.pi
        return [angular_range * view / self.views for view in range(self.views)]

    def create_geometry(self, oversampling: int = 1) -> Geometry:
        """Create a geometry whose detector covers the image's corners.

        Args:
            oversampling: The factor by which pixels and bins are subdivided.

        Returns:
            The geometry, with lengths in pixels of the reconstruction.
        """
        is_fan, radius = self.beam != "parallel", self.size / math.sqrt(2)
        source_to_axis, source_to_detector = (
            _SOURCE_TO_AXIS * self.size,
            _SOURCE_TO_DETECTOR * self.size,
        )
        half_width = (
            source_to_axis * math.tan(math.asin(radius / source_to_axis)) if is_fan else radius
        )
        common_fields: dict[str, Any] = {
            "size": (self.size * oversampling,) * 2,
            "angles": self.compute_angles(),
            "detectors": 2 * math.ceil(half_width) * oversampling,
            "pixel_mm": 1 / oversampling,
            "detector_mm": (source_to_detector / source_to_axis if is_fan else 1) / oversampling,
        }
        if is_fan:
            return FanBeam(
                **common_fields,
                source_to_axis_mm=source_to_axis,
                source_to_detector_mm=source_to_detector,
            )
        return ParallelBeam(**common_fields)

    def prepare_images(self, images: Tensor) -> Tensor:
        planes = resize(pad_to_square(images).flatten(1, -3), (self.size * _OVERSAMPLING,) * 2)
        return planes.unflatten(1, images.shape[1:-2]).clamp(min=0)

    def simulate_line_integrals(
        self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]
    ) -> Tensor:
        """Simulate -ln(counts / photons), with noise and outliers.

        Args:
            images: Clean images on the oversampled grid, (batch, 1, [slices,] 2 * size, 2 * size).
            field_mm: The field of view of each image, (batch,).
            seeds: One noise seed per image.

        Returns:
            Line integrals, (batch, 1, *data_shape).
        """
        oversampled_integrals = Projector(self.create_geometry(_OVERSAMPLING))(
            images
        ) * self._compute_pixel_attenuation(field_mm, images)
        integrals = _downsample_axis(oversampled_integrals, -1)
        if self.photons is not None:
            pairs = zip(integrals, seeds, strict=True)
            integrals = torch.stack(
                [add_poisson_noise(x, self.photons, create_generator(*seed)) for x, seed in pairs]
            )
        if self.outliers:
            for item, seed in zip(integrals, seeds, strict=True):
                uniform_samples = torch.rand(
                    item.shape, generator=create_generator(*seed, "outliers")
                ).to(item)
                item.copy_(
                    item.where(
                        uniform_samples >= self.outliers,
                        uniform_samples / self.outliers * item.max(),
                    )
                )
        return integrals

    def simulate(self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]) -> Example:
        # In pixels and image units, subjects of any size share one operator.
        unit = self._compute_pixel_attenuation(field_mm, images)
        sinogram = self.simulate_line_integrals(images[:, :1], field_mm, seeds) / unit
        guide = _downsample_images(images[:, 1:]) if self.guided else None
        measurement = CtMeasurement.from_sinogram(
            sinogram, self.create_geometry(), 0.5, self.photons, unit, guide
        )
        return Example(measurement, self.compute_normalised_targets(images, field_mm, seeds))

    def compute_normalised_targets(
        self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]
    ) -> Tensor:
        return _downsample_images(images[:, :1])

    def get_training_range(self) -> dict[str, list[Any]]:
        ranges = {
            setting: self.get_training_values(setting) for setting in ("size", "views", "beam")
        }
        photons = [count or math.inf for count in self.get_training_values("photons")]
        return ranges | {"arc": [180], "photons": photons}

    def _compute_pixel_attenuation(self, field_mm: Tensor, images: Tensor) -> Tensor:
        """Return the line integral across one pixel of value 1, for each image."""
        return (2 * self.water_per_mm * field_mm / self.size).reshape(-1, *[1] * (images.ndim - 1))


def add_poisson_noise(
    integrals: Tensor, photons: float, generator: torch.Generator, electronic_noise: float = 0.0
) -> Tensor:
    """Add photon and electronic noise to line integrals. Counts are clamped to at least 0.5.

    Args:
        integrals: Clean line integrals, of any shape.
        photons: The unattenuated count per ray.
        generator: A CPU random number generator.
        electronic_noise: The standard deviation of the detector's Gaussian noise, in photons.

    Returns:
        Noisy line integrals, with the shape, dtype and device of `integrals`.
    """
    counts = torch.poisson((photons * torch.exp(-integrals.double())).cpu(), generator)
    if electronic_noise:
        counts += electronic_noise * torch.randn(counts.shape, generator=generator)
    return torch.log(photons / counts.clamp(min=0.5)).to(integrals)


def _downsample_axis(values: Tensor, axis: int) -> Tensor:
    return values.unflatten(axis, (-1, _OVERSAMPLING)).mean(axis)


def _downsample_images(images: Tensor) -> Tensor:
    return _downsample_axis(_downsample_axis(images, -1), -2)


@dataclass(frozen=True, kw_only=True)
class FewViewCt(CtTask):
    """Reconstruct a slice from a few noisy, evenly spaced projections."""

    name = "ct_few_view"


@dataclass(frozen=True, kw_only=True)
class LimitedAngleCt(CtTask):
    """Reconstruct a slice from projections over less than half a turn.

    Attributes:
        arc: The angular range in degrees, centred on the view from below the image.
    """

    name = "ct_limited_angle"

    views: int = 60
    arc: float = 120.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.arc <= 360:
            raise InputError(f"arc={self.arc} must be above 0 and at most 360 degrees.")

    def compute_angles(self) -> list[float]:
        """Return the view angles in radians, evenly spaced over `arc` and centred on 0."""
        arc = math.radians(self.arc)
        return [arc * ((view + 0.5) / self.views - 0.5) for view in range(self.views)]

    def get_training_range(self) -> dict[str, list[Any]]:
        arcs = [min(arc, 180) for arc in self.get_training_values("arc")]
        return super().get_training_range() | {"arc": arcs, "arc_middle": [0]}


@dataclass(frozen=True, kw_only=True)
class LowDoseCt(CtTask):
    """Reconstruct a volume from a cone beam, or a slice, with many views and few photons.

    Attributes:
        slices: The number of slices in a cone's volume, which has air above and below.
        slice_pixels: The slice thickness, in pixels of the reconstruction.
    """

    name = "ct_low_dose"

    views: int = 180
    beam: Literal["cone", "fan", "parallel"] = "cone"  # type: ignore[assignment]
    photons: float | None = 1e4
    slices: int = 16
    slice_pixels: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "slice_pixels")
        if self.beam == "cone" and self.slices < 2:
            raise InputError(f"a cone needs at least 2 slices, not {self.slices}; try beam=fan.")

    @property
    def depth(self) -> int:
        return self.slices if self.beam == "cone" else 1

    def create_geometry(self, oversampling: int = 1) -> Geometry:
        fan = super().create_geometry(oversampling)
        if self.beam != "cone":
            return fan
        # At the axis, the row pitch equals the slice spacing. The rows cover the volume's corner
        # that is nearest to the source.
        relative_corner_distance = 1 - 1 / (math.sqrt(2) * _SOURCE_TO_AXIS)
        return ConeBeam(
            **vars(fan),
            slices=self.slices,
            slice_mm=self.slice_pixels,
            detector_rows=self.slices
            + 2 * math.ceil(self.slices * (1 / relative_corner_distance - 1) / 2),
            row_mm=self.slice_pixels * _SOURCE_TO_DETECTOR / _SOURCE_TO_AXIS,
        )


@dataclass(frozen=True, kw_only=True)
class CtFromMri(CtTask):
    """Reconstruct a slice from very few projections and a registered MR image."""

    name = "ct_from_mri"
    guided = True

    size: int = 128
    views: int = 10

    def prepare_images(self, images: Tensor) -> Tensor:
        # Padding would give both images the same straight edge, which favours the guide.
        return super().prepare_images(crop_or_pad(images, (min(images.shape[-2:]),) * 2))
