"""Permute, reverse and repeat the axes of a scan to match another scan."""

from dataclasses import replace

import numpy as np

from ddl_torch.io import Scan


def reorient_scan(scan: Scan, directions: np.ndarray, note: str) -> Scan:
    """Permute and reverse the axes of a scan to the nearest match of the target directions.

    Args:
        scan: The scan to reorient.
        directions: The target axis directions, (3, 3), as in `Scan.directions`.
        note: Text to append to `scan.notes` if the axes change.

    Returns:
        `scan` if it matches. Otherwise a copy, in which only shape, spacing and values are valid.
    """
    from nibabel.affines import from_matvec  # Importing NiBabel is slow.
    from nibabel.orientations import io_orientation

    order, signs = io_orientation(from_matvec(np.linalg.inv(scan.directions) @ directions)).T
    axes = order.astype(int).tolist()
    if axes == [0, 1, 2] and (signs > 0).all():
        return scan
    reversed_axes = tuple((1 + np.flatnonzero(signs < 0)).tolist())
    volumes = np.stack(list(scan.slices())).reshape(scan.volumes, -1, *scan.shape[1:])
    volumes = np.flip(volumes.transpose(0, *(axis + 1 for axis in axes)), reversed_axes)
    values = np.ascontiguousarray(volumes).reshape(-1, *volumes.shape[2:])
    return replace(
        scan,
        shape=values.shape,
        spacing_mm=tuple(np.take(scan.spacing_mm, axes).tolist()),
        notes=(*scan.notes, note),
        reader=lambda **_: map(np.copy, values),
    )


def repeat_scan(scan: Scan, count: int) -> Scan:
    """Return a scan that repeats the volumes of another along the outer axis.

    Args:
        scan: The scan to repeat.
        count: The number of repetitions.
    """
    if count == 1:
        return scan
    return replace(
        scan,
        shape=(count * scan.shape[0], *scan.shape[1:]),
        volumes=count * scan.volumes,
        reader=lambda **_: (plane for _ in range(count) for plane in scan.slices()),
    )
