"""The Cartesian grid of a scan, and the conversion of stored k-space to 2D slices."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.files import limits

Z, Y, X = range(3)
Oversampling = float | tuple[float, float] | None

_MAX_SAMPLE_COUNT = limits.IN_MEMORY_BYTES.maximum // np.dtype(np.complex64).itemsize


class GridAxis(NamedTuple):
    """One axis of a Cartesian grid.

    Attributes:
        size: The number of k-space samples.
        cropped_size: The number of central image pixels in the output.
        spacing_mm: The pixel spacing, if known.
    """

    size: int
    cropped_size: int
    spacing_mm: float | None = None


class EncodingExtent(NamedTuple):
    """The header's description of one axis. A field of view of 0 is unknown.

    Attributes:
        encoded_size: The matrix size of the encoded space.
        encoded_mm: The encoded field of view.
        recon_size: The matrix size of the reconstructed image.
        recon_mm: The field of view of the reconstructed image.
    """

    encoded_size: int
    encoded_mm: float
    recon_size: int
    recon_mm: float

    def to_grid_axis(self) -> GridAxis:
        """Return the axis, zero-padded to the header's pixel size. Finer data are not reduced."""
        encoded_size, encoded_mm, recon_size, recon_mm = self
        if not (0 < encoded_mm < math.inf and 0 < recon_mm < math.inf):
            return GridAxis(max(encoded_size, recon_size), recon_size)
        required_size = recon_size * encoded_mm / recon_mm
        # Scanners round the number of lines, but not the field of view.
        if abs(required_size - encoded_size) <= 0.01 * encoded_size:
            return GridAxis(encoded_size, min(recon_size, encoded_size), recon_mm / recon_size)
        size = max(encoded_size, round(min(required_size, _MAX_SAMPLE_COUNT + 1)))
        cropped_size = max(1, round(size * min(1, recon_mm / encoded_mm)))
        return GridAxis(size, cropped_size, encoded_mm / size)


@dataclass(frozen=True)
class Grid:
    """The k-space grid of one block.

    Attributes:
        axes: The z, y and x axes.
        readout: The index of a fully sampled axis, whose oversampling is removed before
            reconstruction, or None.
        slice_axis: The index of the axis along which the block is split into slices.
    """

    axes: tuple[GridAxis, ...]
    readout: int | None = None
    slice_axis: int = Z

    @property
    def plane_axes(self) -> tuple[int, int]:
        """The indices of the row and column axes of a slice."""
        rows, columns = (axis for axis in (Z, Y, X) if axis != self.slice_axis)
        return rows, columns

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of a slice's k-space, without readout oversampling."""
        rows, columns = (
            self.axes[axis].cropped_size if axis == self.readout else self.axes[axis].size
            for axis in self.plane_axes
        )
        return rows, columns

    def apply_oversampling(self, factors: Oversampling) -> Grid:
        """Override the cropped sizes with user-specified oversampling factors.

        Args:
            factors: One factor for the readout, one for each in-plane axis, or None for no change.

        Returns:
            The updated grid.
        """
        if factors is None:
            return self
        factor_by_axis = (
            dict(zip(self.plane_axes, factors, strict=True))
            if isinstance(factors, tuple)
            else {self.readout: factors}
        )
        axes = (
            GridAxis(axis.size, max(1, round(axis.size / factor_by_axis[index])), axis.spacing_mm)
            if index in factor_by_axis
            else axis
            for index, axis in enumerate(self.axes)
        )
        return replace(self, axes=tuple(axes))

    def validate_size(self, path: Path, coil_count: int, stored_sample_count: int) -> None:
        """Reject a grid that is too large for memory or for the data in the file.

        Args:
            path: The file, for the error message.
            coil_count: The number of receive channels.
            stored_sample_count: The number of samples that the file actually holds.

        Raises:
            InputError: The grid exceeds either limit.
        """
        sizes = [axis.size for axis in self.axes]
        if coil_count * math.prod(sizes) > min(
            _MAX_SAMPLE_COUNT, max(2**22, 256 * stored_sample_count)
        ):
            raise InputError(
                f"{path} claims a grid of {' x '.join(map(str, sizes))} for {coil_count} coils, "
                "which is too large for its data or for memory; check its header, or split the "
                "scan."
            )

    def create_notes(self) -> list[str]:
        """Return messages that describe the cropping and any transform along the slice axis."""
        notes = []
        for index, (size, cropped_size, _) in enumerate(self.axes):
            if index == self.readout and cropped_size < size:
                notes.append(
                    f"readout oversampling is removed: {size} samples become {cropped_size}"
                )
            elif cropped_size < size:
                name = (
                    "slices"
                    if index == self.slice_axis
                    else ("rows", "columns")[self.plane_axes.index(index)]
                )
                notes.append(f"the image is cropped to the central {cropped_size} of {size} {name}")
        if self.axes[self.slice_axis].size > 1:
            name = "zyx"[self.slice_axis]
            notes.append(f"3D k-space is transformed into slices along {name}, which has no gaps")
        return notes

    def split_into_slices(self, block: np.ndarray) -> np.ndarray:
        """Fit a block to the grid, remove readout oversampling, and transform the slice axis.

        Args:
            block: Centred (coil, z, y, x) k-space of any size.

        Returns:
            2D k-space, (slice, coil, *shape).
        """
        for index, axis in enumerate(self.axes):
            block = resize_centred(block, 1 + index, axis.size)
        if self.readout in self.plane_axes:
            block = _remove_oversampling(
                block, 1 + self.readout, self.axes[self.readout].cropped_size
            )
        if self.axes[self.slice_axis].size > 1:
            block = transform_centred(block, 1 + self.slice_axis, inverse=True)
            block = resize_centred(
                block, 1 + self.slice_axis, self.axes[self.slice_axis].cropped_size
            )
        return np.moveaxis(block, 1 + self.slice_axis, 0)


