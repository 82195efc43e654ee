"""A lazily read stack of slices and its geometry in patient coordinates."""

from __future__ import annotations  # `inspect.signature` must not evaluate the deferred names

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ddl_torch.io.arrays.bart_layout import Layout
from ddl_torch.io.files.opening import require_finite
from ddl_torch.io.image.channels import ALPHA_NOTE, LUMA_NOTE, convert_channels, has_colour
from ddl_torch.io.metadata import Units, VolumeMetadata

if TYPE_CHECKING:
    from ddl_torch.io.dicom.frames import Frame


LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # its own inverse
NO_SPACING_NOTE = "the file gives no pixel spacing; 1 mm is assumed"
MAX_CONTIGUOUS_SPACING_MM = 6.0  # the largest slice spacing that still forms a volume
MAX_STEP_ERROR = 0.02  # a slice within this fraction of a step from the uniform grid lies on it


@dataclass(frozen=True, eq=False, kw_only=True)
class NiftiSpace:
    """The fields of a NIfTI header beyond the affine of its scan. Resizing leaves them valid.

    Attributes:
        sform_code: The coordinate system of the sform; 0 if there is none.
        qform_code: The coordinate system of the qform; 0 if there is none.
        to_qform: The transform from the RAS mm of `Scan.affine` to those of the qform, (4, 4).
        outer_step: pixdim[4], in `outer_unit`.
        outer_unit: As nibabel names it: sec, msec, hz, unknown, ...
    """

    sform_code: int
    qform_code: int
    to_qform: np.ndarray
    outer_step: float
    outer_unit: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan:
    """The header of a stack of 2D slices. Pixels are read only by `slices()`.

    Geometry is in DICOM's patient axes (LPS), in mm. Voxel (slice, row, column) is centred at
    `origin + directions @ (spacing_mm * (slice, row, column))`. Slice spacing is measured along
    the slices' normal, so under gantry tilt the first direction is longer than 1.

    Attributes:
        path: The source file or directory.
        shape: (slices, rows, columns), with the slices of all volumes.
        format: The source format, such as "dicom", "nifti" or "png".
        dtype: The type of the stored numbers.
        spacing_mm: The (slice, row, column) spacing.
        modality: DICOM's code, such as "CT" or "MR".
        units: "HU", "grey" for 8-bit display levels, or None if unknown.
        patient: The patient's identifier, if the file has one.
        notes: The assumptions and anomalies to report to the user.
        volumes: The number of echoes or time frames, whose slices follow one another.
        volume_metadata: One item for each volume, or none.
        time_step_s: The interval between volumes.
        nifti_space: The further header fields of a NIfTI source.
        spacing_known: False if `spacing_mm` is a placeholder, which no writer may store as a fact.
        orientation_known: The same for `directions`.
        position_known: The same for `origin`.
        slice_thickness_mm: The nominal thickness, which may differ from the slice spacing.
        frame_of_reference_uid: DICOM's identifier of the coordinate system.
        bart_layout: The BART dimensions of the source k-space array.
        origin: The centre of the first voxel, (3,).
        directions: The slice, row and column directions as columns, (3, 3).
        offsets: Each slice's displacement from the uniform grid, (slices, 3), if the file gives a
            position for each slice.
        rescaled: Whether a slope or an intercept maps the stored numbers to the values.
        files: The files on disk that hold the scan.
        frames: The header of each slice of a DICOM source.
        channels: The number of channels that `slices()` yields and writers take, as defined in
            `io.image.channels`.
        stored_channels: The number of channels in the file.
        icc_profile: The embedded colour profile.
        reader: Streams the slices; None for a header alone. It is a partial of a module-level
            function, so that scans can be pickled for data-loader workers.
    """

    path: Path
    shape: tuple[int, int, int]
    format: str
    dtype: np.dtype
    spacing_mm: tuple[float, float, float] = (1.0, 1.0, 1.0)
    modality: str | None = None
    units: Units | None = None
    patient: str | None = None
    notes: tuple[str, ...] = ()
    volumes: int = 1
    volume_metadata: tuple[VolumeMetadata, ...] = field(default=(), repr=False)
    time_step_s: float | None = field(default=None, repr=False)
    nifti_space: NiftiSpace | None = field(default=None, repr=False)
    spacing_known: bool = field(default=True, repr=False)
    orientation_known: bool = field(default=True, repr=False)
    position_known: bool = field(default=True, repr=False)
    slice_thickness_mm: float | None = field(default=None, repr=False)
    frame_of_reference_uid: str | None = field(default=None, repr=False)
    bart_layout: Layout | None = field(default=None, repr=False)
    origin: np.ndarray = field(default_factory=lambda: np.zeros(3), repr=False)
    directions: np.ndarray = field(default_factory=lambda: np.eye(3)[::-1], repr=False)
    offsets: np.ndarray | None = field(default=None, repr=False)
    rescaled: bool = field(default=False, repr=False)
    files: tuple[Path, ...] = field(default=(), repr=False)
    frames: tuple[Frame, ...] = field(default=(), repr=False)
    channels: int = field(default=1, repr=False)
    stored_channels: int = field(default=1, repr=False)
    icc_profile: bytes | None = field(default=None, repr=False)
    reader: Callable[..., Iterator[np.ndarray]] | None = field(default=None, repr=False)

    def slices(self, valid_masks: Iterable[np.ndarray] | None = None) -> Iterator[np.ndarray]:
        """Stream the slices of all volumes in physical units; see also `in_colour`.

        Args:
            valid_masks: A boolean (rows, columns) mask for each slice. Pixels outside it are read
                as zero, even if they are not finite.

        Returns:
            Finite float32 slices, (rows, columns), or (rows, columns, channels) if `channels` > 1.

        Raises:
            ValueError: The scan has no `reader`.
        """
        if self.reader is None:
            raise ValueError("this scan is a header without pixels")
        planes = self.reader(finite=valid_masks is None)
        if valid_masks is not None:
            planes = map(self._apply_valid_mask, planes, valid_masks, strict=False)
        return (convert_channels(plane, self.channels, self.dtype) for plane in planes)

    def _apply_valid_mask(self, plane: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
        plane[~valid_mask] = 0
        require_finite(plane, self.path)
        return plane

    def in_colour(self) -> Scan:
        """Return the scan with all stored channels: slices gain a last axis for colour or alpha."""
        if self.stored_channels == 1:
            return self
        notes = tuple(note for note in self.notes if note not in (LUMA_NOTE, ALPHA_NOTE))
        return replace(self, channels=self.stored_channels, notes=notes)

    @property
    def slices_per_volume(self) -> int:
        """The number of slices in one volume."""
        return self.shape[0] // self.volumes

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The shape of all slices stacked, with a last axis if there are several channels."""
        return self.shape if self.channels == 1 else (*self.shape, self.channels)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes in an array file: (volumes, slices), (slices,) or ()."""
        if self.volumes > 1:
            return self.volumes, self.slices_per_volume
        return (self.shape[0],) if self.shape[0] > 1 else ()

    @property
    def applicable_icc_profile(self) -> bytes | None:
        """The ICC profile, unless it describes other channels, such as the RGB behind a luma."""
        colour_space = b"RGB " if has_colour(self.channels) else b"GRAY"
        return self.icc_profile if (self.icc_profile or b"")[16:20] == colour_space else None

    @property
    def field_mm(self) -> float:
        """The field of view: the length of a slice's longer side."""
        return float(np.multiply(self.shape, self.spacing_mm)[1:].max())

    @property
    def is_contiguous(self) -> bool:
        """Whether there are several slices, spaced closely enough to form a volume."""
        return self.slices_per_volume > 1 and self.spacing_mm[0] <= MAX_CONTIGUOUS_SPACING_MM

    @property
    def positions(self) -> np.ndarray:
        """(slices, 3): the centre of each slice's first pixel, as ImagePositionPatient.

        Every volume has the positions of the first.
        """
        step, slice_count = self.directions[:, 0] * self.spacing_mm[0], self.slices_per_volume
        uniform_positions = self.origin + np.outer(np.arange(slice_count), step)
        volume_positions = (
            uniform_positions
            if self.offsets is None
            else uniform_positions + self.offsets[:slice_count]
        )
        return np.tile(volume_positions, (self.volumes, 1))

    @property
    def centre_mm(self) -> np.ndarray:
        """The LPS position of the centre of a volume, (3,)."""
        size = np.array([self.slices_per_volume, *self.shape[1:]])
        return self.origin + self.directions @ ((size - 1) / 2 * self.spacing_mm)

    @property
    def orthogonal_directions(self) -> np.ndarray:
        """`directions` without tilt: the first column is the slices' unit normal."""
        normal = np.cross(self.directions[:, 2], self.directions[:, 1])
        normal *= np.sign(normal @ self.directions[:, 0]) / np.linalg.norm(normal)
        return np.column_stack([normal, self.directions[:, 1:]])

    @property
    def affine(self) -> np.ndarray:
        """NIfTI's 4 x 4 matrix from (column, row, slice) to RAS mm, on the uniform grid."""
        lps = np.eye(4)
        lps[:3, :3] = (self.directions * self.spacing_mm)[:, ::-1]
        lps[:3, 3] = self.origin
        return LPS_TO_RAS @ lps

    @property
    def unevenness_mm(self) -> float:
        """The largest distance of a slice from the uniform grid; 0 within `MAX_STEP_ERROR`."""
        if self.offsets is None:
            return 0.0
        max_offset_mm = float(np.linalg.norm(self.offsets[: self.slices_per_volume], axis=1).max())
        return max_offset_mm if max_offset_mm > MAX_STEP_ERROR * self.spacing_mm[0] else 0.0

    def is_stored_unscaled(self, dtype: type[np.unsignedinteger]) -> bool:
        """Return whether the source's values are unscaled numbers of an unsigned type.

        Args:
            dtype: The type. If it matches, a result outside its range is overshoot and may be
                clipped.
        """
        if self.units is not None:
            return self.units == "grey" and dtype is np.uint8
        return self.dtype == dtype and not self.rescaled

    def resize_grid(self, rows: int, columns: int) -> Scan:
        """Return the header of the same physical extent on another in-plane grid.

        Args:
            rows: The new number of rows.
            columns: The new number of columns.

        Returns:
            A scan without a `reader`.
        """
        slice_spacing, row_spacing, column_spacing = self.spacing_mm
        spacing = (
            slice_spacing,
            row_spacing * self.shape[1] / rows,
            column_spacing * self.shape[2] / columns,
        )
        # The outer corner stays, so the first pixel's centre moves by half the change in its size.
        shift = self.directions @ np.subtract(spacing, self.spacing_mm) / 2
        return replace(
            self,
            shape=(self.shape[0], rows, columns),
            spacing_mm=spacing,
            origin=self.origin + shift,
            reader=None,
        )


def create_blank_scan(
    shape: tuple[int, int, int],
    spacing_mm: tuple[float, float, float],
    *,
    modality: str | None = None,
    units: Units | None = None,
) -> Scan:
    """Create an axial header, centred in plane, for an image that has no source image.

    Args:
        shape: (slices, rows, columns).
        spacing_mm: The (slice, row, column) spacing.
        modality: DICOM's code, such as "CT" or "MR".
        units: The units of the values, if they are known.

    Returns:
        A float32 scan without a `reader`.
    """
    slice_count, rows, columns = map(int, shape)
    slice_spacing, row_spacing, column_spacing = map(float, spacing_mm)
    return Scan(
        path=Path("<blank>"),
        shape=(slice_count, rows, columns),
        format="blank",
        dtype=np.dtype(np.float32),
        spacing_mm=(slice_spacing, row_spacing, column_spacing),
        modality=modality,
        units=units,
        origin=np.array([(1 - columns) * column_spacing / 2, (1 - rows) * row_spacing / 2, 0.0]),
    )


def describe_tilt(directions: np.ndarray) -> list[str]:
    """Describe the angle between the slices' normal and the direction of the stack.

    Args:
        directions: `Scan.directions`, (3, 3).

    Returns:
        One note, or none below 0.5°.
    """
    degrees = np.degrees(np.arccos(min(1.0, 1 / np.linalg.norm(directions[:, 0]))))
    if degrees < 0.5:
        return []
    return [f"the slices are tilted by {degrees:.1f}° against the stack"]
