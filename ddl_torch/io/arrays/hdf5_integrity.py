"""Checks for the damage on which libhdf5 hangs, crashes or silently returns fill values."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

_HEAP_SIGNATURE = b"GCOL\x01"
# Both headers end in a length at byte 8, and are padded to 16 bytes.
_HEAP_HEADER_SIZE = _OBJECT_HEADER_SIZE = 16


@contextmanager
def open_checked_file(path: Path) -> Iterator[Any]:
    """Open an `h5py.File` that validates variable-length data before libhdf5 parses them.

    External links and virtual datasets cannot be followed through this handle.

    Args:
        path: The HDF5 file.
    """
    import h5py

    with _HeapCheckingFile(path) as raw, h5py.File(raw) as file:
        raw.length_size = file.id.get_create_plist().get_sizes()[1]
        yield file


@contextmanager
def open_checked_dataset(path: Path, name: str) -> Iterator[Any]:
    """Open a dataset as `open_checked_file` does, in the file that its links lead to.

    Args:
        path: The HDF5 file.
        name: The dataset's name in that file.
    """
    import h5py

    with h5py.File(path) as file:
        target_path, target_name = Path(file[name].file.filename), file[name].name
    with open_checked_file(target_path) as file:
        yield file[target_name]


class _HeapCheckingFile(io.FileIO):
    """Validates each global heap collection: libhdf5 loops forever on a zeroed object header."""

    length_size = 8  # bytes

    def readinto(self, buffer: Any) -> int:
        count = super().readinto(buffer)
        if memoryview(buffer)[: len(_HEAP_SIGNATURE)].tobytes() == _HEAP_SIGNATURE:
            position = self.tell()
            self._check_collection(position - count)
            self.seek(position)
        return count

    def _check_collection(self, start: int) -> None:
        offset, end = start + _HEAP_HEADER_SIZE, start + self._read_header(start)[1]
        while offset + _OBJECT_HEADER_SIZE <= end:
            index, size = self._read_header(offset)
            # Index 0 is the free space, whose size includes its header.
            size = _OBJECT_HEADER_SIZE + size + -size % 8 if index else size
            if not _OBJECT_HEADER_SIZE <= size <= end - offset:
                raise ValueError(f"its HDF5 heap is damaged at byte {offset:,}")
            offset += size

    def _read_header(self, offset: int) -> tuple[int, int]:
        """Return the object index and the length in the header at `offset`."""
        self.seek(offset)
        header = self.read(8 + self.length_size)
        return int.from_bytes(header[:2], "little"), int.from_bytes(header[8:], "little")


def check_datatype(datatype: Any) -> None:
    """Raise `ValueError` for a type that h5py or libhdf5 would convert outside their buffers.

    Args:
        datatype: An `h5py.h5t.TypeID`. Its members are checked recursively.
    """
    from h5py import h5t

    type_class = datatype.get_class()
    if type_class == h5t.COMPOUND:
        end, fields = 0, datatype.dtype.fields or {}  # A complex type has none.
        for dtype, offset, *_ in sorted(fields.values(), key=lambda field: field[1]):
            if offset < end:
                raise ValueError("the fields of an HDF5 compound type overlap")
            end = offset + dtype.itemsize
        for index in range(datatype.get_nmembers()):
            check_datatype(datatype.get_member_type(index))
    elif type_class in (h5t.ARRAY, h5t.VLEN):
        # After a two-byte prefix, the encoding has the class and then the kind: 0 is a sequence.
        if type_class == h5t.VLEN and datatype.encode()[3] & 0x0F:
            raise ValueError("an HDF5 variable-length type is of an unknown kind")
        check_datatype(datatype.get_super())
    elif type_class == h5t.FLOAT and datatype.dtype.itemsize > max(4, datatype.get_size()):
        raise ValueError("an HDF5 floating-point type is not IEEE 754")


def check_chunk_index(dataset: Any) -> None:
    """Raise `ValueError` if a chunk index lists chunks that reading would miss or misread.

    Args:
        dataset: An `h5py.Dataset`. One that is not chunked passes.
    """
    from h5py import h5o

    if dataset.chunks is None:
        return
    # Since HDF5 1.10, one unlimited axis gives an index with checksums. `chunk_iter` reports wrong
    # offsets for it unless that axis is the first.
    has_one_inner_unlimited_axis = dataset.maxshape.count(None) == 1 and dataset.maxshape[0]
    if has_one_inner_unlimited_axis and h5o.get_info(dataset.id).hdr.version > 1:
        return
    chunks: list[Any] = []
    dataset.id.chunk_iter(chunks.append)
    if not chunks:
        return
    offsets = [chunk.chunk_offset for chunk in chunks]
    filter_count = dataset.id.get_create_plist().get_nfilters()
    all_filters = (1 << filter_count) - 1
    # A chunk that skips every filter is stored at its full size.
    unfiltered_sizes = [
        chunk.size for chunk in chunks if chunk.filter_mask & all_filters == all_filters
    ]
    full_size = math.prod(dataset.chunks) * dataset.id.get_type().get_size()
    if (
        len(set(offsets)) < len(offsets)
        or not all(_is_chunk_found(dataset, offset) for offset in offsets)
        or (np.array(offsets, np.uint64) >= np.array(dataset.shape, np.uint64)).any()
        or (not dataset.dtype.hasobject and any(size != full_size for size in unfiltered_sizes))
    ):
        raise ValueError(f"the chunk index of {dataset.name} is damaged")


def _is_chunk_found(dataset: Any, offset: tuple[int, ...]) -> bool:
    """Look a chunk up as reading does. h5py refuses the empty buffer only once it has found it."""
    try:
        dataset.id.read_direct_chunk(offset, out=bytearray())
    except ValueError:
        return True
    except OSError, RuntimeError:
        return False
    return False  # The chunk has no bytes.


def list_data_files(dataset: Any) -> list[Path]:
    """List the files that store a dataset's values, starting with its container.

    Args:
        dataset: An `h5py.Dataset`. Its external and virtual source files may not exist.
    """
    container_path = Path(dataset.file.filename)
    names = [source.file_name for source in dataset.virtual_sources()] if dataset.is_virtual else []
    files = [container_path, *(Path(name) for name, _, _ in dataset.external or ())]
    # "." is the same file, and "%b" a pattern for any number of files.
    for source in dict.fromkeys(Path(name) for name in names if name != "." and "%" not in name):
        candidates = [
            container_path.parent / source,
            container_path.parent / source.name,
            source,
        ]  # as libhdf5 searches
        files.append(next((path for path in candidates if path.is_file()), candidates[0]))
    return files
