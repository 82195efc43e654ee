"""Extension of the reconstruction grid to contain all the material that the rays cross.

A data-fitting method accumulates any material outside its grid in the border voxels. It therefore
solves on an extended grid, whose centre is the requested grid.
"""

import math
from dataclasses import replace

import numpy as np
import scipy  # which loads ndimage only on use

from ddl_torch.operators import ConeBeam, FanBeam, Geometry

# A ray crosses the object if its line integral exceeds this fraction of the highest ones.
_OBJECT_THRESHOLD_FRACTION = 0.03
# The assumed radius of a truncated object, relative to the detector's field of view.
_TRUNCATED_RADIUS_FACTOR = 1.4


def extend_grid_in_plane(
    geometry: Geometry, sample: np.ndarray, *, truncated: bool
) -> tuple[Geometry, float]:
    """Extend the grid in the scan plane until it contains the object.

    Args:
        geometry: The geometry with the requested grid.
        sample: Line integrals of a representative row, (views, bins).
        truncated: Whether the object is wider than the detector.

    Returns:
        The extended geometry, or `geometry` itself if it contains the object; and the object's
        radius in mm.
    """
    normal_angle, distance = geometry.compute_ray_lines()
    distance = np.abs(distance)
    crosses_object = scipy.ndimage.median_filter(
        sample, (1, 5)
    ) > _OBJECT_THRESHOLD_FRACTION * np.quantile(sample, 0.99)
    half_height, half_width = np.multiply(geometry.size, geometry.pixel_mm) / 2
    grid_extent = half_width * np.abs(np.cos(normal_angle)) + half_height * np.abs(
        np.sin(normal_angle)
    )
    radius = distance[crosses_object].max(initial=0) * (
        _TRUNCATED_RADIUS_FACTOR if truncated else 1
    )
    if not (truncated or (crosses_object & (distance > grid_extent + 2 * geometry.pixel_mm)).any()):
        return geometry, radius
    side_mm = 2 * (radius + geometry.pixel_mm)
    if isinstance(geometry, FanBeam):  # The source must stay outside the corners.
        side_mm = min(side_mm, 1.3 * geometry.source_to_axis_mm)
    rows, columns = (
        _extend_symmetrically(count, side_mm / geometry.pixel_mm) for count in geometry.size
    )
    return replace(geometry, size=(rows, columns)), radius


def extend_grid_axially(
    cone: ConeBeam, rays: np.ndarray, radius_mm: float
) -> tuple[ConeBeam, np.ndarray]:
    """Select the rows that cross a cone's volume, and add slices until it contains their rays.

    Args:
        cone: The geometry with the requested slices.
        rays: Line integrals, (views, rows, bins).
        radius_mm: The object's radius.

    Returns:
        The extended geometry and the selected rows of `rays`. Both are unchanged if the outermost
        selected rows hold only air.
    """
    radius_mm = min(radius_mm, 0.9 * cone.source_to_axis_mm)
    near_scale, far_scale = (
        cone.source_to_axis_mm + np.array([-1, 1]) * radius_mm
    ) / cone.source_to_detector_mm
    positions, row_means = cone.compute_row_positions(), rays.mean((0, 2))
    selected_rows = np.flatnonzero(
        np.abs(positions) <= cone.slices * cone.slice_mm / 2 / near_scale + cone.row_mm
    )
    if (
        not selected_rows.size
        or row_means[selected_rows[[0, -1]]].max() <= _OBJECT_THRESHOLD_FRACTION * row_means.max()
    ):
        return cone, rays
    selected_positions = positions[selected_rows]
    slice_count = _extend_symmetrically(
        cone.slices, 2 * np.abs(selected_positions).max() * far_scale / cone.slice_mm + 1
    )
    extended_cone = replace(
        cone,
        slices=slice_count,
        detector_rows=len(selected_positions),
        row_offset_mm=selected_positions.mean(),
    )
    return extended_cone, np.ascontiguousarray(rays[:, selected_rows[0] : selected_rows[-1] + 1])


def _extend_symmetrically(count: int, min_count: float) -> int:
    """Increase `count` to at least `min_count` by an even number, which keeps voxels aligned."""
    return count + 2 * max(0, math.ceil((min_count - count) / 2))
