"""Selection and resampling of the voxel grid on which a measured CT scan is reconstructed."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch.errors import InputError
from ddl_torch.io import Projections, SinogramOptions
from ddl_torch.operators import ConeBeam, FanBeam, Geometry, crop_or_pad
from ddl_torch.tasks.ct.redundancy_weights import FULL_TURN_RAD, compute_angular_coverage

# Rays and voxels together. FDK holds up to twice as many floats, which must fit in 16 GB.
_MAX_CONE_VALUE_COUNT = 1 << 31
# In voxels, with a margin for rounding.
_MAX_RAY_SPACING = 2.01
_ROW_UPSAMPLING_FACTOR = 3
# Slices added at both ends of a coarsened volume, whose end slices few rows determine.
_SLICE_MARGIN = 2


def add_reconstruction_grid(
    beam: Geometry, scan: Projections, options: SinogramOptions
) -> tuple[Geometry, float]:
    """Add the reconstruction grid to a scan's beam geometry.

    The detector sets the default grid, the file overrides that, and the user overrides the file.

    Args:
        beam: A parallel or fan geometry. Its `size` and `pixel_mm` are replaced.
        scan: The projections, with the options that their file records.
        options: The user's options.

    Returns:
        The complete geometry, which is a `ConeBeam` for a cone; and the slice spacing in mm.

    Raises:
        InputError: If `options.slices` is set without a cone, or a cone exceeds the size limit.
    """
    option_layers, settings = (scan.recorded, options), scan.settings
    plane_geometry = _add_in_plane_grid(beam, option_layers)
    row_mm = settings.row_mm or beam.detector_mm
    if isinstance(plane_geometry, FanBeam) and settings.beam == "cone":
        cone = _create_cone(plane_geometry, scan, row_mm, option_layers)
        return cone, cone.slice_mm
    if options.slices:
        raise InputError("--slices is for a cone beam; --rows chooses among slices.")
    isotropic_mm = None if settings.row_mm else scan.recorded.pixel_mm
    slice_mm = settings.slice_mm or isotropic_mm or row_mm / beam.axis_magnification
    return plane_geometry, slice_mm * scan.rows.step


def _add_in_plane_grid(beam: Geometry, option_layers: tuple[SinogramOptions, ...]) -> Geometry:
    """Set the in-plane grid. Specifying only `size` or only `pixel_mm` keeps the field of view."""
    pixel_mm, bin_count = beam.detector_mm / beam.axis_magnification, beam.detectors
    if (
        compute_angular_coverage(beam, FULL_TURN_RAD).extent == FULL_TURN_RAD
    ):  # A full turn covers the field of the detector's wide side.
        bin_count += 2 * round(abs(beam.offset_mm) / beam.detector_mm)
    # A wide fan's source would pass through the image's corners.
    max_side_mm = 1.35 * beam.source_to_axis_mm if isinstance(beam, FanBeam) else math.inf
    sides_mm = np.full(2, min(bin_count * pixel_mm, max_side_mm))
    for layer_options in option_layers:
        if layer_options.size is None:
            pixel_mm = layer_options.pixel_mm or pixel_mm
        else:
            size = np.resize(layer_options.size, 2)
            pixel_mm = layer_options.pixel_mm or float(sides_mm.max() / size.max())
            sides_mm = size * pixel_mm
    rows, columns = (max(round(side / pixel_mm), 1) for side in sides_mm.tolist())
    return replace(beam, size=(rows, columns), pixel_mm=pixel_mm)


def _create_cone(
    fan: FanBeam, scan: Projections, row_mm: float, option_layers: tuple[SinogramOptions, ...]
) -> ConeBeam:
    """Create a cone whose volume is centred on the source's plane and covers the outermost row."""
    rows = scan.rows
    row_shift = (rows[0] + rows[-1] - (scan.data.shape[0] - 1)) / 2
    offset_mm = (scan.settings.row_offset_mm or 0) + row_shift * row_mm
    height_mm = (len(rows) * rows.step * row_mm + 2 * abs(offset_mm)) / fan.axis_magnification
    slice_mm = fan.pixel_mm * row_mm / fan.detector_mm
    for layer_options in option_layers:
        slice_mm = layer_options.slice_mm or slice_mm
        height_mm = layer_options.slices * slice_mm if layer_options.slices else height_mm
    cone = ConeBeam(
        **vars(fan),
        slices=max(round(height_mm / slice_mm), 1),
        slice_mm=slice_mm,
        detector_rows=len(rows),
        row_mm=row_mm * rows.step,
        row_offset_mm=offset_mm,
    )
    check_cone_size(cone)
    return cone


