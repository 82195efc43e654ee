"""The CT measurement: a sinogram with its geometry and noise model."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch.operators import ConeBeam, FanBeam, Geometry, Projector
from ddl_torch.solvers import FilteredLeastSquares, estimate_filtered_norm
from ddl_torch.tasks.ct.redundancy_weights import AngularCoverage, compute_angular_coverage
from ddl_torch.tasks.fbp import compute_ray_spacing, filtered_back_projection
from ddl_torch.tasks.measurement import (
    Measurement,
    cast_batch,
    compute_masked_median,
    replace_zeros_with_one,
)

# As a fraction of the image's range. It bounds the weight of nearly noiseless rays.
_DISCRETISATION_ERROR = 0.003
# A cone's scale, noise and norm are estimated from this many detector rows or slices.
_SAMPLED_ROW_COUNT = 6
# The view density at which the default weights were tuned: 40 views for 256 pixels.
_REFERENCE_VIEW_DENSITY = 40 / 256
# If a smaller fraction of its rays lie 2 bins inside its edges, an object is too thin for the
# noise estimate.
_MIN_INTERIOR_FRACTION = 0.1


@dataclass(frozen=True)
class CtMeasurement(Measurement):
    """Line integrals, (batch, 1, views, bins), of attenuation images in 1/mm.

    For a cone beam the data are (batch, 1, views, detector rows, bins), and the images are volumes.

    Attributes:
        operator: The projector, which holds the geometry.
        unit: The factor that converts the data to -ln(counts / photons), (batch, 1, 1, ...).
        photons: The unattenuated count per ray, or None to weight all rays equally.
    """

    family = "ct"
    non_negative = True

    operator: Projector
    unit: Tensor
    photons: float | None

    @classmethod
    def from_sinogram(
        cls,
        sinogram: Tensor,
        geometry: Geometry,
        water_per_mm: float | None = None,
        photons: float | None = None,
        unit: float | Tensor = 1.0,
        guide: Tensor | None = None,
    ) -> Self:
        """Create a measurement from line integrals, and estimate their noise.

        Args:
            sinogram: Line integrals, (batch, 1, *geometry.data_shape).
            geometry: The scan geometry.
            water_per_mm: The attenuation of water, which sets the intensity scale. If None, the
                typical attenuation of each item is used.
            photons: The unattenuated count per ray. If None, all rays have equal weight.
            unit: The factor that converts `sinogram` to -ln(counts / photons): a scalar, or (batch,
                1, 1, ...).
            guide: A registered image of another modality, (batch, 1, *geometry.image_shape).

        Returns:
            The measurement, in float32.
        """
        row_axis_label = "rows, " * isinstance(geometry, ConeBeam)
        sinogram = cast_batch(sinogram, torch.float32, f"batch, 1, views, {row_axis_label}bins")
        planes, plane_geometry = _sample_planes(sinogram, geometry)
        ones = sinogram.new_ones(len(sinogram), *[1] * (sinogram.ndim - 1))
        if water_per_mm is None:
            water_attenuation = _estimate_typical_attenuation(planes, plane_geometry).view_as(ones)
        else:
            water_attenuation = water_per_mm * ones
        noise = _estimate_noise_sigma(planes).view_as(ones)
        return cls(
            sinogram,
            Projector(geometry),
            2 * water_attenuation,
            noise,
            unit * ones,
            photons,
            guide=guide,
        )

    def normalise_intensity(self) -> Self:
        return replace(
            super().normalise_intensity(), unit=self.unit * replace_zeros_with_one(self.scale)
        )

    def reconstruct_direct(self) -> Tensor:
        return filtered_back_projection(self.data, self.operator.geometry)

    @cached_property
    def variance(self) -> Tensor:
        """Each ray's variance relative to the median in the object. Solvers weight by 1 / this."""
        if self.photons is None:
            return self.data.new_ones(()).expand_as(self.data)
        # Without smoothing, a ray's weight would correlate with its noise and bias the image.
        integrals = functional.avg_pool1d(
            (self.unit * self.data).flatten(1, -2), 5, 1, 2, count_include_pad=False
        ).view_as(self.data)
        poisson_variance = integrals.clamp(max=math.log(self.photons)).exp() / (
            self.photons * self.unit**2
        )
        norm = _build_ramp_preconditioner(self.operator.geometry)[1]
        variance = poisson_variance + (_DISCRETISATION_ERROR * self.scale * norm) ** 2
        return variance / compute_masked_median(variance, compute_object_mask(self.data))

    @cached_property
    def data_term(self) -> FilteredLeastSquares:
        power, norm = _build_ramp_preconditioner(self.operator.geometry)
        return FilteredLeastSquares(
            self.operator, self.data, norm, power.to(self.data), self.variance
        )

    @property
    def prior_scale(self) -> float:
        # The exponent is fitted to TV's best weight on validation slices, from 10 to 300 views.
        return (_compute_view_density(self.operator.geometry) / _REFERENCE_VIEW_DENSITY) ** 0.9

    def get_acquisition_parameters(self) -> dict[str, float | str]:
        geometry = self.operator.geometry
        beam = type(geometry).__name__.removesuffix("Beam").lower()
        dimensions = {"size": max(geometry.size), "views": len(geometry.angles)}
        _, start, extent = _compute_half_turn_coverage(geometry)
        arc = {"arc": round(math.degrees(extent))}
        if arc["arc"] < 170:  # to the nearest 10°, between -90 and 90
            arc["arc_middle"] = (round(math.degrees(start + extent / 2) / 10) * 10 + 90) % 180 - 90
        dose = {} if self.photons is None else {"photons": self.photons}
        return {**dimensions, "beam": beam, **arc, **dose}


