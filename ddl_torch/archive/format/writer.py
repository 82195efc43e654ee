"""Writing of an archive from a packing plan: slabs, then all other bytes, then the index."""

import hashlib
import lzma
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

import numpy as np

from ddl_torch import __version__
from ddl_torch._utils.console import show_progress_bar
from ddl_torch.archive.codecs import slab
from ddl_torch.archive.dicom.derived_headers import LossyDerivation
from ddl_torch.archive.format.container import ContainerWriter
from ddl_torch.archive.format.index import MAX_CHUNK_BYTES, Chunk, File, Folder, Index, Model, Slab
from ddl_torch.archive.format.slabs import compute_slab_ranges
from ddl_torch.archive.images import ImageFile, SliceStack
from ddl_torch.archive.listing import ListingEntry
from ddl_torch.archive.plan import PackingPlan
from ddl_torch.archive.workers import run_jobs
from ddl_torch.io.files.opening import report_read_errors

# A chunk of at least this size ends at a stack boundary, so that corruption affects few scans.
_MIN_CHUNK_BYTES = 1 << 18


def write_archive(
    writer: ContainerWriter,
    plan: PackingPlan,
    directories: list[ListingEntry],
    derivation: LossyDerivation,
) -> None:
    """Encode all files, and write their blocks and the index.

    Args:
        writer: The container, which the caller verifies and marks complete afterwards.
        plan: How each file is stored.
        directories: The directories to record.
        derivation: The requested quality, and the generator of lossy files' headers.
    """
    quality = derivation.quality
    index = Index(__version__, str(quality) if plan.lossy_stacks else "lossless")
    index.folders = [Folder(*entry[:3]) for entry in directories]
    encoded_sizes = [0] * len(plan.stacks)
    slab_locations = [
        (n, plane_range)
        for n, (stack, _) in enumerate(plan.stacks)
        for plane_range in _partition_stack(stack)
    ]
    with show_progress_bar(
        "coding slices", sum(stack.pixel_bytes for stack, _ in plan.stacks)
    ) as advance:
        for (stack_index, plane_range), data in zip(
            slab_locations, run_jobs(_create_slab_jobs(plan, derivation)), strict=True
        ):
            stack, plane_count = plan.stacks[stack_index][0], plane_range.stop - plane_range.start
            index.slabs.append(Slab(writer.append_block(data), plane_count, *stack.shape[1:]))
            encoded_sizes[stack_index] += len(data)
            advance(stack.pixel_bytes * plane_count // stack.shape[0])

    with show_progress_bar(
        "storing files", sum(entry.size for entry in plan.other_files)
    ) as advance:
        groups = _iterate_byte_groups(plan, derivation, encoded_sizes, index.files, advance)
        for size, data in run_jobs(
            partial(_compress_chunk, chunk) for chunk in _split_chunks(groups)
        ):
            index.chunks.append(Chunk(writer.append_block(data), size))
    if quality.scale and plan.lossy_stacks:
        from ddl_torch.archive.codecs.downscaling import serialise_shipped_model  # imports torch

        weights, *settings = serialise_shipped_model()
        index.models.append(Model._make([writer.append_block(weights), *settings]))
    writer.write_index(index)


def _partition_stack(stack: SliceStack) -> list[slice]:
    plane_count, rows, columns = stack.shape
    return compute_slab_ranges(plane_count, rows * columns)


def _create_slab_jobs(
    plan: PackingPlan, derivation: LossyDerivation
) -> Iterator[Callable[[], bytes]]:
    for stack, statistics in plan.stacks:
        planes = stack.read_planes(raw=not statistics)
        for plane_range in _partition_stack(stack):
            values = np.stack(list(islice(planes, plane_range.stop - plane_range.start)))
            error_bound = (
                statistics.compute_error_bound(derivation.quality, plane_range)
                if statistics
                else slab.ErrorBound()
            )
            yield partial(slab.encode_slab, values, error_bound)


def _iterate_byte_groups(
    plan: PackingPlan,
    derivation: LossyDerivation,
    encoded_sizes: list[int],
    files: list[File],
    advance_progress: Callable[[int], None],
) -> Iterator[Iterable[bytes]]:
    """Yield the non-pixel bytes of each stack, then of all other files, and append to `files`."""

    def emit_original_file(entry: ListingEntry, image: ImageFile | None) -> Iterator[bytes]:
        start, end = (image.offset, image.offset + image.pixel_bytes) if image else (0, 0)
        digest = hashlib.sha256()
        for first, last, is_stored in (
            (0, start, True),
            (start, end, False),
            (end, entry.size, True),
        ):
            for segment in _read_byte_range(entry, first, last):
                digest.update(segment)
                advance_progress(0 if image else len(segment))
                if is_stored:
                    yield segment
        file = File(*entry[:3], digest.hexdigest(), start, entry.size - end)
        files.append(_add_plane_fields(file, image) if image else file)

    def emit_rewritten_file(
        entry: ListingEntry, image: ImageFile | None, head: bytes, tail: bytes
    ) -> Iterator[bytes]:
        file = File(entry.name, entry.mode, now_ns, "", len(head), len(tail))
        files.append(_add_plane_fields(file, image) if image else file)
        yield head + tail

    def emit_stack_headers(stack: SliceStack, ratio: float | None) -> Iterator[bytes]:
        for image in stack.images:
            if ratio:
                yield from emit_rewritten_file(
                    image.entry, image, *derivation.build_head_and_tail(image, stack.copy_id, ratio)
                )
            else:
                yield from emit_original_file(image.entry, image)

    def emit_other_files() -> Iterator[bytes]:
        for entry in plan.other_files:
            contents = plan.replacements.get(entry.name)
            yield from (
                emit_rewritten_file(entry, None, contents, b"")
                if contents
                else emit_original_file(entry, None)
            )

    now_ns = time.time_ns()
    for (stack, statistics), size in zip(plan.stacks, encoded_sizes, strict=True):
        yield emit_stack_headers(stack, stack.pixel_bytes / size if statistics else None)
    yield emit_other_files()


def _add_plane_fields(file: File, image: ImageFile) -> File:
    planes, rows, columns = image.shape
    gzip = image.compressed and not image.frames
    return file._replace(
        planes=planes, rows=rows, columns=columns, sample_type=image.dtype.str, gzip=gzip
    )


def _read_byte_range(entry: ListingEntry, start: int, end: int) -> Iterator[bytes]:
    for offset in range(start, end, MAX_CHUNK_BYTES):
        length = min(MAX_CHUNK_BYTES, end - offset)
        with report_read_errors(entry.path), entry.path.open("rb") as file:
            file.seek(offset)
            if len(segment := file.read(length)) < length:
                raise EOFError("it changed while it was being packed")
        yield segment


def _split_chunks(groups: Iterable[Iterable[bytes]]) -> Iterator[bytes]:
    pending = bytearray()
    for group in groups:
        for segment in group:
            pending += segment
            while len(pending) >= MAX_CHUNK_BYTES:
                yield bytes(pending[:MAX_CHUNK_BYTES])
                del pending[:MAX_CHUNK_BYTES]
        if len(pending) >= _MIN_CHUNK_BYTES:
            yield bytes(pending)
            pending.clear()
    if pending:
        yield bytes(pending)


def _compress_chunk(chunk: bytes) -> tuple[int, bytes]:
    # xz is slowest on incompressible data, which zlib detects 15 times faster.
    is_compressible = len(zlib.compress(chunk, 1)) < 0.99 * len(chunk)
    return len(chunk), min(chunk, lzma.compress(chunk), key=len) if is_compressible else chunk
