"""The subsets of rays that ART and SART update together, and their order."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ddl_torch.operators._kernels.joseph_rays import Rays, get_rays
from ddl_torch.operators.geometry import Geometry

_INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2
_MAX_RAY_STRIDE = 16


class RaySubsets(NamedTuple):
    """Ordered subsets of rays. A subset lies within one view and has one value of `transposed`.

    Attributes:
        entry: Each ray's index in the flattened sinogram, (rays,).
        start: Each ray's fixed-point column in row 0, as in `Rays`.
        step: Each ray's fixed-point column increment per row.
        length_mm: Each ray's path length from row to row.
        transposed: Whether each ray traverses the transposed image.
        bounds: Subset b holds rays `bounds[b]` to `bounds[b + 1]`, (subsets + 1,).
    """

    entry: NDArray[np.int64]
    start: NDArray[np.int64]
    step: NDArray[np.int64]
    length_mm: NDArray[np.float64]
    transposed: NDArray[np.bool_]
    bounds: NDArray[np.int64]


def compute_view_order(geometry: Geometry) -> list[int]:
    """Order the views by golden-ratio steps, so that consecutive directions are far apart.

    Args:
        geometry: The scan geometry.

    Returns:
        A permutation of the view indices.
    """
    angles = np.round(np.mod(geometry.angles, 2 * math.pi), 9)
    sorted_views = np.lexsort((angles, np.round(angles % math.pi, 6)))
    ranks = np.argsort(np.argsort(np.arange(len(angles)) * _INVERSE_GOLDEN_RATIO % 1))
    return sorted_views[ranks].tolist()


def compute_ray_stride(geometry: Geometry) -> int:
    """Compute the spacing at which rays of one view have no pixel in common.

    Args:
        geometry: The scan geometry.

    Returns:
        The spacing in detector bins, limited to 16.
    """
    normal, distance = (part[0] for part in geometry.compute_ray_lines())
    radius = math.hypot(*geometry.size) * geometry.pixel_mm / 2
    gaps = np.abs(np.diff(distance)) - radius * np.abs(np.diff(normal))
    min_gap = gaps.min(initial=math.inf) / geometry.pixel_mm
    return max(1, math.ceil(2 / max(min_gap, 2 / _MAX_RAY_STRIDE) - 1e-9))


@lru_cache(maxsize=8)
def build_ray_subsets(geometry: Geometry, ray_stride: int) -> RaySubsets:
    """Group the rays that intersect the image into subsets, view by view.

    Args:
        geometry: The scan geometry.
        ray_stride: The spacing, in bins, between the rays of one subset.

    Returns:
        The subsets, in the order of `compute_view_order`.
    """
    ray_groups = get_rays(geometry)
    entry, start, step, length_mm = (
        np.concatenate([getattr(rays, field) for rays in ray_groups]) for field in Rays._fields[:4]
    )
    transposed = np.repeat([False, True], [len(rays.entry) for rays in ray_groups])
    view, bin_ = np.divmod(entry, geometry.detectors)
    subset_index = (
        np.argsort(compute_view_order(geometry))[view] * 2 + transposed
    ) * ray_stride + bin_ % ray_stride
    order = np.argsort(subset_index, kind="stable")
    bounds = np.flatnonzero(np.diff(subset_index[order], prepend=-1, append=-1))
    fields = entry, start, step, length_mm, transposed
    return RaySubsets._make([*(field[order] for field in fields), bounds])
