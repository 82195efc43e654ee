"""Packing of a directory into an archive, which is verified before it gets its final name."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from ddl_torch.archive.dicom.derived_headers import LossyDerivation
from ddl_torch.archive.errors import CorruptArchiveError
from ddl_torch.archive.format.container import ContainerWriter, read_index
from ddl_torch.archive.format.reader import ArchiveReader
from ddl_torch.archive.format.writer import write_archive
from ddl_torch.archive.listing import list_source, require_outside_source
from ddl_torch.archive.plan import PackingPlan, build_packing_plan
from ddl_torch.archive.quality import ErrorMetrics, Quality, measure_errors
from ddl_torch.errors import InputError
from ddl_torch.io import write_atomically
from ddl_torch.io.files.opening import AnyPath


@dataclass(frozen=True)
class PackResult:
    """The result of `pack`.

    Attributes:
        path: The archive.
        files: The number of files in it.
        source_bytes: The total size of the source files.
        archive_bytes: The size of the archive.
        pixel_bytes: The part of `archive_bytes` that holds encoded slices.
        errors: The error metrics of each lossy scan.
        notes: Messages on files that were skipped or stored differently than requested.
    """

    path: Path
    files: int
    source_bytes: int
    archive_bytes: int
    pixel_bytes: int
    errors: list[ErrorMetrics]
    notes: list[str]


def pack(
    source: AnyPath,
    output: AnyPath,
    *,
    max_error: int | None = None,
    psnr: float | None = None,
    scale: float | None = None,
) -> PackResult:
    """Pack a directory or a file into an archive, and verify it.

    The archive is lossless unless one of `max_error`, `psnr` and `scale` is given.

    Args:
        source: The directory or file to pack. It is not modified.
        output: The archive to create. If it is a directory or ends in a slash, the archive is
            created inside it and named after the source.
        max_error: The maximum absolute error of any voxel, in grey levels, from 0 to 65535.
        psnr: The minimum PSNR of every slice, in dB, from 10 to 120.
        scale: The in-plane downscaling factor, in (1, 4]. It gives no error bound.

    Returns:
        The sizes, error metrics and notes.

    Raises:
        InputError: If an argument is invalid, the archive exists, the source changes during
            packing, or verification fails.
    """
    is_directory_output = Path(output).resolve().is_dir() or str(output).endswith(("/", os.sep))
    source, output = Path(source), Path(output)
    if is_directory_output:
        output /= f"{source.resolve().name}.ddla"
    derivation = LossyDerivation(quality := Quality(max_error, psnr, scale))
    listing = list_source(source)
    require_outside_source([output], listing)
    _require_unused_path(output)
    with (
        write_atomically(output, listing.paths) as temporary_path,
        temporary_path.open("x+b") as file,
    ):
        writer = ContainerWriter(file)
        plan = build_packing_plan(listing, derivation)
        write_archive(writer, plan, listing.directories, derivation)
        if list_source(source).files != listing.files:
            raise InputError(f"{source} changed while it was being packed; pack it again.")
        try:
            index = read_index(file, is_complete=False)
            errors = _verify_archive(ArchiveReader(file, index), plan, quality)
        except CorruptArchiveError as error:
            raise InputError(f"{output} failed its check and was not kept: {error}.") from None
        writer.mark_complete()
        _require_unused_path(output)
    return PackResult(
        path=output,
        files=len(listing.files),
        source_bytes=sum(entry.size for entry in listing.files),
        archive_bytes=output.stat().st_size,
        pixel_bytes=sum(slab.block.length for slab in index.slabs),
        errors=errors,
        notes=plan.notes,
    )


def _require_unused_path(output: Path) -> None:
    if output.resolve().exists() or output.is_symlink():
        raise InputError(f"{output} exists, and an archive replaces nothing; choose another name.")


def _verify_archive(
    archive: ArchiveReader, plan: PackingPlan, quality: Quality
) -> list[ErrorMetrics]:
    """Decode the archive, and check lossless files by SHA-256 and lossy ones against the source."""
    contents = archive.read_files(archive.index.files, "verifying")

    def read_planes(file_count: int | None) -> Iterator[np.ndarray]:
        for _, parts in islice(contents, file_count):
            yield from (part for part in parts if isinstance(part, np.ndarray))

    errors = []
    for stack, statistics in plan.stacks:
        restored = read_planes(len(stack.images))
        if statistics:
            pairs = zip(stack.read_planes(raw=False), restored, strict=True)
            errors.append(stack_errors := measure_errors(stack.label, statistics, enumerate(pairs)))
            if not stack_errors.satisfies_quality(quality):
                raise CorruptArchiveError(f"{stack.label} does not satisfy {quality}")
        deque(restored, 0)
    deque(read_planes(None), 0)
    return errors
