"""Raw MRI data of any format, as a stream of 2D Cartesian slices."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import require_finite
from ddl_torch.io.metadata import VolumeMetadata
from ddl_torch.io.mri.grid import Grid
from ddl_torch.io.scan import NO_SPACING_NOTE, Scan, create_blank_scan, describe_tilt

_UID_PATTERN = r"(?=.{1,64}$)[0-9]+(\.[0-9]+)+"

# k-space and its reference, each a centred (coil, z, y, x). A 2D slice has one z.
Block = tuple[np.ndarray, np.ndarray | None]
BlockFilter = Callable[[np.ndarray], np.ndarray]


class RawSlice(NamedTuple):
    """One slice. Arrays are complex64, with DC at index n // 2 and zeros where unmeasured.

    Attributes:
        kspace: (coil, y, x) samples of the image.
        reference: (coil, y, x) calibration data, if `kspace` does not include them.
    """

    kspace: np.ndarray
    reference: np.ndarray | None


@dataclass(frozen=True, eq=False)
class RawScan:
    """The header of raw data, whose samples are streamed by `slices()`.

    Attributes:
        header: The shape and geometry of the images to write.
        shape: The k-space shape, (images, coils, y, x).
        noise_covariance: (coils, coils), E[n nᴴ] of one image sample before averaging, or None.
        readout: The readout axis, 0 for y and 1 for x. None if unknown or not in-plane.
        reader: The function that implements `slices()`.
    """

    header: Scan
    shape: tuple[int, int, int, int]
    noise_covariance: np.ndarray | None
    readout: int | None
    reader: Callable[[BlockFilter | None], Iterator[RawSlice]] = field(repr=False)

    @property
    def format(self) -> str:
        """The name of the file format."""
        return self.header.format

    @property
    def notes(self) -> tuple[str, ...]:
        """The reader's messages."""
        return self.header.notes

    @property
    def kept(self) -> tuple[int, int]:
        """The (rows, columns) of the central crop of a reconstruction that `header` describes."""
        return self.header.shape[1:]

    def slices(self, block_filter: BlockFilter | None = None) -> Iterator[RawSlice]:
        """Stream the images' k-space. A 3D scan is held in memory one volume at a time.

        Args:
            block_filter: Maps each finite (coil, z, y, x) block of k-space or of its reference to
                one of the same shape, before any transform mixes its samples.

        Returns:
            An iterator of `shape[0]` slices, one volume after another.
        """
        return self.reader(block_filter)

    def with_spacing(self, voxel_mm: float | tuple[float, float, float]) -> RawScan:
        """Set the spacing of a file that states none. Orientation and position do not change.

        Args:
            voxel_mm: The spacing in mm along (slice, y, x), or one value for all three.

        Returns:
            A copy with the new spacing.

        Raises:
            InputError: The file states its spacing.
        """
        if self.header.spacing_known:
            raise InputError(f"{self.header.path} gives its own spacing; leave out --voxel-mm.")
        slice_spacing, height, width = np.broadcast_to(voxel_mm, 3)
        blank = create_blank_scan(self.header.shape, (slice_spacing, height, width))
        notes = tuple(note for note in self.notes if note != NO_SPACING_NOTE)
        header = replace(
            self.header,
            spacing_mm=blank.spacing_mm,
            spacing_known=True,
            origin=blank.origin,
            notes=notes,
        )
        return replace(self, header=header)


class BlockGeometry(NamedTuple):
    """The positions and orientation of blocks in DICOM patient coordinates.

    Attributes:
        centres: (blocks of one volume, 3) in mm, sorted along the slice normal.
        directions: (3, 3), whose rows are the unit vectors of increasing z, y and x.
    """

    centres: np.ndarray
    directions: np.ndarray

    def compute_normal(self, grid: Grid) -> np.ndarray:
        """Compute DICOM's slice normal, which makes columns, rows and slices right-handed.

        Args:
            grid: The grid that defines the in-plane axes.

        Returns:
            A (3,) unit vector.
        """
        rows, columns = self.directions[list(grid.plane_axes)]
        return np.cross(columns, rows)


