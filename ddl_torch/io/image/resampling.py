"""Resampling of tilted or unevenly spaced slices onto a rectangular grid, as NIfTI needs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from ddl_torch.io.scan import MAX_STEP_ERROR, Scan

# Below this in-plane displacement, interpolation would cost more accuracy than it gains.
_MAX_DRIFT_PIXELS = 0.5
_MAX_SLICE_FACTOR = 8  # resampled slices per source slice
_TOLERANCE = 1e-3  # in pixels, in slice steps and for direction cosines


@dataclass(frozen=True, eq=False)
class Resampling:
    """The mapping from the slices of a scan to a rectangular grid with the same pixel size.

    Attributes:
        header: The geometry of the result. It covers every source pixel.
        shifts: The (row, column) of each source slice's first pixel in the result, (slices, 2).
        source_indices: The fractional source slice of each slice of a resampled volume.
        message: What is resampled, for the user.
    """

    header: Scan
    shifts: np.ndarray
    source_indices: np.ndarray
    message: str

    def resample_slices(self, slices: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Stream the resampled slices of all volumes, with two in memory at a time.

        Args:
            slices: The (rows, columns) slices of the source scan.

        Yields:
            Float32 slices of `header.shape[1:]`.
        """
        slices = iter(slices)
        for _ in range(self.header.volumes):
            volume = islice(slices, len(self.shifts))
            shifted = map(self._shift_slice, volume, self.shifts, strict=True)
            yield from self._interpolate_volume(shifted)
        next(slices, None)  # Readers verify their checksum when they are exhausted.

    def resample_scan(self, scan: Scan) -> Scan:
        """Return a scan that reads its slices on the rectangular grid.

        Args:
            scan: The scan for which the resampling was planned.
        """
        reader = partial(self._read_slices, scan)
        return replace(self.header, notes=(*scan.notes, self.message), reader=reader)

    def _read_slices(self, scan: Scan, *, finite: bool) -> Iterator[np.ndarray]:
        return map(np.copy, self.resample_slices(scan.slices()))

    def _interpolate_volume(self, slices: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        lower = upper = next(slices)
        upper_index = 0
        for index in self.source_indices:
            while upper_index < index:
                lower, upper, upper_index = upper, next(slices), upper_index + 1
            weight = np.float32(upper_index - index)
            yield upper + weight * (lower - upper)

    def _shift_slice(self, plane: np.ndarray, shift: np.ndarray) -> np.ndarray:
        from scipy import ndimage  # Importing SciPy is slow, and most scans need no resampling.

        top, left = corner = np.rint(shift).astype(int)
        if np.abs(shift - corner).max() > _TOLERANCE:
            shifted = ndimage.shift(plane, shift - corner, order=3, mode="nearest")
            plane = shifted.clip(plane.min(), plane.max())
        background = -1000.0 if self.header.units == "HU" else 0.0
        result = np.full(self.header.shape[1:], background, np.float32)
        result[top : top + plane.shape[0], left : left + plane.shape[1]] = plane
        return result


def plan_resampling(scan: Scan) -> Resampling | None:
    """Plan the resampling of a scan for a NIfTI file.

    A NIfTI source keeps a shear that comes from a registration: one within the slices, or one
    beside a qform, which ITK then uses.

    Args:
        scan: The scan to be written.

    Returns:
        The mapping, or None if the scan is written on its original grid.
    """
    directions = scan.orthogonal_directions
    is_registered = abs(directions[:, 1] @ directions[:, 2]) > _TOLERANCE
    if scan.nifti_space and (scan.nifti_space.qform_code or is_registered):
        return None
    positions = scan.positions[: scan.slices_per_volume]
    coordinates = np.linalg.solve(directions, (positions - positions[0]).T).T
    heights, shifts = coordinates[:, 0], coordinates[:, 1:] / scan.spacing_mm[1:]
    shifts = shifts * (np.ptp(shifts, axis=0) > _MAX_DRIFT_PIXELS)
    height_errors = heights - np.linspace(0, heights[-1], len(heights))
    is_uneven = np.abs(height_errors).max() > MAX_STEP_ERROR * scan.spacing_mm[0]
    if not (shifts.any() or is_uneven):
        return None

    source_indices = _choose_source_indices(heights) if is_uneven else np.arange(len(heights))
    step_mm = float(heights[-1]) / (len(source_indices) - 1)
    corner = np.rint(shifts.min(axis=0))
    shifts = shifts - corner
    rows, columns = (np.rint(shifts).max(axis=0).astype(int) + scan.shape[1:]).tolist()
    header = replace(
        scan,
        shape=(scan.volumes * len(source_indices), rows, columns),
        spacing_mm=(step_mm, *scan.spacing_mm[1:]),
        origin=positions[0] + directions[:, 1:] @ (corner * scan.spacing_mm[1:]),
        directions=directions,
        offsets=None,
        reader=None,
    )
    changes = []
    if shifts.any():
        changes.append(
            f"tilted slices are shifted in plane by up to {np.ptp(shifts, axis=0).max():.3g} "
            f"pixels (cubic), onto {rows} x {columns} pixels"
        )
    if is_uneven:
        changes.append(
            f"{len(heights)} unevenly spaced slices are interpolated linearly to "
            f"{len(source_indices)}, {step_mm:.3g} mm apart"
        )
    message = f"the output needs a rectangular grid and is resampled: {', and '.join(changes)}"
    return Resampling(header, shifts, source_indices, message)


def _choose_source_indices(heights: np.ndarray) -> np.ndarray:
    """Sample at the lower quartile of the steps, which keeps slices beside a gap unchanged."""
    step = np.quantile(np.diff(heights), 0.25, method="lower")
    step = max(step, heights[-1] / (_MAX_SLICE_FACTOR * len(heights)))
    targets = np.linspace(0, heights[-1], round(heights[-1] / step) + 1)
    indices = np.interp(targets, heights, np.arange(len(heights)))
    return np.where(np.abs(indices - np.rint(indices)) < _TOLERANCE, np.rint(indices), indices)
