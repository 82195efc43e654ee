"""The index of an archive, and its validation. The fields are part of the file format."""

import json
from dataclasses import dataclass, field, fields
from pathlib import PurePath
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np

from ddl_torch.archive.errors import CorruptArchiveError
from ddl_torch.io.files import limits

MAX_CHUNK_BYTES = 1 << 23
MAX_SLAB_VOXELS = 1 << 25
SAMPLE_TYPES = {"|i1", "|u1"} | {
    order + kind for order in "<>" for kind in ("i2", "u2", "i4", "u4", "f4", "f8")
}


class Block(NamedTuple):
    """A checksummed byte range of the archive file.

    Attributes:
        offset: The position of its first byte.
        length: Its size in bytes.
        sha256: Its hexadecimal digest.
    """

    offset: int
    length: int
    sha256: str


class Chunk(NamedTuple):
    """A segment of the stream of all non-pixel bytes.

    Attributes:
        block: An xz stream, or uncompressed bytes if its length equals `size`.
        size: The uncompressed size in bytes.
    """

    block: Block
    size: int


class Slab(NamedTuple):
    """An independently encoded segment of the stream of planes.

    Attributes:
        block: The encoded data.
        planes: The number of planes.
        rows: The height of each plane.
        columns: The width of each plane.
    """

    block: Block
    planes: int
    rows: int
    columns: int


class Folder(NamedTuple):
    """A directory in the archive.

    Attributes:
        name: The relative path, with "/" as the separator.
        mode: Permission bits.
        modified_ns: Modification time, in nanoseconds since the epoch.
    """

    name: str
    mode: int
    modified_ns: int


class File(NamedTuple):
    """A file in the archive, assembled from the byte stream and the plane stream in index order.

    Attributes:
        name: The relative path, with "/" as the separator.
        mode: Permission bits.
        modified_ns: Modification time, in nanoseconds since the epoch.
        sha256: The digest of the original file, or "" if lossy packing has changed it.
        head: The number of bytes before the pixel data.
        tail: The number of bytes after the pixel data.
        planes: The number of planes.
        rows: The height of each plane.
        columns: The width of each plane.
        sample_type: The NumPy type string with which the planes are written.
        gzip: Whether the assembled file is gzipped on extraction.
    """

    name: str
    mode: int
    modified_ns: int
    sha256: str
    head: int
    tail: int = 0
    planes: int = 0
    rows: int = 0
    columns: int = 0
    sample_type: str = "|u1"
    gzip: bool = False

    @property
    def size(self) -> int:
        """The size in bytes, before any gzip compression."""
        voxel_count = self.planes * self.rows * self.columns
        return self.head + voxel_count * np.dtype(self.sample_type).itemsize + self.tail


class Model(NamedTuple):
    """The VDSR network that upscales downscaled slabs.

    Attributes:
        block: Its float16 weights.
        depth: The number of convolutional layers.
        width: The number of feature channels.
        detail_gain: `VdsrSettings.detail_gain`.
        cg_steps: The number of conjugate-gradient iterations for data consistency.
    """

    block: Block
    depth: int
    width: int
    detail_gain: float
    cg_steps: int


@dataclass
class Index:
    """The table of contents of an archive.

    Attributes:
        written_by: The version of ddl-torch that wrote it.
        quality: The quality setting, such as "--psnr 40", or "lossless".
        folders: The directories, each after its parent.
        files: The files, in stream order.
        chunks: The stream of non-pixel bytes.
        slabs: The stream of planes.
        models: The upscaling network, if any. At most one.
    """

    written_by: str
    quality: str
    folders: list[Folder] = field(default_factory=list)
    files: list[File] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    slabs: list[Slab] = field(default_factory=list)
    models: list[Model] = field(default_factory=list)

    def list_blocks(self) -> list[Block]:
        """Return all blocks in file order: slabs, chunks, then models."""
        records: list[Slab | Chunk | Model] = [*self.slabs, *self.chunks, *self.models]
        return [record.block for record in records]

    def to_json(self) -> bytes:
        """Serialise the index as compact JSON, with each row as a list."""
        return json.dumps(vars(self), separators=(",", ":")).encode()


