"""Detection and replacement of stuck detector pixels in an image."""

import math
from itertools import product

import numpy as np

_MAX_STUCK_FRACTION = 0.01  # of a slice; more pixels than this are a part of the image
_MAX_CLUSTER_SIZE = 4
_MIN_SATURATED_COUNT = 3
_MIN_SATURATED_HEIGHT = 0.25  # above the neighbours, as a fraction of the slice's range
_MIN_OUTLIER_SPANS = 2  # of the whole scan
_MIN_OUTLIER_LEVELS = 16  # Smaller steps between integers are Poisson noise at low counts.
_MIN_NEIGHBOUR_COUNT = 14  # as at an edge of the image
_MAX_SKIRT = 0.08  # of a point's height; a Gaussian of sigma 0.45 pixels exceeds it
_SAMPLE_COUNT = 4096
_IGNORED_PAIR_COUNT = 2

# The 24 offsets of a 5 x 5 neighbourhood, nearest first.
_OFFSETS = np.array(sorted(product(range(-2, 3), repeat=2), key=lambda p: math.hypot(*p))[1:])


def replace_stuck_pixels(
    plane: np.ndarray, known: np.ndarray | None = None, scan_span: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Replace pixels that no imaging system with a point-spread function can have measured.

    A stuck pixel leaves its neighbours unchanged. It either lies beyond the slice's range by more
    than that range, or it is one of several at the slice's extreme value that stand far out of
    their neighbourhoods. Clusters of up to 4 pixels and complete rows and columns count too.

    Args:
        plane: One slice or colour channel in any units, (rows, columns). It is not modified.
        known: The pixels that hold data, bool (rows, columns). By default all do.
        scan_span: The range of the whole scan, if it is known. It stands in for the range of a
            slice that is dark or empty.

    Returns:
        The slice with the median of its neighbours at each stuck pixel, which may share the
        memory of `plane` if there is none; and the flat indices of the stuck pixels.
    """
    plane = np.ascontiguousarray(plane)
    has_holes = known is not None and not known.all()
    values = plane[known] if has_holes else plane.ravel()
    indices = np.empty(0, int)
    if min(plane.shape) < 8 or values.size < 1 / _MAX_STUCK_FRACTION:
        return plane, indices
    sample = np.sort(values[:: values.size // _SAMPLE_COUNT | 1])
    tail = int(2 * _MAX_STUCK_FRACTION * sample.size)
    # Negation turns the search for low outliers into one for high outliers.
    for sign, extreme in ((1, float(values.max())), (-1, -float(values.min()))):
        floor, bulk_top = (sign * sample[::sign][[tail, -1 - tail]]).tolist()
        if extreme == bulk_top:
            continue
        signed = plane if sign > 0 else -plane
        if has_holes:
            signed = np.where(np.asarray(known), signed, np.nan)
        threshold = np.inf
        if extreme - bulk_top > bulk_top - floor:
            threshold = _find_outlier_threshold(signed, floor, extreme, scan_span)
        outlier_indices, replacements = _find_high_outliers(signed, floor, extreme, threshold)
        if outlier_indices.size:
            plane = plane.copy()
            plane.flat[outlier_indices] = sign * replacements
            indices = np.concatenate([indices, outlier_indices])
    return plane, indices


def _find_outlier_threshold(
    plane: np.ndarray, floor: float, extreme: float, scan_span: float | None
) -> float:
    """Return the value twice as far above `floor` as any area, or infinity if none exceeds it."""
    # Neither a cluster of 2 x 2 pixels nor a line covers both ends of a diagonal of 3 pixels. Such
    # pairs sample every area, and only a few of them hold two separate stuck pixels.
    grid = plane[::2, ::2].copy()
    pairs = np.minimum(grid[:-1, :-1], grid[1:, 1:]).ravel()
    ignored_count = _IGNORED_PAIR_COUNT + pairs.size // 4096
    if np.count_nonzero(pairs > (floor + extreme) / 2) > ignored_count:
        return np.inf
    min_height = _MIN_OUTLIER_SPANS * (scan_span or 0)
    if (pairs := pairs[pairs > floor]).size <= ignored_count:
        return floor + (min_height or np.inf)
    ceiling = float(np.partition(pairs, -1 - ignored_count)[-1 - ignored_count])
    min_gap = _MIN_OUTLIER_LEVELS * (floor.is_integer() and ceiling.is_integer())
    return max(2 * ceiling - floor, ceiling + min_gap, floor + min_height)


def _find_high_outliers(
    plane: np.ndarray, floor: float, extreme: float, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of stuck pixels above `threshold` or at `extreme`, and new values."""
    is_out_of_range = threshold < extreme
    candidates = plane > threshold if is_out_of_range else plane == extreme
    indices = np.flatnonzero(candidates)
    min_count = 1 if is_out_of_range else _MIN_SATURATED_COUNT
    if not min_count <= indices.size <= max(_MAX_STUCK_FRACTION * plane.size, 2 * max(plane.shape)):
        return indices[:0], np.empty(0)
    min_height = _MIN_SATURATED_HEIGHT * (extreme - floor)
    if not is_out_of_range:  # One neighbour rules out most, at a fraction of the cost of all.
        nearby = plane.take(indices + 2 * plane.shape[1] + 2, mode="wrap")
        indices = indices[~(extreme - nearby < min_height / 2)]

    neighbours = _gather_neighbours(plane, candidates, indices)
    lowest, highest = np.fmin.reduce(neighbours, axis=1), np.fmax.reduce(neighbours, axis=1)
    background, values = _compute_median(neighbours), plane.flat[indices]
    gap, spread = values - highest, highest - lowest
    if is_out_of_range:
        skirt = _compute_median(neighbours[:, :4]) - background
        is_stuck = (gap > spread) & ~(skirt > _MAX_SKIRT * (values - background))
    else:
        # Drawings have isolated points too, but on a constant background.
        is_stuck = (spread > 0) & (gap > 2 * spread) & (gap > min_height)
        is_stuck &= np.isfinite(neighbours).sum(axis=1) >= _MIN_NEIGHBOUR_COUNT
    if np.count_nonzero(is_stuck) < min_count:
        return indices[:0], np.empty(0)
    is_small = _select_small_clusters(candidates).flat[indices]
    # Burned-in text has sharp strokes at the extreme value, and its dots belong to it.
    if np.count_nonzero(is_stuck & ~is_small) > np.count_nonzero(is_stuck & is_small):
        is_stuck &= is_out_of_range
    is_stuck &= is_small
    nearest = _compute_median(neighbours[is_stuck, :8])
    return indices[is_stuck], np.where(np.isnan(nearest), background[is_stuck], nearest)


def _gather_neighbours(plane: np.ndarray, excluded: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return (len(indices), 24) values, with NaN for excluded pixels and outside the slice."""
    positions = np.stack(np.unravel_index(indices, plane.shape), axis=1)[:, None] + _OFFSETS
    clipped = positions.clip(0, np.subtract(plane.shape, 1))
    rows, columns = np.moveaxis(clipped, 2, 0)
    is_valid = (positions == clipped).all(axis=2) & ~excluded[rows, columns]
    return np.where(is_valid, plane[rows, columns], np.nan)


def _compute_median(rows: np.ndarray) -> np.ndarray:
    """Return each row's median without its NaNs. Unlike `nanmedian`, it is silent on empty rows."""
    ordered, counts = np.sort(rows, axis=1), np.isfinite(rows).sum(axis=1, keepdims=True)
    return np.take_along_axis(ordered, np.hstack([(counts - 1) // 2, counts // 2]), 1).mean(axis=1)


def _select_small_clusters(candidates: np.ndarray) -> np.ndarray:
    """Return the candidates in small clusters or in complete lines away from the border."""
    from scipy import ndimage  # Importing SciPy is slow, and clean images do not get here.

    lines = np.zeros_like(candidates)
    lines[1:-1] |= candidates[1:-1].all(axis=1, keepdims=True)
    lines[:, 1:-1] |= candidates[:, 1:-1].all(axis=0, keepdims=True)
    labels, _ = ndimage.label(candidates & ~lines, np.ones((3, 3)))
    return candidates & (lines | (np.bincount(labels.ravel())[labels] <= _MAX_CLUSTER_SIZE))
