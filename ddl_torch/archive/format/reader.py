"""Streaming decoder for the files of an archive."""

import hashlib
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from itertools import accumulate, chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from ddl_torch._utils.console import show_progress_bar
from ddl_torch.archive.codecs import slab
from ddl_torch.archive.errors import CorruptArchiveError
from ddl_torch.archive.format import container
from ddl_torch.archive.format.index import Block, Chunk, File, Index, Slab
from ddl_torch.archive.workers import run_jobs
from ddl_torch.errors import InputError, prefix_errors_with_path
from ddl_torch.io.files.opening import require_existing_path

FilePart = bytes | np.ndarray


class _BlockStream:
    """A sequence of bytes or planes that is partitioned both into blocks and into files."""

    def __init__(self, block_lengths: Iterable[int], file_lengths: dict[str, int]) -> None:
        self._starts = [0, *accumulate(block_lengths)]
        ends = accumulate(file_lengths.values())
        self._spans = {
            name: (end - count, end)
            for (name, count), end in zip(file_lengths.items(), ends, strict=True)
        }

    def get_block_range(self, file: File) -> range:
        start, end = self._spans[file.name]
        first, last = (bisect_right(self._starts, position) - 1 for position in (start, end - 1))
        return range(first, last + 1) if end > start else range(0)

    def create_reader(
        self, files: list[File], create_job: Callable[[int], Callable[[], Any]]
    ) -> Callable[[File, int, int], Iterator[Any]]:
        """Return a function of (file, offset, count) that yields those items of the file.

        Calls must be in stream order.
        """
        block_indices = sorted(
            {block_index for file in files for block_index in self.get_block_range(file)}
        )
        decoded = zip(block_indices, run_jobs(map(create_job, block_indices)), strict=True)
        block_index, items = -1, b""

        def read_items(file: File, offset: int, count: int) -> Iterator[Any]:
            nonlocal block_index, items
            position = self._spans[file.name][0] + offset
            while count:
                while position >= self._starts[block_index + 1]:
                    block_index, items = next(decoded)
                first = position - self._starts[block_index]
                yield (segment := items[first : first + count])
                position, count = position + len(segment), count - len(segment)

        return read_items


class ArchiveReader:
    """Decode the files of an open archive.

    Args:
        file: The archive, open for binary reading.
        index: Its validated index.
    """

    def __init__(self, file: IO[bytes], index: Index) -> None:
        self._file, self.index = file, index
        self._byte_stream = _BlockStream(
            (chunk.size for chunk in index.chunks), {f.name: f.head + f.tail for f in index.files}
        )
        self._plane_stream = _BlockStream(
            (record.planes for record in index.slabs), {f.name: f.planes for f in index.files}
        )

    def read_files(
        self, files: list[File], progress_label: str
    ) -> Iterator[tuple[File, Iterator[FilePart]]]:
        """Decode files on a thread pool.

        Args:
            files: The files to decode, in index order.
            progress_label: The text of the progress bar.

        Yields:
            Each file, and an iterator over its byte strings and planes. Exhaust each iterator
            before the next: doing so verifies the file's SHA-256.
        """
        read_bytes = self._byte_stream.create_reader(
            files, lambda n: self._create_chunk_job(self.index.chunks[n])
        )
        read_planes = self._plane_stream.create_reader(
            files, lambda n: self._create_slab_job(self.index.slabs[n])
        )
        with show_progress_bar(progress_label, sum(file.size for file in files)) as advance:
            for file in files:
                planes = chain.from_iterable(read_planes(file, 0, file.planes))
                parts = chain(
                    read_bytes(file, 0, file.head),
                    (plane.astype(file.sample_type, order="C") for plane in planes),
                    read_bytes(file, file.head, file.tail),
                )
                yield file, _verify_parts(file, parts, advance)

    def find_damaged_files(self, files: list[File]) -> list[File]:
        """Test block checksums, without decoding.

        Args:
            files: The files to test.

        Returns:
            Those that depend on a block that is unreadable or fails its checksum.
        """
        has_valid_checksum = cache(self._has_valid_checksum)

        def iterate_required_blocks(file: File) -> Iterator[Block]:
            yield from (self.index.chunks[n].block for n in self._byte_stream.get_block_range(file))
            yield from (self.index.slabs[n].block for n in self._plane_stream.get_block_range(file))
            if file.planes and not file.sha256:
                yield from (model.block for model in self.index.models)

        return [
            file
            for file in files
            if not all(map(has_valid_checksum, iterate_required_blocks(file)))
        ]

    def _has_valid_checksum(self, block: Block) -> bool:
        try:
            container.read_block(self._file, block)
        except CorruptArchiveError, OSError:
            return False
        return True

    def _create_chunk_job(self, chunk: Chunk) -> Callable[[], bytes]:
        return partial(_decompress_chunk, container.read_block(self._file, chunk.block), chunk.size)

    def _create_slab_job(self, record: Slab) -> Callable[[], np.ndarray]:
        data = container.read_block(self._file, record.block)
        return partial(
            slab.decode_slab, data, record[1:], self._upscaler if self.index.models else None
        )

    @cached_property
    def _upscaler(self) -> slab.Upscaler | None:
        from ddl_torch.archive.codecs import downscaling  # imports torch

        (model,) = self.index.models
        if not self._has_valid_checksum(model.block):
            return None
        return downscaling.build_upscaler(container.read_block(self._file, model.block), *model[1:])


def _decompress_chunk(data: bytes, size: int) -> bytes:
    decompressed_data = data if len(data) == size else container.decompress_xz(data, size)
    if len(decompressed_data) != size:
        raise CorruptArchiveError("an xz stream has the wrong length")
    return decompressed_data


def _verify_parts(
    file: File, parts: Iterator[FilePart], advance: Callable[[int], None]
) -> Iterator[FilePart]:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(view := memoryview(part))
        advance(view.nbytes)
        yield part
    if file.sha256 and file.sha256 != digest.hexdigest():
        raise CorruptArchiveError(f"{file.name!r} does not have its recorded SHA-256")


@contextmanager
def open_archive(path: Path) -> Iterator[ArchiveReader]:
    """Open an archive as a context manager.

    Args:
        path: The archive.

    Yields:
        Its reader.

    Raises:
        InputError: If the file is not an archive, or if corruption is detected within the context.
    """
    if not require_existing_path(path).is_file():
        raise InputError(f"{path} is not an archive file.")
    with path.open("rb") as file:
        try:
            with prefix_errors_with_path(path):
                index = container.read_index(file)
            yield ArchiveReader(file, index)
        except CorruptArchiveError as error:
            raise InputError(f"{path} is damaged: {error}. Use another copy.") from None