def coarsen_to_rays(geometry: Geometry) -> Geometry:
    """Enlarge the voxels along the axes where rays would skip voxels.

    A ray touches only its two nearest voxels, so a data-fitting method leaves the others empty.

    Args:
        geometry: The geometry with the requested grid.

    Returns:
        The coarsened geometry, or `geometry` itself if its rays are dense enough.
    """
    ray_mm = geometry.detector_mm / geometry.axis_magnification
    if ray_mm > _MAX_RAY_SPACING * geometry.pixel_mm:
        sides_mm = np.multiply(geometry.size, geometry.pixel_mm)
        size = np.ceil(sides_mm / ray_mm - 1e-6)
        # The longer side keeps its extent, so that the corners stay clear of the source.
        pixel_mm = sides_mm.max() / size.max()
        geometry = replace(geometry, size=tuple(size), pixel_mm=pixel_mm)
    if isinstance(geometry, ConeBeam):
        row_mm = geometry.row_mm / geometry.axis_magnification
        if row_mm > _MAX_RAY_SPACING * geometry.slice_mm:
            # Slices much thicker than pixels overshoot at edges; see `interpolate_rows`.
            slice_mm = max(geometry.slice_mm, row_mm / _ROW_UPSAMPLING_FACTOR)
            slice_mm = row_mm if row_mm <= _MAX_RAY_SPACING * geometry.pixel_mm else slice_mm
            slice_count = math.ceil(geometry.slices * geometry.slice_mm / slice_mm)
            # Rows midway between slices cannot see values that alternate from slice to slice.
            first_row = geometry.compute_row_positions()[0] / geometry.axis_magnification / slice_mm
            slice_count += (slice_count + 1 + round(2 * first_row)) % 2 + 2 * _SLICE_MARGIN
            geometry = replace(geometry, slices=slice_count, slice_mm=slice_mm)
    return geometry


def interpolate_rows(cone: ConeBeam, rays: np.ndarray) -> tuple[ConeBeam, np.ndarray]:
    """Insert rows between those of a cone whose rays would skip slices.

    Args:
        cone: A geometry from `coarsen_to_rays`.
        rays: Line integrals, (views, rows, bins).

    Returns:
        The geometry and the line integrals with the inserted rows, or else both unchanged.
    """
    if cone.row_mm / cone.axis_magnification <= _MAX_RAY_SPACING * cone.slice_mm:
        return cone, rays
    row_count = (cone.detector_rows - 1) * _ROW_UPSAMPLING_FACTOR + 1
    cone = replace(cone, detector_rows=row_count, row_mm=cone.row_mm / _ROW_UPSAMPLING_FACTOR)
    check_cone_size(cone)
    size = (row_count, cone.detectors)
    upsampled = functional.interpolate(torch.from_numpy(rays)[None], size, None, "bilinear", True)
    return cone, upsampled[0].numpy()


def resample_to_grid(images: Tensor, source: Geometry, target: Geometry) -> Tensor:
    """Crop images to another grid about the same centre, linearly where the voxels differ.

    Args:
        images: (batch, 1, *source.image_shape).
        source: The geometry that they were solved on.
        target: The geometry that was requested.

    Returns:
        (batch, 1, *target.image_shape).
    """
    spacings = [(source.pixel_mm, target.pixel_mm)] * 2
    if isinstance(source, ConeBeam) and isinstance(target, ConeBeam):
        spacings.insert(0, (source.slice_mm, target.slice_mm))
    for axis, (source_mm, target_mm) in enumerate(spacings, 2):
        if source_mm != target_mm:
            length, count = images.shape[axis], target.image_shape[axis - 2]
            offsets = (torch.arange(count) - (count - 1) / 2) * (target_mm / source_mm)
            positions = (offsets + (length - 1) / 2).clamp(0, length - 1)
            weights = (1 - (positions - torch.arange(length)[:, None]).abs()).clamp(min=0)
            images = (images.movedim(axis, -1) @ weights.to(images)).movedim(-1, axis)
    return crop_or_pad(images, target.image_shape)


def check_cone_size(cone: ConeBeam) -> None:
    """Check that a cone's rays and voxels fit in memory together.

    Args:
        cone: The geometry to be solved.

    Raises:
        InputError: If there are more than 2**31 rays and voxels in total.
    """
    if (
        value_count := math.prod(cone.image_shape) + math.prod(cone.data_shape)
    ) > _MAX_CONE_VALUE_COUNT:
        raise InputError(
            f"a cone beam is solved whole, and its {value_count:.3g} rays and voxels are above the "
            f"limit of {_MAX_CONE_VALUE_COUNT:.3g}; use --size, --slices or --rows."
        )
