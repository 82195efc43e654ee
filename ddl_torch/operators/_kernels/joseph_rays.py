"""Ray tables for Joseph's method.

A ray takes one sample in every row, interpolated between two columns. A ray that is nearer to the
horizontal does the same in the transposed image. Positions are fixed-point integers, so that every
backend and both directions use the same weights.
"""

from collections import OrderedDict
from threading import Lock
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ddl_torch.operators.geometry import FloatArray, Geometry

FRACTION_BITS = 31
ONE_PIXEL = 1 << FRACTION_BITS
CACHE_BYTES = 256 << 20


class Rays(NamedTuple):
    """Rays that cross row r at column (start + r · step) / ONE_PIXEL.

    The fields are NumPy arrays because a tensor cached in inference mode would break later
    training.

    Attributes:
        entry: Each ray's index in the flattened sinogram, (rays,).
        start: Each ray's fixed-point column in row 0.
        step: Each ray's fixed-point column increment per row, with |step| ≤ ONE_PIXEL.
        length_mm: Each ray's path length from row to row.
        transposed: Whether rows and columns are those of the transposed image.
    """

    entry: NDArray[np.int64]
    start: NDArray[np.int64]
    step: NDArray[np.int64]
    length_mm: FloatArray
    transposed: bool


def _trace_rays(geometry: Geometry) -> tuple[Rays, Rays]:
    normal, distance_mm = (
        line_parameter.ravel() for line_parameter in geometry.compute_ray_lines()
    )
    # In pixels from the centre, a ray is per_row · row + per_column · column = distance.
    coefficients = -np.sin(normal), np.cos(normal)
    is_near_horizontal = np.abs(coefficients[0]) > np.abs(coefficients[1])

    def build_rays(transposed: bool) -> Rays:
        order = -1 if transposed else 1
        rows, columns = geometry.size[::order]
        entry = np.flatnonzero(is_near_horizontal == transposed)
        per_row, per_column = (values[entry] for values in coefficients[::order])
        slope = -per_row / per_column
        central_column = distance_mm[entry] / geometry.pixel_mm / per_column
        half_extent = slope * (rows - 1) / 2
        intersects_image = np.abs(central_column) - np.abs(half_extent) < (columns + 1) / 2
        start, step = (
            np.rint(values[intersects_image] * ONE_PIXEL).astype(np.int64)
            for values in ((columns - 1) / 2 + central_column - half_extent, slope)
        )
        length_mm = geometry.pixel_mm / np.abs(per_column[intersects_image])
        return Rays(entry[intersects_image], start, step, length_mm, transposed)

    return build_rays(transposed=False), build_rays(transposed=True)


class RayCache:
    """A thread-safe LRU cache of each geometry's rays, which take 32 bytes each.

    Args:
        budget_bytes: The maximum total size of the cached tables.
    """

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.used_bytes = 0
        self._rays: OrderedDict[Geometry, tuple[Rays, Rays]] = OrderedDict()
        self._lock = Lock()

    def __call__(self, geometry: Geometry) -> tuple[Rays, Rays]:
        """Return the rays that intersect the image: those by rows, then those by columns."""
        with self._lock:
            rays = self._rays.pop(geometry, None)
            if rays is None:
                rays = _trace_rays(geometry)
                self.used_bytes += self._count_bytes(rays)
            self._rays[geometry] = rays
            while self.used_bytes > self.budget_bytes:
                self.used_bytes -= self._count_bytes(self._rays.popitem(last=False)[1])
            return rays

    @staticmethod
    def _count_bytes(ray_groups: tuple[Rays, Rays]) -> int:
        return sum(
            values.nbytes
            for rays in ray_groups
            for values in rays
            if isinstance(values, np.ndarray)
        )


get_rays = RayCache(CACHE_BYTES)
