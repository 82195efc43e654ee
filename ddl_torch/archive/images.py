"""Detection of image files, the location of their pixel data, and their grouping into stacks."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import generate_frames

from ddl_torch._utils.console import track_progress
from ddl_torch.archive.format.index import MAX_SLAB_VOXELS, SAMPLE_TYPES
from ddl_torch.archive.listing import ListingEntry
from ddl_torch.errors import InputError
from ddl_torch.io.dicom.frames import (
    Frame,
    parse_frames,
    read_dataset,
    read_padding_values,
    read_stored_planes,
)
from ddl_torch.io.dicom.series import assemble_scans
from ddl_torch.io.files.opening import (
    NotAScanError,
    Source,
    get_suffix,
    read_raw_planes,
    report_read_errors,
)
from ddl_torch.io.image.discovery import is_dicom

_NIFTI_SUFFIXES = ".nii", ".nii.gz"
_LABEL_INTENTS = 1002, 1003, 2002  # NIFTI_INTENT_LABEL, _NEURONAME and _NODE_INDEX
_MAX_HEADER_BYTES = 1 << 26
_MIN_SAMPLE_VALUE, _MAX_SAMPLE_VALUE = -(1 << 15), (1 << 16) - 1


@dataclass(frozen=True)
class ImageFile:
    """A DICOM or NIfTI file of greyscale slices.

    Attributes:
        entry: The file's listing entry.
        shape: (planes, rows, columns).
        dtype: The stored sample type, with its byte order.
        offset: The byte offset of the pixel data, after any gzip decompression.
        compressed: Whether the file is gzipped or has a compressed transfer syntax.
        scalings: The rescale slope and intercept of each plane.
        frames: The DICOM frames. Empty for NIfTI.
        padding: The declared padding value, or None.
        lossless_reason: Why the file must be stored losslessly, or None.
        has_negative_zeros: Whether it holds -0.0, which only a lossy archive may store as an
            integer.
    """

    entry: ListingEntry
    shape: tuple[int, int, int]
    dtype: np.dtype
    offset: int
    compressed: bool
    scalings: list[tuple[float, float]]
    frames: tuple[Frame, ...] = ()
    padding: int | None = None
    lossless_reason: str | None = None
    has_negative_zeros: bool = False

    @property
    def pixel_bytes(self) -> int:
        """The uncompressed size of the pixel data."""
        return math.prod(self.shape) * self.dtype.itemsize

    def read_planes(self, *, raw: bool) -> Iterator[np.ndarray]:
        """Read the stored values, one plane at a time.

        Args:
            raw: Whether to return DICOM samples exactly as they are in the file, including the bits
                above BitsStored. It needs an uncompressed transfer syntax.

        Yields:
            Planes, (rows, columns), without rescaling.
        """
        with report_read_errors(self.entry.path):
            file = self.entry.path.open("rb")
        with file, closing(self._iterate_planes(file, raw)) as planes:
            while True:
                with report_read_errors(self.entry.path):
                    if (plane := next(planes, None)) is None:
                        return
                yield plane

    def _iterate_planes(self, file: IO[bytes], raw: bool) -> Generator[np.ndarray]:
        if not self.frames:
            from ddl_torch.io.image.nifti import wrap_gzip

            with wrap_gzip(file, self.entry.path) as data:
                data.seek(self.offset)
                yield from read_raw_planes(data, self.shape, self.dtype)
                data.read(1)  # gzip tests its checksum only on reaching the end
        elif raw:
            file.seek(self.offset)
            yield from read_raw_planes(file, self.shape, self.dtype)
        else:
            planes = read_stored_planes(self.frames, file)[1]
            for plane, _ in zip(planes, self.frames, strict=True):
                if not np.array_equal(plane, plane.astype(self.dtype).reshape(self.shape[1:])):
                    raise ValueError("its pixel values do not fit the data type in its header")
                yield plane

    def has_undeclared_data(self) -> bool:
        """Return whether a DICOM file has more frames or bits than its header declares."""
        if not self.frames:
            return False
        with report_read_errors(self.entry.path):
            dataset = dcmread(self.entry.path, defer_size=1 << 16)
            if dataset.file_meta.TransferSyntaxUID.is_encapsulated:
                frame_count = len(self.frames)
                return (
                    sum(1 for _ in generate_frames(dataset.PixelData, number_of_frames=frame_count))
                    > frame_count
                )
            element: Any = dataset.get_item("PixelData", keep_deferred=True)
            if element.length > self.pixel_bytes + 1:
                return True
        pairs = zip(
            self.read_planes(raw=not self.compressed), self.read_planes(raw=False), strict=True
        )
        return not all(np.array_equal(*pair) for pair in pairs)


@dataclass(frozen=True)
class SliceStack:
    """The files of one volume.

    Attributes:
        images: The files, in slice order.
        copy_id: A key that distinguishes copies of one series.
    """

    images: list[ImageFile]
    copy_id: str = ""

    @property
    def shape(self) -> tuple[int, int, int]:
        """(planes, rows, columns)."""
        return sum(image.shape[0] for image in self.images), *self.images[0].shape[1:]

    @property
    def pixel_bytes(self) -> int:
        """The uncompressed size of the pixel data."""
        return sum(image.pixel_bytes for image in self.images)

    @property
    def label(self) -> str:
        """The file name, or the series and its directory, for messages."""
        first = self.images[0]
        if len(self.images) == 1:
            return first.entry.name
        directory = first.entry.name.rpartition("/")[0]
        return first.frames[0].label + (f" in {directory}" if directory else "")

    def read_planes(self, *, raw: bool) -> Iterator[np.ndarray]:
        """Read the stored values of all files, one plane at a time.

        Args:
            raw: As in `ImageFile.read_planes`.

        Yields:
            Planes, (rows, columns), in slice order.
        """
        for image in self.images:
            yield from image.read_planes(raw=raw)


def find_stacks(files: list[ListingEntry]) -> list[SliceStack]:
    """Find the supported image files, and group them into stacks.

    Args:
        files: The files to inspect. Those that cannot be parsed are ignored.

    Returns:
        The stacks, ordered by the index of their first file in `files`.
    """
    stacks, series = [], defaultdict(list)
    for entry in track_progress(files, "reading headers"):
        # A file that cannot be parsed is stored as plain bytes.
        with suppress(InputError, NotAScanError), report_read_errors(entry.path):
            image = _parse_image_file(entry)
            if image and len(image.frames) == 1:
                series[image.frames[0].series.uid].append(image)
            elif image:
                stacks.append(SliceStack([image]))
    for images in series.values():
        for directory, slices in _split_series_copies(images).items():
            stacks += _assemble_stacks(slices, directory)
    index_by_name = {entry.name: index for index, entry in enumerate(files)}
    return sorted(stacks, key=lambda stack: index_by_name[stack.images[0].entry.name])


def _split_series_copies(series: list[ImageFile]) -> dict[str, dict[Path, ImageFile]]:
    """Split a series by directory if a slice is in several, to separate a scan from its excerpt."""
    images_by_directory, directories_by_instance = (
        defaultdict[str, dict[Path, ImageFile]](dict),
        defaultdict(set),
    )
    for image in series:
        images_by_directory[directory := image.entry.name.rpartition("/")[0]][image.entry.path] = (
            image
        )
        directories_by_instance[image.frames[0].sop_instance].add(directory)
    is_repeated = any(len(directories) > 1 for directories in directories_by_instance.values())
    return (
        images_by_directory if is_repeated else {"": {image.entry.path: image for image in series}}
    )


def _assemble_stacks(slices: dict[Path, ImageFile], directory: str) -> Iterator[SliceStack]:
    while slices:  # each pass skips scouts and duplicates
        with np.errstate(all="ignore"):
            scans, _ = assemble_scans([image.frames[0] for image in slices.values()])
        copy_id = f"{directory} {len(slices)}"
        for scan in scans:
            yield SliceStack([slices.pop(frame.source.file) for frame in scan.frames], copy_id)


def is_dicom_or_nifti(entry: ListingEntry) -> bool:
    """Detect a NIfTI file by its suffix, or a DICOM file by its content.

    Args:
        entry: The file to inspect.

    Returns:
        True for either format.
    """
    with report_read_errors(entry.path), entry.path.open("rb") as file:
        return get_suffix(entry.path) in _NIFTI_SUFFIXES or is_dicom(file, "")


def _parse_image_file(entry: ListingEntry) -> ImageFile | None:
    with entry.path.open("rb") as file:
        if get_suffix(entry.path) in _NIFTI_SUFFIXES:
            image = _parse_nifti(entry, file)
        elif is_dicom(file, ""):
            image = _parse_dicom(entry, file)
        else:
            return None
    is_supported = (
        image.dtype.str in SAMPLE_TYPES
        and min(image.shape) > 0
        and image.shape[1] * image.shape[2] <= MAX_SLAB_VOXELS
        and image.offset <= _MAX_HEADER_BYTES
        and (image.compressed or image.offset + image.pixel_bytes <= entry.size)
    )
    if not is_supported:
        return None
    return _filter_16_bit_values(image) if image.dtype.itemsize > 2 else image


def _filter_16_bit_values(image: ImageFile) -> ImageFile | None:
    """Return `image` if all its values are 16-bit integers, as in CT converted to 32 bits."""
    for plane in image.read_planes(raw=True):
        if not (
            _MIN_SAMPLE_VALUE <= plane.min() <= plane.max() <= _MAX_SAMPLE_VALUE
            and (plane % 1 == 0).all()
        ):
            return None
        if np.signbit(plane[plane == 0]).any():
            image = replace(image, has_negative_zeros=True)
    return image


def _parse_nifti(entry: ListingEntry, file: IO[bytes]) -> ImageFile:
    from ddl_torch.io.image.nifti import parse_header, wrap_gzip

    with wrap_gzip(file, entry.path) as data:
        header = parse_header(data)
    columns, rows, *outer_shape = header.get_data_shape()
    plane_count = math.prod(outer_shape)
    slope, intercept = header.get_slope_inter()
    if plane_count > entry.size:
        raise NotAScanError
    has_label_intent = int(header["intent_code"]) in _LABEL_INTENTS
    return ImageFile(
        entry,
        shape=(plane_count, rows, columns),
        dtype=header.get_data_dtype(),
        offset=header.get_data_offset(),
        compressed=get_suffix(entry.path) == ".nii.gz",
        scalings=[(slope or 1.0, intercept or 0.0)] * plane_count,
        lossless_reason="label maps, by their declared intent" if has_label_intent else None,
    )


def _parse_dicom(entry: ListingEntry, file: IO[bytes]) -> ImageFile:
    dataset = read_dataset(file)
    syntax, position = dataset.file_meta.TransferSyntaxUID, file.tell()
    if (
        dataset.get("BitsAllocated") not in (8, 16)
        or not dataset.PhotometricInterpretation.startswith("MONOCHROME")
        or 8 * int(dataset.get("NumberOfFrames") or 1) > entry.size
    ):
        raise NotAScanError
    frames = parse_frames(Source(entry.path), dataset)
    return ImageFile(
        entry,
        shape=(len(frames), *frames[0].series.size),
        dtype=frames[0].series.dtype.newbyteorder("<" if syntax.is_little_endian else ">"),
        offset=position + (8 if syntax.is_implicit_VR else 12),
        compressed=syntax.is_compressed or syntax.is_deflated,
        scalings=[(frame.slope, frame.intercept) for frame in frames],
        frames=tuple(frames),
        padding=next(iter(read_padding_values(dataset)), None),
        lossless_reason=_find_lossless_reason(dataset, frames),
    )


def _find_lossless_reason(dataset: Dataset, frames: list[Frame]) -> str | None:
    first, syntax = frames[0], dataset.file_meta.TransferSyntaxUID
    if first.series.is_scout:
        return "scouts"
    is_capture = dataset.get("SOPClassUID") == uid.SecondaryCaptureImageStorage
    is_scan = first.series.modality in ("CT", "MR") and not is_capture
    if not is_scan and not first.position and len(frames) == 1:
        return "single images, such as radiographs"
    may_be_lossy = syntax.is_compressed and "Lossless" not in syntax.name
    if "Lossy" in syntax.name or (first.lossy_history and may_be_lossy):
        return "files that are already lossy"
    if (
        "ModalityLUTSequence" in dataset
        or len(set(read_padding_values(dataset))) > 1
        or not all(frame.slope for frame in frames)
        or not (syntax.is_little_endian or dataset.BitsAllocated == 16)
    ):
        return "files whose grey values have an unusual encoding"
    return None