@lru_cache(maxsize=64)
def _compute_half_turn_coverage(geometry: Geometry) -> AngularCoverage:
    """Return the angular coverage modulo a half turn, beyond which views repeat."""
    return compute_angular_coverage(geometry, math.pi)


def _compute_view_density(geometry: Geometry) -> float:
    """Return the views per half turn and per pixel of the image's side, clamped to 1."""
    return min(
        len(geometry.angles)
        / max(geometry.size)
        * math.pi
        / _compute_half_turn_coverage(geometry).extent,
        1.0,
    )


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _build_ramp_preconditioner(geometry: Geometry) -> tuple[Tensor, float]:
    """Return a ramp that saturates where adjacent views stop overlapping, and the filtered norm."""
    size = max(geometry.size)
    cycles_per_pixel = torch.fft.rfftfreq(
        geometry.detectors, compute_ray_spacing(geometry) / geometry.pixel_mm
    )
    power = (
        cycles_per_pixel.clamp(min=1 / (math.pi * size)) / (_compute_view_density(geometry) / 2)
    ).clamp(max=1)
    if isinstance(geometry, ConeBeam) and geometry.slices > _SAMPLED_ROW_COUNT:
        # A thin slab in the orbit's plane has the norm of the whole volume, at far less cost.
        slab_height_mm = (
            2
            * _SAMPLED_ROW_COUNT
            * geometry.slice_mm
            / compute_ray_spacing(geometry)
            * geometry.detector_mm
        )
        row_count = min(geometry.detector_rows, math.ceil(slab_height_mm / geometry.row_mm))
        if geometry.row_mm / geometry.axis_magnification > 2 * geometry.slice_mm:
            # Such rows share no voxel and may all miss the slab. One row has their norm.
            return power, estimate_filtered_norm(Projector(_get_central_fan(geometry)), power)
        geometry = replace(
            geometry, slices=_SAMPLED_ROW_COUNT, detector_rows=row_count, row_offset_mm=0
        )
    return power, estimate_filtered_norm(Projector(geometry), power)


def _sample_planes(sinogram: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """Return (batch, planes, views, bins) and their geometry: the slice, or cone rows as fans."""
    if not isinstance(geometry, ConeBeam):
        return sinogram, geometry
    cumulative_mass = sinogram.sum((1, 2, 4)).clamp(min=0).cumsum(1)
    quantiles = (torch.arange(_SAMPLED_ROW_COUNT).to(cumulative_mass) + 0.5) / _SAMPLED_ROW_COUNT
    rows = torch.searchsorted(cumulative_mass, quantiles * cumulative_mass[:, -1:])
    planes = torch.stack(
        [item[0, :, item_rows] for item, item_rows in zip(sinogram, rows, strict=True)]
    )
    return planes.transpose(1, 2), _get_central_fan(geometry)


def _get_central_fan(cone: ConeBeam) -> FanBeam:
    return FanBeam(**{field.name: getattr(cone, field.name) for field in fields(FanBeam)})


def compute_object_mask(sinogram: Tensor) -> Tensor:
    """Select the rays that cross the object.

    Rays through air are numerous and have low noise, so they do not represent the image's noise.

    Args:
        sinogram: Line integrals, (batch, ...).

    Returns:
        A mask of the same shape, True where a ray is at least its item's mean.
    """
    axes = tuple(range(1, sinogram.ndim))
    return sinogram >= sinogram.mean(axes, keepdim=True).minimum(sinogram.amax(axes, keepdim=True))


def _estimate_noise_sigma(planes: Tensor) -> Tensor:
    """Estimate the noise sigma, (batch,), from fourth differences along the detector."""
    if planes.shape[-1] < 5:
        return planes.new_zeros(len(planes))
    in_object = compute_object_mask(planes)
    # Across a wire every difference spans an edge, and only the air shows the noise.
    is_interior = in_object[..., :-4] & in_object[..., 2:-2] & in_object[..., 4:]
    interior_count, count = (rays.flatten(1).sum(1) for rays in (is_interior, in_object))
    is_thin = (interior_count < _MIN_INTERIOR_FRACTION * count).view(-1, 1, 1, 1)
    # A fourth difference has 70 times the variance, and the median of |N(0, 1)| is 0.6745.
    median_difference = compute_masked_median(
        planes.diff(n=4).abs(), in_object[..., 2:-2] | is_thin
    )
    return median_difference / (0.6745 * math.sqrt(70))


def _estimate_typical_attenuation(planes: Tensor, geometry: Geometry) -> Tensor:
    """Estimate the typical attenuation as the mass-weighted median of the FBP image."""
    images = filtered_back_projection(planes.flatten(0, 1)[:, None], geometry, window="hann")
    values = images.reshape(len(planes), -1).clamp(min=0).sort(1).values
    mass = values.cumsum(1)
    return values.gather(1, torch.searchsorted(mass, mass[:, -1:] / 2))
