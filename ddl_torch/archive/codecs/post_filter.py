"""An adaptive post-filter, fitted by the encoder and stored, that reduces the decoding error.

Voxels are classified by edge strength and direction, and each class has its own weights.
"""

from itertools import product

import numpy as np

from ddl_torch._jit.compilation import kernel
from ddl_torch.archive.codecs import fields
from ddl_torch.archive.codecs.fields import FieldReader

_MARGINS = ((1, 1), (3, 4), (3, 4))
# The filter is symmetric: each tap represents an offset and its negative.
_TAPS = np.array(
    [
        (z, y, x)
        for z, y, x in product((0, 1), range(-3, 4), range(-3, 4))
        if (z, y, x) > (0, 0, 0) and abs(y) + abs(x) <= (1 if z else 3)
    ]
)
_FEATURE_COUNT = 2 * len(_TAPS)
_CLASS_COUNT = 12
_WEIGHT_BITS = 8
_MAX_SAMPLE_COUNT = 300_000
_BYTES_PER_CLASS = 30


def fit_post_filter(values: np.ndarray, decoded: np.ndarray, encoded_bytes: int) -> bytes:
    """Fit the filter weights by least squares on a random sample of voxels.

    Args:
        values: Original values, (planes, rows, columns).
        decoded: Decoded values of the same shape.
        encoded_bytes: The size of the encoded slab. A class gets non-zero weights only if the
            estimated saving exceeds their cost.

    Returns:
        The fields that `apply_post_filter` reads.
    """
    padded, offsets = _pad_planes(decoded)
    errors = (values - decoded).ravel()
    sample_indices = np.random.default_rng(0).integers(
        errors.size, size=min(_MAX_SAMPLE_COUNT, errors.size)
    )
    z, y, x = np.unravel_index(np.sort(sample_indices), values.shape)
    targets = (values[z, y, x] - decoded[z, y, x]).astype(np.float64)
    strengths, directions = (part[z, y // 2, x // 2] for part in _measure_edges(padded))
    active_strengths = strengths[targets != 0] if targets.any() else strengths
    thresholds = np.quantile(active_strengths, [0.5, 0.85]).astype(np.int32)
    clip_limit = 1 + int(2 * np.sqrt(np.sum(targets**2) / max(np.count_nonzero(targets), 1)))

    flat_indices = np.ravel_multi_index((z + 1, y + 3, x + 3), padded.shape)
    classes = _classify_edges(strengths, directions, thresholds)
    weights = np.zeros((_CLASS_COUNT, _FEATURE_COUNT))
    for class_index in range(_CLASS_COUNT):
        class_mask = classes == class_index
        if class_mask.sum() < 8 * _FEATURE_COUNT:
            continue
        features = _gather_features(padded.ravel(), flat_indices[class_mask], offsets, clip_limit)
        right_hand_side = features.T @ targets[class_mask]
        solution = np.linalg.solve(
            features.T @ features + 10 * np.eye(_FEATURE_COUNT), right_hand_side
        )
        # Reducing the squared error by some fraction saves about half that fraction of the bytes.
        if solution @ right_hand_side * encoded_bytes / 2 > _BYTES_PER_CLASS * (targets @ targets):
            weights[class_index] = np.rint(solution.clip(-8, 8) * (1 << _WEIGHT_BITS))
    return fields.encode_scalars(clip_limit, *thresholds) + fields.encode_integers(weights)


def apply_post_filter(reader: FieldReader, decoded: np.ndarray) -> np.ndarray:
    """Read a filter, and apply it in integer arithmetic.

    Args:
        reader: Positioned at the output of `fit_post_filter`.
        decoded: Values, (planes, rows, columns).

    Returns:
        Filtered int32 values of the same shape.
    """
    clip_limit, *thresholds = reader.read_scalars(3)
    weights = reader.read_integers(_CLASS_COUNT, _FEATURE_COUNT)
    padded, offsets = _pad_planes(decoded)
    filtered = decoded.astype(np.int32, order="C")
    strengths, directions = _measure_edges(padded)
    classes = _classify_edges(strengths, directions, np.array(thresholds))
    _filter_kernel(padded, classes, offsets, clip_limit, weights, filtered)
    return filtered


def _pad_planes(decoded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    padded = np.ascontiguousarray(np.pad(decoded, _MARGINS, mode="edge"), np.int32)
    return padded, _TAPS @ np.array(padded.strides) // padded.itemsize


def _classify_edges(
    strengths: np.ndarray, directions: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    return (
        directions
        + np.uint8(4) * (strengths > thresholds[0])
        + np.uint8(4) * (strengths > thresholds[1])
    )


@kernel()
def _measure_edges(padded: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the curvature strength and dominant direction in the 4 x 4 around each 2 x 2 block."""
    shape = (len(padded) - 2, (padded.shape[1] - 6) // 2, (padded.shape[2] - 6) // 2)
    strengths, directions = np.empty(shape, np.int32), np.empty(shape, np.uint8)
    for z, row, column in np.ndindex(shape):
        plane = padded[z + 1]
        horizontal = vertical = diagonal = antidiagonal = 0
        for y in range(2 * row + 2, 2 * row + 6):
            for x in range(2 * column + 2, 2 * column + 6):
                doubled_centre = 2 * plane[y, x]
                horizontal += abs(plane[y, x - 1] + plane[y, x + 1] - doubled_centre)
                vertical += abs(plane[y - 1, x] + plane[y + 1, x] - doubled_centre)
                diagonal += abs(plane[y - 1, x - 1] + plane[y + 1, x + 1] - doubled_centre)
                antidiagonal += abs(plane[y + 1, x - 1] + plane[y - 1, x + 1] - doubled_centre)
        strengths[z, row, column] = horizontal + vertical
        if 8 * max(horizontal, vertical) >= 5 * max(diagonal, antidiagonal):
            directions[z, row, column] = vertical > horizontal
        else:
            directions[z, row, column] = 2 + (antidiagonal > diagonal)
    return strengths, directions


@kernel()
def _sum_tap_differences(
    flat: np.ndarray, index: int, offset: int, clip_limit: int
) -> tuple[int, int]:
    """Sum the differences of two opposite neighbours from a voxel, unclipped and clipped."""
    forward, backward = (
        flat[np.uint64(index + offset)] - flat[index],
        flat[np.uint64(index - offset)] - flat[index],
    )
    return forward + backward, min(max(forward, -clip_limit), clip_limit) + min(
        max(backward, -clip_limit), clip_limit
    )


@kernel()
def _gather_features(
    flat: np.ndarray, indices: np.ndarray, offsets: np.ndarray, clip_limit: int
) -> np.ndarray:
    features = np.empty((len(indices), _FEATURE_COUNT))
    for row, index in enumerate(indices):
        for tap, offset in enumerate(offsets):
            features[row, 2 * tap], features[row, 2 * tap + 1] = _sum_tap_differences(
                flat, index, offset, clip_limit
            )
    return features


@kernel()
def _filter_kernel(
    padded: np.ndarray,
    classes: np.ndarray,
    offsets: np.ndarray,
    clip_limit: int,
    weights: np.ndarray,
    values: np.ndarray,
) -> None:
    flat = padded.reshape(-1)
    _, height, width = padded.shape
    for z, y, x in np.ndindex(values.shape):
        index, class_index = ((z + 1) * height + y + 3) * width + x + 3, classes[z, y // 2, x // 2]
        total = 1 << (_WEIGHT_BITS - 1)
        for tap in range(len(offsets)):
            unclipped, clipped = _sum_tap_differences(flat, index, offsets[tap], clip_limit)
            total += (
                weights[class_index, 2 * tap] * unclipped
                + weights[class_index, 2 * tap + 1] * clipped
            )
        values[z, y, x] += total >> _WEIGHT_BITS