def create_raw_scan(
    files: tuple[Path, ...],
    format: str,
    grid: Grid,
    read_blocks: Callable[[], Iterable[Block]],
    *,
    block_count: int,
    coil_count: int,
    notes: Iterable[str],
    volume_count: int = 1,
    volume_metadata: tuple[VolumeMetadata, ...] = (),
    geometry: BlockGeometry | None = None,
    noise_covariance: np.ndarray | None = None,
    subject: str | None = None,
    frame_of_reference_uid: str | None = None,
) -> RawScan:
    """Build a lazy scan from a stream of k-space blocks.

    Args:
        files: Every file that is read, the main one first.
        format: The name of the file format.
        grid: The k-space grid of one block.
        read_blocks: Yields `block_count` blocks for each volume, one volume after another.
        block_count: The number of blocks (2D slices or 3D slabs) in one volume.
        coil_count: The number of receive channels.
        notes: The reader's messages.
        volume_count: The length of the outer axis (echoes, repetitions).
        volume_metadata: One entry for each volume, or none.
        geometry: The blocks' positions and orientation. None marks both as unknown.
        noise_covariance: (coils, coils), E[n nᴴ] of one sample.
        subject: The patient ID.
        frame_of_reference_uid: The DICOM frame of reference that `geometry` refers to.

    Returns:
        The scan, which calls `read_blocks` on each call of `slices()`.
    """
    slice_axis, rows, columns = (grid.axes[axis] for axis in (grid.slice_axis, *grid.plane_axes))
    shape = (
        volume_count * block_count * slice_axis.cropped_size,
        rows.cropped_size,
        columns.cropped_size,
    )
    limits.FILE_COUNT.check(shape[0], files[0])
    spacing = (slice_axis.spacing_mm or 1.0, rows.spacing_mm or 1.0, columns.spacing_mm or 1.0)
    header = create_blank_scan(shape, spacing, modality="MR")
    spacing_known = bool(rows.spacing_mm and columns.spacing_mm)
    notes = [*notes, *grid.create_notes(), *([] if spacing_known else [NO_SPACING_NOTE])]
    if not (subject or "").strip("xX"):  # Siemens anonymises the ID as a string of x
        subject = None
    # The header gives the centre of the field of view, so the origin depends on the spacing.
    position_known = geometry is not None and spacing_known
    # Anonymisers overwrite the UID with letters.
    if not (position_known and re.fullmatch(_UID_PATTERN, frame_of_reference_uid or "")):
        frame_of_reference_uid = None
    slice_step = 1
    if geometry is not None:
        slice_step = (
            1 if geometry.directions[grid.slice_axis] @ geometry.compute_normal(grid) > 0 else -1
        )
        header = _apply_geometry(header, grid, geometry, slice_step, volume_count)
        notes += describe_tilt(header.directions)
    header = replace(
        header,
        path=files[0],
        files=files,
        format=format,
        patient=subject,
        volumes=volume_count,
        volume_metadata=volume_metadata,
        spacing_known=spacing_known,
        orientation_known=geometry is not None,
        position_known=position_known,
        slice_thickness_mm=slice_axis.spacing_mm,
        frame_of_reference_uid=frame_of_reference_uid,
        notes=tuple(notes),
    )

    def split_block(block: np.ndarray, block_filter: BlockFilter | None) -> Iterator[np.ndarray]:
        require_finite(block, files[0])
        if block_filter is not None:
            block = block_filter(block)
        return (np.array(part, order="C") for part in grid.split_into_slices(block)[::slice_step])

    def read_slices(block_filter: BlockFilter | None) -> Iterator[RawSlice]:
        for kspace, reference in read_blocks():
            references = (
                [None] * slice_axis.cropped_size
                if reference is None
                else split_block(reference, block_filter)
            )
            yield from map(RawSlice, split_block(kspace, block_filter), references, strict=False)

    return RawScan(
        header=header,
        shape=(shape[0], coil_count, *grid.shape),
        noise_covariance=noise_covariance,
        readout=grid.plane_axes.index(grid.readout) if grid.readout in grid.plane_axes else None,
        reader=read_slices,
    )


def _apply_geometry(
    header: Scan, grid: Grid, geometry: BlockGeometry, slice_step: int, volume_count: int
) -> Scan:
    slice_spacing, height, width = header.spacing_mm
    slice_direction, y_direction, x_direction = geometry.directions[
        [grid.slice_axis, *grid.plane_axes]
    ]
    normal, depth = geometry.compute_normal(grid), grid.axes[grid.slice_axis].cropped_size
    slice_offsets = np.outer(
        (np.arange(depth) - depth // 2)[::slice_step] * slice_spacing, slice_direction
    )
    # The transform puts the centre of the field of view on pixel n // 2.
    centre_offset = (
        header.shape[1] // 2 * height * y_direction + header.shape[2] // 2 * width * x_direction
    )
    positions = (geometry.centres[:, None] + slice_offsets).reshape(-1, 3) - centre_offset
    stack_direction = normal
    if len(positions) > 1:
        span = positions[-1] - positions[0]
        slice_spacing, stack_direction = (
            float(span @ normal) / (len(positions) - 1),
            span / (span @ normal),
        )
    header = replace(
        header,
        spacing_mm=(slice_spacing, height, width),
        origin=positions[0],
        directions=np.stack([stack_direction, y_direction, x_direction], 1),
    )
    return replace(header, offsets=np.tile(positions, (volume_count, 1)) - header.positions)
