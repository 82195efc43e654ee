"""Distinguish the numbered slices of one scan from unrelated numbered images."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from ddl_torch.io import Scan

_MIN_SERIES_LENGTH, _COMPARISON_COUNT = 8, 16
# Neighbouring CT and MR slices, even 15 mm apart, differ 0.1 to 0.65 times as much as far ones.
_MAX_DIFFERENCE_RATIO = 0.75


def find_slice_series(scans: Sequence[Scan]) -> Iterator[list[int]]:
    """Find single-slice files that form one volume.

    Such files share a directory and a shape, differ in name only by digits, and resemble their
    neighbours more than distant files.

    Args:
        scans: The candidates, in the order of their names.

    Yields:
        The indices into `scans` of each series.
    """
    groups = defaultdict(list)
    for index, scan in enumerate(scans):
        if scan.shape[0] == 1 and scan.reader and not scan.patient:
            groups[scan.path.parent, re.sub(r"\d+", "#", scan.path.name), scan.shape].append(index)
    for indices in groups.values():
        if len(indices) >= _MIN_SERIES_LENGTH and _varies_smoothly(
            [scans[index] for index in indices]
        ):
            yield indices


def _varies_smoothly(series: list[Scan]) -> bool:
    is_neighbour_similar = []
    for index in np.unique(np.linspace(0, len(series) - 2, _COMPARISON_COUNT, dtype=int)):
        indices = (index, index + 1, (index + len(series) // 2) % len(series))
        image, *others = (next(series[i].slices()) for i in indices)
        neighbour_difference, distant_difference = (
            np.abs(image - other).mean() for other in others
        )
        if distant_difference > 0:  # Two empty slices are no evidence.
            is_neighbour_similar.append(
                neighbour_difference < _MAX_DIFFERENCE_RATIO * distant_difference
            )
    return bool(is_neighbour_similar) and bool(np.mean(is_neighbour_similar) >= 0.75)