def parse_index(text: bytes) -> Index:
    """Parse and validate an index.

    Args:
        text: The decompressed JSON.

    Returns:
        The index, with safe names and consistent sizes.

    Raises:
        CorruptArchiveError: If it is malformed, inconsistent or holds an unsafe name.
    """
    # Bound the row count before parsing: a parsed row needs many times the memory of its JSON.
    limits.FILE_COUNT.check(text.count(b"["), "its index")
    try:
        stored = json.loads(text)
        index = Index(
            *(
                _convert_json_value(stored[index_field.name], index_field.type)
                for index_field in fields(Index)
            )
        )
    except TypeError, KeyError, RecursionError, ValueError:
        raise CorruptArchiveError("its index is malformed") from None
    _validate_names(index)
    voxel_count = sum(file.planes * file.rows * file.columns for file in index.files)
    limits.STREAMED_BYTES.check(
        voxel_count + sum(chunk.size for chunk in index.chunks), "its index"
    )
    if not _is_consistent(index):
        raise CorruptArchiveError("its index has inconsistent sizes or fields")
    return index


_ROW_TYPES = {
    row: list(get_type_hints(row).values()) for row in (Block, Chunk, Slab, Folder, File, Model)
}


def _convert_json_value(value: Any, expected_type: Any) -> Any:
    if type(value) is list and expected_type in _ROW_TYPES:
        return expected_type(
            *(
                _convert_json_value(*pair)
                for pair in zip(value, _ROW_TYPES[expected_type], strict=True)
            )
        )
    if type(value) is list and get_origin(expected_type) is list:
        return [_convert_json_value(item, *get_args(expected_type)) for item in value]
    if type(value) is not expected_type or (expected_type is int and abs(value) >> 63):
        raise TypeError
    return value


def _validate_names(index: Index) -> None:
    """Require each name to be unique, and a direct child of a directory listed earlier."""
    directories, seen_names = {""}, set()
    entries: list[Folder | File] = [*index.folders, *index.files]
    for entry in entries:
        parent, _, base_name = entry.name.rpartition("/")
        # On Windows, PurePath also finds the drives and backslashes.
        is_safe = (
            base_name not in ("", "..")
            and PurePath(base_name).name == base_name
            and "\0" not in base_name
        )
        if (
            not is_safe
            or parent not in directories
            or entry.name in seen_names
            or entry.name[0] == "/"
        ):
            raise CorruptArchiveError(f"its index holds the unsafe name {entry.name[:200]!r}")
        seen_names.add(entry.name)
        if isinstance(entry, Folder):
            directories.add(entry.name)


def _is_consistent(index: Index) -> bool:
    files, slabs = index.files, index.slabs
    return (
        all(min(f.head, f.tail, f.planes) >= 0 and f.sample_type in SAMPLE_TYPES for f in files)
        and not any(f.gzip and f.sha256 for f in files)
        and all(0 < chunk.size <= MAX_CHUNK_BYTES for chunk in index.chunks)
        and all(min(s[1:]) > 0 and s.planes * s.rows * s.columns <= MAX_SLAB_VOXELS for s in slabs)
        and sum(f.head + f.tail for f in files) == sum(chunk.size for chunk in index.chunks)
        and _count_plane_runs(files) == _count_plane_runs(slabs)
        and len(index.models) <= 1
    )


def _count_plane_runs(records: list[File] | list[Slab]) -> list[list[int]]:
    """Run-length encode the plane sizes, as [rows, columns, count] for each run."""
    runs: list[list[int]] = []
    for record in records:
        if runs and runs[-1][:2] == [record.rows, record.columns]:
            runs[-1][2] += record.planes
        elif record.planes:
            runs.append([record.rows, record.columns, record.planes])
    return runs
