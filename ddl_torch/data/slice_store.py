"""Decoded slices kept on disk, so that memory does not grow with the data set."""

import hashlib
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing import reduction
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.preprocessing.intensity_window import Window

# A slice is empty if too few pixels differ from its median by this fraction of the range.
_MIN_FOREGROUND_FRACTION, _MIN_FOREGROUND_CONTRAST = 0.02, 0.05

Kind = Literal["image", "kspace", "undersampled"]


@dataclass(frozen=True, slots=True)
class Slice:
    """A reference to one clean image in a `SliceStore`.

    Attributes:
        store: The store that holds the pixels.
        offset: The position of the pixels in the store's file, in bytes.
        shape: (H, W); (2, H, W) with a registered guide second; (coils, H, W) for raw k-space.
        field_mm: The field of view in mm.
        scan: The index of its scan within the subject.
        index: Its index among the slices of all volumes (echoes, time frames) of the scan.
        digest: A hash of the source pixels, independent of the file and its name.
        kind: Whether it is an image, or fully sampled or undersampled k-space.
        origin: For `cbct_sr`, the classification of its scan.
        levels: For `cbct_sr`, the number of the file's grey levels that span 0 to 1.
        volume_length: The slice count of one volume, if the scan has several.
    """

    store: SliceStore
    offset: int
    shape: tuple[int, ...]
    field_mm: float
    scan: int
    index: int
    digest: str
    kind: Kind = "image"
    origin: str = ""
    levels: float | None = None
    volume_length: int | None = None

    @property
    def volume(self) -> int:
        """The index of its volume within the scan."""
        return self.index // self.volume_length if self.volume_length else 0

    @property
    def index_in_volume(self) -> int:
        """Its index within its volume."""
        return self.index % self.volume_length if self.volume_length else self.index

    def load_pixels(self) -> np.ndarray:
        """Return the pixels as a read-only memory map, so that a crop reads only its part."""
        dtype = np.float32 if self.kind == "image" else np.complex64
        with open(self.store.descriptor, "rb", buffering=0, closefd=False) as file:
            return np.memmap(file, dtype, "r", self.offset, self.shape)


@dataclass
class Subject:
    """The slices of one patient or object.

    Attributes:
        name: The name from the paths or headers. It may identify a patient.
        slices: The non-empty slices of all scans.
        pseudonym: The only identifier that reports contain.
        paths: The path of each scan.
        files: Every file that was read for the scans.
    """

    name: str
    slices: list[Slice]
    pseudonym: str = ""
    paths: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)

    def split_by_origin(self) -> list[Subject]:
        """Return one copy for each origin of its slices, since origins are scored separately."""
        origins = dict.fromkeys(slice_record.origin for slice_record in self.slices)
        return [replace(self, slices=[p for p in self.slices if p.origin == o]) for o in origins]


class SliceStore:
    """An unlinked temporary file of windowed slices, which not even SIGKILL leaves behind.

    Pickling it for a data-loader worker passes on the file descriptor.
    """

    def __init__(self) -> None:
        with _report_temporary_file_errors(), tempfile.TemporaryFile(prefix="ddl-slices-") as file:
            self._take_descriptor(os.dup(file.fileno()))
        self.empty_slice_count = 0

    def _take_descriptor(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)

    def __getstate__(self) -> tuple[Any, int]:
        return reduction.DupFd(self.descriptor), self.empty_slice_count

    def __setstate__(self, state: tuple[Any, int]) -> None:
        duplicate, self.empty_slice_count = state
        self._take_descriptor(duplicate.detach())

    def add_scan(
        self,
        images: Iterable[np.ndarray],
        window: Window,
        field_mm: float,
        scan_index: int = 0,
        guides: Iterator[np.ndarray] | None = None,
    ) -> list[Slice]:
        """Window and store the non-empty slices of one scan.

        Args:
            images: The slices in the scan's units, each (H, W).
            window: The scan's intensity window.
            field_mm: The field of view in mm.
            scan_index: The index of the scan within its subject.
            guides: One windowed guide for each of `images`, (H, W).

        Returns:
            The stored slices.
        """
        slices = []
        for index, raw in enumerate(images):
            image = np.ascontiguousarray(window.apply_clamped(raw), np.float32)
            stored = np.stack([image, next(guides)], dtype=np.float32) if guides else image
            slices += self.add_slice(
                stored, image, raw.astype(np.float32), field_mm, scan_index, index
            )
        return slices

    def add_slice(
        self,
        stored: np.ndarray,
        image: np.ndarray,
        raw: np.ndarray,
        field_mm: float,
        scan_index: int,
        slice_index: int,
        kind: Kind = "image",
    ) -> list[Slice]:
        """Append one slice to the file, unless it is empty.

        Args:
            stored: The array to write: float32 for an image, complex64 for k-space.
            image: The windowed (H, W) image that is tested for emptiness.
            raw: The source values from which the digest is computed.
            field_mm: The field of view in mm.
            scan_index: The index of the scan within its subject.
            slice_index: The index of the slice within its scan.
            kind: What `stored` holds.

        Returns:
            A list of the stored slice, or an empty list.

        Raises:
            InputError: The temporary file cannot be written.
        """
        if (
            np.mean(np.abs(image - np.median(image[::4, ::4])) > _MIN_FOREGROUND_CONTRAST)
            < _MIN_FOREGROUND_FRACTION
        ):
            self.empty_slice_count += 1
            return []
        digest = hashlib.sha256(raw.tobytes()).hexdigest()[:16]
        with _report_temporary_file_errors(), open(self.descriptor, "ab", closefd=False) as stream:
            offset = stream.tell()
            stream.write(stored.tobytes())
        return [Slice(self, offset, stored.shape, field_mm, scan_index, slice_index, digest, kind)]


@contextmanager
def _report_temporary_file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{tempfile.tempdir or 'TMPDIR'} cannot hold the decoded slices ({error.strerror}); "
            "set TMPDIR to a directory with room for 4 bytes a pixel."
        ) from error
