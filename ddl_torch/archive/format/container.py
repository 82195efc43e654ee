"""The archive file: a header, blocks, the index and a trailer. A checksum covers every byte."""

import hashlib
import lzma
import os
import struct
from typing import IO

from ddl_torch.archive.errors import CorruptArchiveError
from ddl_torch.archive.format.index import Block, Index, parse_index
from ddl_torch.errors import InputError

FORMAT_VERSION = 1
MAX_INDEX_BYTES = 1 << 28

_MAGIC, _UNFINISHED_MAGIC = b"\x89DDLA\r\n\x1a", b"\x89DDL-tmp"
_HEADER = struct.Struct("<8sI")  # magic, version
_TRAILER = struct.Struct("<Q32s8s")  # the index's length, SHA-256 of version and index, magic
_XZ_MEMORY_LIMIT = 1 << 27


class ContainerWriter:
    """Write the blocks and index of an archive, which is flagged unfinished until `mark_complete`.

    Args:
        file: An empty, seekable binary file. The header is written at once.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        file.write(_HEADER.pack(_UNFINISHED_MAGIC, FORMAT_VERSION))

    def append_block(self, data: bytes) -> Block:
        """Append a block to the file.

        Args:
            data: The block's bytes.

        Returns:
            Its offset, length and SHA-256.
        """
        block = Block(self._file.tell(), len(data), hashlib.sha256(data).hexdigest())
        self._file.write(data)
        return block

    def write_index(self, index: Index) -> None:
        """Append the compressed index and the trailer, and flush them to disk.

        Args:
            index: The index of all appended blocks.

        Raises:
            InputError: If its JSON exceeds `MAX_INDEX_BYTES`.
        """
        text = index.to_json()
        if len(text) > MAX_INDEX_BYTES:
            raise InputError(
                f"The index of {len(index.files)} files exceeds {MAX_INDEX_BYTES} bytes; "
                "pack the subdirectories separately."
            )
        compressed_index = lzma.compress(text)
        self._file.write(
            compressed_index
            + _TRAILER.pack(len(compressed_index), _compute_index_digest(compressed_index), _MAGIC)
        )
        self._sync_to_disk()

    def mark_complete(self) -> None:
        """Replace the magic number of an unfinished archive with the final one."""
        self._file.seek(0)
        self._file.write(_MAGIC)
        self._sync_to_disk()

    def _sync_to_disk(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())


def read_index(file: IO[bytes], *, is_complete: bool = True) -> Index:
    """Read and validate the header, trailer and index of an archive.

    Args:
        file: A seekable binary file.
        is_complete: Whether to expect the final magic number. False is for verification while
            packing.

    Returns:
        The index, whose blocks cover the file without gaps.

    Raises:
        CorruptArchiveError: If the archive is corrupt.
        InputError: If the file is not an archive, is unfinished or has an unsupported version.
    """
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    magic, version = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
    file.seek(max(0, file_size - _TRAILER.size))
    index_length, digest, trailer_magic = _TRAILER.unpack(file.read().rjust(_TRAILER.size))
    if magic == _UNFINISHED_MAGIC and is_complete:
        raise InputError("its packing never finished; delete it and pack again.")
    if magic != (_MAGIC if is_complete else _UNFINISHED_MAGIC):
        if trailer_magic == _MAGIC:
            raise CorruptArchiveError("its magic number is corrupt")
        raise InputError("not a ddl archive.")
    index_offset = file_size - _TRAILER.size - index_length
    if trailer_magic != _MAGIC or index_offset < _HEADER.size or index_length > MAX_INDEX_BYTES:
        raise CorruptArchiveError("its trailer is truncated or corrupt")
    file.seek(index_offset)
    if _compute_index_digest(compressed_index := file.read(index_length), version) != digest:
        raise CorruptArchiveError("its header or index fails its checksum")
    if version != FORMAT_VERSION:
        raise InputError(f"archive format {version} needs a newer ddl-torch.")
    index = parse_index(decompress_xz(compressed_index, MAX_INDEX_BYTES))
    block_ends = [_HEADER.size]
    for block in index.list_blocks():
        if block.offset != block_ends[-1] or block.length <= 0:
            break
        block_ends.append(block.offset + block.length)
    if block_ends[-1] != index_offset or len(block_ends) <= len(index.list_blocks()):
        raise CorruptArchiveError("bytes have been added or removed")
    return index


def read_block(file: IO[bytes], block: Block) -> bytes:
    """Read a block, and verify its checksum.

    Args:
        file: The archive, open for binary reading.
        block: The block's location and SHA-256.

    Returns:
        The block's bytes.

    Raises:
        CorruptArchiveError: If the checksum differs.
    """
    file.seek(block.offset)
    data = file.read(block.length)
    if hashlib.sha256(data).hexdigest() != block.sha256:
        raise CorruptArchiveError(f"the block at byte {block.offset} fails its checksum")
    return data


def decompress_xz(data: bytes, max_bytes: int) -> bytes:
    """Decompress an xz stream with bounded memory.

    Args:
        data: The xz stream.
        max_bytes: The maximum decompressed size.

    Returns:
        The decompressed bytes.

    Raises:
        CorruptArchiveError: If the stream is malformed, truncated or exceeds `max_bytes`.
    """
    decompressor = lzma.LZMADecompressor(lzma.FORMAT_XZ, _XZ_MEMORY_LIMIT)
    try:
        decompressed_data = decompressor.decompress(data, max_bytes + 1)
    except lzma.LZMAError as error:
        raise CorruptArchiveError(f"an xz stream is malformed: {error}") from None
    if len(decompressed_data) > max_bytes or not decompressor.eof:
        raise CorruptArchiveError("an xz stream has the wrong length")
    return decompressed_data


def _compute_index_digest(compressed_index: bytes, version: int = FORMAT_VERSION) -> bytes:
    return hashlib.sha256(_HEADER.pack(_MAGIC, version) + compressed_index).digest()
