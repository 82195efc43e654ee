"""Recognition of a directory of image files as the projections of one CT scan."""

from pathlib import Path

import numpy as np

from ddl_torch.io import Scan
from ddl_torch.io.arrays.image_stacks import group_by_role, list_name_patterns

_MIN_VIEW_COUNT, _COMPARED_VIEW_COUNT = 10, 5
# Relative to the images' standard deviation. Rotation about the vertical axis preserves row sums.
_MAX_ROW_CHANGE = 0.08


def find_projection_series(scans: list[Scan], root: Path) -> dict[str, list[Scan]] | None:
    """Group images as "data", "flats" and "darks", if they look like one CT scan.

    Args:
        scans: All images under `root`.
        root: A directory or a zip file.

    Returns:
        The images by role. None unless they are one numbered series of one size, which either has
        flats or darks or keeps its row sums from image to image.
    """
    if len(scans) < _MIN_VIEW_COUNT or len({scan.shape for scan in scans}) > 1:
        return None
    if any(scan.shape[0] > 1 or scan.modality or scan.format == "nifti" for scan in scans):
        return None
    groups = group_by_role(scans, root)
    views = groups.get("data", [])
    if len(views) < _MIN_VIEW_COUNT or len(list_name_patterns(views, root)) > 1:
        return None
    if len({scan.path.parent for scan in views}) > 1:
        return None
    return groups if len(groups) > 1 or _has_constant_row_sums(views) else None


def _has_constant_row_sums(views: list[Scan]) -> bool:
    indices = np.linspace(0, len(views), _COMPARED_VIEW_COUNT, endpoint=False, dtype=int)
    images = np.stack([next(views[index].slices()) for index in indices])
    return bool(images.mean(2).std(0).mean() < _MAX_ROW_CHANGE * images.std())
