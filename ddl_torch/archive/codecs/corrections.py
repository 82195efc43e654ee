"""Sparse corrections that bring each plane's squared error within its budget, after any codec."""

import math

import numpy as np

from ddl_torch.archive.codecs import fields
from ddl_torch.archive.codecs.fields import FieldReader, require_consistent


def encode_corrections(errors: np.ndarray, budgets: np.ndarray) -> bytes:
    """Select and encode corrections for the voxels with the largest errors.

    Args:
        errors: Original minus decoded values, (planes, rows, columns).
        budgets: The maximum sum of squared errors, (planes,).

    Returns:
        The fields that `apply_corrections` reads.
    """
    plane_area = errors[0].size
    # If every voxel is corrected, rounding to this step uses at most a quarter of any budget.
    step = max(1, math.isqrt(int(budgets.min() / plane_area)))
    indices, corrections = [], []
    for plane_index, (plane, budget) in enumerate(zip(errors, budgets, strict=True)):
        residuals = plane.ravel().astype(np.int64)
        excess = residuals @ residuals - budget
        if excess > 0:
            step_counts = np.rint(residuals / step).astype(np.int64)
            gains = residuals**2 - (residuals - step_counts * step) ** 2
            descending_order = np.argsort(-gains)
            corrected_indices = np.sort(
                descending_order[: np.searchsorted(gains[descending_order].cumsum(), excess) + 1]
            )
            indices.append(corrected_indices + plane_index * plane_area)
            corrections.append(step_counts[corrected_indices])
    gaps = np.diff(np.concatenate([[0], *indices]))
    step_counts = np.concatenate([[], *corrections])
    return (
        fields.encode_scalars(step, len(gaps))
        + fields.encode_integers(gaps)
        + fields.encode_integers(step_counts)
    )


def apply_corrections(reader: FieldReader, decoded: np.ndarray) -> np.ndarray:
    """Read corrections, and add them to a copy of the decoded planes.

    Args:
        reader: Positioned at the output of `encode_corrections`.
        decoded: Values, (planes, rows, columns).

    Returns:
        Corrected int32 values of the same shape.
    """
    step, count = reader.read_scalars(2)
    require_consistent(0 <= count <= decoded.size)
    indices = reader.read_integers(count).cumsum(dtype=np.int64)
    require_consistent(((indices >= 0) & (indices < decoded.size)).all())
    corrected = decoded.astype(np.int32, order="C")
    corrected.ravel()[indices] += reader.read_integers(count) * step
    return corrected
