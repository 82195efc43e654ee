"""The data residual of a CT reconstruction, from a few views throughout the volume."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch.inference.ct.extended_grid import extend_grid_in_plane
from ddl_torch.inference.ct.geometry_estimation import GeometryEstimate
from ddl_torch.inference.residual import ResidualMonitor
from ddl_torch.messages import WarningMessage
from ddl_torch.operators import ConeBeam, Geometry, Projector
from ddl_torch.solvers.algebraic import RowActionUpdate
from ddl_torch.tasks import CtMeasurement
from ddl_torch.tasks.ct.redundancy_weights import FULL_TURN_RAD, compute_angular_coverage
from ddl_torch.tasks.fbp import compute_ray_spacing

_MAX_NOISE_RATIO, _MAX_RELATIVE_RESIDUAL = 5.0, 0.1
_VIEW_COUNT = 7
_MAX_REFINEMENT_PASS_COUNT = 15
# Discretisation counts as noise, with the error of a shift by this fraction of a pixel or bin.
_DISCRETISATION_SHIFT = 0.1
# The fraction of all rays that is projected for an analytic method, which itself costs one pass.
_ANALYTIC_RAY_FRACTION = 0.005
_MIN_CONE_VIEW_COUNT = 2
_MIN_ARC = math.radians(178)
_LIKELY_CAUSES = (
    "check --angles and their direction, --centre, the source distances, and whether the data are "
    "counts that need --flats"
)


class SinogramResidual:
    """Accumulates ||Ax - y|| at the resolution that the grid and the views support.

    An analytic method explains the data only if they are complete and the grid holds the object.
    Otherwise its residual does not measure data quality, and none is computed.
    """

    def __init__(self, geometry_estimate: GeometryEstimate, *, fits_data: bool) -> None:
        """Initialise empty accumulators.

        Args:
            geometry_estimate: The scan's geometry, header and sampled row.
            fits_data: True for a data-fitting method, False for an analytic one.
        """
        self._fits_data = fits_data
        self._is_meaningful = fits_data or _has_analytic_inverse(geometry_estimate)
        self._slice_count = 0
        self._image_monitor, self._refined_monitor = _create_monitor(), _create_monitor()
        self._slice_step = 1
        if not fits_data:
            step = _VIEW_COUNT / (_ANALYTIC_RAY_FRACTION * len(geometry_estimate.geometry.angles))
            self._slice_step = min(math.ceil(step), geometry_estimate.header.shape[0])
        if isinstance(geometry_estimate.geometry, ConeBeam):
            self._slice_step = 1

    @torch.no_grad()
    def add_batch(self, measurement: CtMeasurement, images: Tensor) -> None:
        """Add the next slices, or a cone's volume.

        Args:
            measurement: The method's input.
            images: Its result, (batch, 1, *image_shape), in 1/mm.
        """
        first_index = (self._slice_step // 2 - self._slice_count) % self._slice_step
        items = slice(first_index, None, self._slice_step)
        self._slice_count += len(images)
        if not self._is_meaningful or first_index >= len(images):
            return
        geometry, data = measurement.operator.geometry, measurement.data[items]
        images, noise = images[items], measurement.noise[items]
        width = _get_bin_width(geometry, has_streaks=not self._fits_data)
        energies = self._measure_energies(geometry, data, images, noise, width)
        self._image_monitor.add_energies(**energies)
        # A method's prior may leave a high residual. The data are at fault only if it persists.
        if _is_high(energies) and (self._fits_data or not isinstance(geometry, ConeBeam)):
            run_sart_pass = RowActionUpdate(measurement.operator, data, 1.0, simultaneous=True)
            if not self._fits_data:  # FBP's streaks are a worse initial value than zeros.
                images = torch.zeros_like(images)
            width = _get_bin_width(geometry, has_streaks=False)
            for _ in range(_MAX_REFINEMENT_PASS_COUNT):
                images = run_sart_pass(images)
                energies = self._measure_energies(geometry, data, images, noise, width)
                if not _is_high(energies):
                    break
        self._refined_monitor.add_energies(**energies)

    def create_messages(self) -> list[str]:
        """Return the residual as a note or a warning, if one was computed."""
        if _has_warning(self._refined_monitor):
            return self._image_monitor.create_messages()
        return replace(self._image_monitor, max_relative_residual=math.inf).create_messages()

    def _measure_energies(
        self, geometry: Geometry, data: Tensor, images: Tensor, noise_sigma: Tensor, width: int
    ) -> dict[str, float]:
        """Return the arguments of `ResidualMonitor.add_energies` for a few views of a batch.

        Runs of `width` bins are averaged first.
        """
        views = self._select_views(geometry)
        geometry, data = geometry.subset(views), data[:, :, views]
        if isinstance(geometry, ConeBeam) and not self._fits_data:
            if not len(rows := _select_enclosed_rows(geometry)):
                return {"residual": 0, "data": 0, "noise": 0}
            offset_mm = geometry.compute_row_positions()[rows].mean()
            geometry = replace(geometry, detector_rows=len(rows), row_offset_mm=offset_mm)
            data = data[..., rows, :]
        slopes = data.diff(prepend=data[..., :1]) * max(
            1, geometry.pixel_mm / compute_ray_spacing(geometry)
        )
        residual_energy, data_energy, slope_energy = (
            float(functional.avg_pool1d(rays.flatten(1, -2), width).cpu().double().square().sum())
            for rays in (Projector(geometry)(images) - data, data, slopes)
        )
        sample_count = data[0, ..., 0].numel() * (geometry.detectors // width)
        noise_energy = float(noise_sigma.cpu().double().square().sum()) / width * sample_count
        return {
            "residual": width * residual_energy,
            "data": width * data_energy,
            "noise": width * (noise_energy + _DISCRETISATION_SHIFT**2 * slope_energy),
        }

    def _select_views(self, geometry: Geometry) -> list[int]:
        view_count, selected_count = len(geometry.angles), _VIEW_COUNT
        if isinstance(geometry, ConeBeam) and not self._fits_data:
            selected_count = max(_MIN_CONE_VIEW_COUNT, round(_ANALYTIC_RAY_FRACTION * view_count))
        # Golden-ratio steps avoid opposite views, which would measure the same lines.
        fractions = (0.1 + np.arange(selected_count) * (math.sqrt(5) - 1) / 2) % 1
        return np.unique((fractions * view_count).astype(int)).tolist()


def _get_bin_width(geometry: Geometry, *, has_streaks: bool) -> int:
    """Return how many bins are averaged, so that discretisation error and streaks cancel."""
    width = 2 * max(1, geometry.pixel_mm / compute_ray_spacing(geometry))
    if has_streaks:
        direction_count = len(np.unique(np.round(np.degrees(geometry.angles), 2) % 180))
        width = max(width, 2 * geometry.detectors / direction_count)
    return min(math.ceil(width), geometry.detectors)


def _create_monitor() -> ResidualMonitor:
    return ResidualMonitor(
        max_noise_ratio=_MAX_NOISE_RATIO,
        max_relative_residual=_MAX_RELATIVE_RESIDUAL,
        likely_causes=_LIKELY_CAUSES,
    )


def _is_high(energies: dict[str, float]) -> bool:
    monitor = _create_monitor()
    monitor.add_energies(**energies)
    return _has_warning(monitor)


def _has_warning(monitor: ResidualMonitor) -> bool:
    return any(isinstance(message, WarningMessage) for message in monitor.create_messages())


def _has_analytic_inverse(geometry_estimate: GeometryEstimate) -> bool:
    """Test that every line through the object is measured, and that the grid holds the object."""
    geometry = geometry_estimate.geometry
    if (
        geometry_estimate.truncated
        or compute_angular_coverage(geometry, FULL_TURN_RAD).extent < _MIN_ARC
    ):
        return False
    views = slice(None, None, math.ceil(len(geometry.angles) / _VIEW_COUNT))
    geometry = geometry.subset(views)
    return (
        extend_grid_in_plane(geometry, geometry_estimate.sample[views], truncated=False)[0]
        is geometry
    )


def _select_enclosed_rows(cone: ConeBeam) -> np.ndarray:
    """Return the rows whose rays cross only voxels of the volume that every view sees."""
    relative_radius = min(max(cone.size) * cone.pixel_mm / 2 / cone.source_to_axis_mm, 0.9)
    positions = cone.compute_row_positions()
    heights = np.abs(positions) * (1 + relative_radius) / cone.axis_magnification
    projected_positions = np.outer(
        positions,
        [
            (1 + relative_radius) / (1 - relative_radius),
            (1 - relative_radius) / (1 + relative_radius),
        ],
    )
    is_on_detector = (
        (positions[0] <= projected_positions) & (projected_positions <= positions[-1])
    ).all(1)
    return np.flatnonzero(is_on_detector & (heights <= (cone.slices - 1) * cone.slice_mm / 2))