def is_contiguously_sampled(sampled: np.ndarray, axis: int) -> bool:
    """Test whether all measured lines along an axis cover the same range without gaps.

    Args:
        sampled: A boolean sampling mask.
        axis: The axis along which the lines run.

    Returns:
        True if over 99.5% of that range is sampled, or if the mask is empty.
    """
    lines = np.moveaxis(sampled, axis, -1)
    lines = lines[lines.any(-1)]
    used_indices = np.flatnonzero(lines.any(0))
    # The threshold allows for measured samples that were quantised to zero.
    return not used_indices.size or bool(
        lines[:, used_indices[0] : used_indices[-1] + 1].mean() > 0.995
    )


def resize_centred(array: np.ndarray, axis: int, size: int) -> np.ndarray:
    """Crop or zero-pad one axis so that index n // 2 stays central.

    Args:
        array: An array of any shape.
        axis: The non-negative index of the axis.
        size: The new length.

    Returns:
        A cropped view or a padded copy.
    """
    length = array.shape[axis]
    start = abs(length // 2 - size // 2)
    if size <= length:
        return array[(*[slice(None)] * axis, slice(start, start + size))]
    widths = [
        (start, size - length - start) if index == axis else (0, 0) for index in range(array.ndim)
    ]
    return np.pad(array, widths)


def transform_centred(array: np.ndarray, axis: int, *, inverse: bool) -> np.ndarray:
    """Apply the unitary DFT along one axis, with the origin at index n // 2.

    Args:
        array: An array of any shape.
        axis: The axis to transform.
        inverse: Whether to apply the inverse DFT.

    Returns:
        A complex array of the same shape.
    """
    transform = np.fft.ifft if inverse else np.fft.fft  # importing SciPy's takes 0.2 s
    shifted = np.fft.ifftshift(array, axis)
    return np.fft.fftshift(transform(shifted, axis=axis, norm="ortho"), axis)


def _remove_oversampling(block: np.ndarray, axis: int, cropped_size: int) -> np.ndarray:
    """Crop in image space. Unitary transforms preserve image values and noise variance."""
    size = block.shape[axis]
    if cropped_size == size:
        return block
    cropped = resize_centred(transform_centred(block, axis, inverse=True), axis, cropped_size)
    cropped = transform_centred(cropped, axis, inverse=False)
    # Cropping leaks signal past the sampled range of each line, where it would count as measured.
    sampled = block.any(0, keepdims=True)
    is_from_first = np.logical_or.accumulate(sampled, axis)
    is_up_to_last = np.flip(np.logical_or.accumulate(np.flip(sampled, axis), axis), axis)
    nearest = (
        np.rint((np.arange(cropped_size) - cropped_size // 2) * size / cropped_size).astype(int)
        + size // 2
    )
    return np.where((is_from_first & is_up_to_last).take(nearest, axis, mode="clip"), cropped, 0)
