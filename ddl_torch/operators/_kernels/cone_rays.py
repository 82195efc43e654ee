"""Ray tables for Joseph's method in a cone beam.

All rays to one detector column lie in a vertical plane, called a sheet, through one ray of the fan.
In each image row they take one sample, interpolated between two columns and between two slices.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ddl_torch.operators._kernels.joseph_rays import ONE_PIXEL, Rays, get_rays
from ddl_torch.operators.geometry import ConeBeam, FloatArray


class Sheets(NamedTuple):
    """Vertical planes of rays.

    In row r, the ray to detector height h mm is h · (rise + r · rise_step) slices above the central
    plane.

    Attributes:
        rays: The fan-beam ray that each sheet contains.
        rise: Slices per mm of detector height in row 0, (sheets,).
        rise_step: The increment of `rise` per row, (sheets,).
    """

    rays: Rays
    rise: FloatArray
    rise_step: FloatArray


def iterate_sheets(geometry: ConeBeam) -> Iterator[Sheets]:
    """Compute the sheets that intersect the volume.

    Args:
        geometry: The scan geometry.

    Yields:
        The sheets that traverse the rows, then those that traverse the columns. An empty group is
        omitted.
    """
    angles = np.asarray(geometry.angles)
    scale = 1 / (geometry.source_to_detector_mm * geometry.slice_mm)
    # `rise` is proportional to the distance from the source along the central ray.
    slopes = -geometry.pixel_mm * scale * np.stack([np.cos(angles), np.sin(angles)])
    corner_rise = geometry.source_to_axis_mm * scale - (np.array(geometry.size) - 1) / 2 @ slopes
    for rays in get_rays(geometry):
        if len(rays.entry):
            view = rays.entry // geometry.detectors
            per_row, per_column = slopes[:: -1 if rays.transposed else 1, view]
            rise = corner_rise[view] + per_column * (rays.start / ONE_PIXEL)
            yield Sheets(rays, rise, per_row + per_column * (rays.step / ONE_PIXEL))
