"""List, check and unpack an archive."""

import gzip
import os
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from ddl_torch.archive.format.index import File, Folder, Index
from ddl_torch.archive.format.reader import ArchiveReader, FilePart, open_archive
from ddl_torch.errors import InputError
from ddl_torch.io import write_atomically
from ddl_torch.io.files.atomic import create_scratch_directory
from ddl_torch.io.files.opening import AnyPath, join_truncated


@dataclass(frozen=True)
class ArchiveContents:
    """The files of an archive.

    Attributes:
        quality: The setting given to `pack`, such as "--psnr 40", or "lossless".
        files: The files that were listed, verified or written. Lossy files have an empty `sha256`.
        damaged: The files that `unpack` skipped because of a checksum failure.
    """

    quality: str
    files: list[File]
    damaged: list[File]


def contents(path: AnyPath) -> ArchiveContents:
    """List the files of an archive, from its index only.

    Args:
        path: The archive.

    Returns:
        Its contents. `damaged` is empty, since no data block is read.
    """
    with open_archive(Path(path)) as archive:
        return ArchiveContents(archive.index.quality, archive.index.files, [])


def verify(path: AnyPath) -> ArchiveContents:
    """Decode every file of an archive, and test every checksum.

    Args:
        path: The archive.

    Returns:
        Its contents.

    Raises:
        InputError: If the archive is corrupt.
    """
    with open_archive(Path(path)) as archive:
        _reject_damaged(Path(path), archive.find_damaged_files(archive.index.files), archive.index)
        for _, parts in archive.read_files(archive.index.files, "verifying"):
            deque(parts, 0)
        return ArchiveContents(archive.index.quality, archive.index.files, [])


def unpack(
    path: AnyPath, output: AnyPath, *, only: Sequence[str] = (), skip_damaged: bool = False
) -> ArchiveContents:
    """Extract an archive. Either all selected files are written or none.

    Args:
        path: The archive.
        output: The directory to extract into. It is created if needed, and no file is overwritten.
        only: The files and directories to extract, by their paths in the archive. Empty selects
            all.
        skip_damaged: Whether to omit files that fail a block checksum, instead of raising an error.

    Returns:
        The files that were written, and those that were skipped.

    Raises:
        InputError: If the archive is corrupt, a name in `only` is unknown, an output exists, or
            disk space is insufficient.
    """
    path, output = Path(path), Path(output)
    with open_archive(path) as archive:
        directories, files = _select_entries(archive.index, only, path)
        top_level_names = sorted(
            {str(name).partition("/")[0] for name, *_ in [*directories, *files]}
        )
        _validate_destination(output, top_level_names, sum(file.size for file in files))
        damaged = archive.find_damaged_files(files)
        if not skip_damaged:
            _reject_damaged(path, damaged, archive.index)
        damaged_set = set(damaged)
        files = [file for file in files if file not in damaged_set]
        with _create_staging_directory(output, path) as staging_directory:
            _write_entries(archive, directories, files, staging_directory)
        return ArchiveContents(archive.index.quality, files, damaged)


def _reject_damaged(path: Path, damaged: list[File], index: Index) -> None:
    if damaged:
        raise InputError(
            f"{path} is damaged in {len(damaged)} of {len(index.files)} files "
            f"({join_truncated([repr(file.name) for file in damaged], 3)}). Use another copy, "
            "or get the rest with `ddl archive unpack --skip-damaged`."
        )


def _select_entries(
    index: Index, only: Sequence[str], path: Path
) -> tuple[list[Folder], list[File]]:
    if not only:
        return index.folders, index.files
    known_names = [str(name) for name, *_ in [*index.folders, *index.files]]
    requested_names = [only] if isinstance(only, str) else only
    prefixes = [
        f"{name}/" for entry in requested_names for name in _resolve_name(entry, known_names, path)
    ]

    def is_selected(name: str) -> bool:
        return f"{name}/".startswith(tuple(prefixes))

    def is_ancestor(name: str) -> bool:
        return any(prefix.startswith(f"{name}/") for prefix in prefixes)

    directories = [
        entry for entry in index.folders if is_selected(entry.name) or is_ancestor(entry.name)
    ]
    return directories, [file for file in index.files if is_selected(file.name)]


def _resolve_name(requested_name: str, known_names: list[str], path: Path) -> list[str]:
    """Match a name after Unicode normalisation, since macOS stores accents in decomposed form."""
    name = normalize("NFC", str(PurePosixPath(requested_name)))
    normalised_names = {candidate: normalize("NFC", candidate) for candidate in known_names}
    if matches := [candidate for candidate in known_names if normalised_names[candidate] == name]:
        return matches
    base_name = name.rpartition("/")[2].casefold()
    suggestions = [
        candidate
        for candidate in known_names
        if base_name in normalised_names[candidate].rpartition("/")[2].casefold()
    ]
    suggestions = suggestions or get_close_matches(name, known_names, n=1)
    hint = f"did you mean {join_truncated(list(map(repr, suggestions)), 3)}?" if suggestions else ""
    raise InputError(f"{path} holds no {name!r}; {hint or '`ddl archive list` shows its files.'}")


def _validate_destination(output: Path, names: Iterable[str], required_bytes: int) -> None:
    resolved_output = output.resolve()
    if (resolved_output.exists() or output.is_symlink()) and not resolved_output.is_dir():
        raise InputError(f"{output} exists and is not a directory; choose another path.")
    for name in names:
        if os.path.lexists(resolved_output / name):
            raise InputError(
                f"{output / name} exists, and unpacking replaces nothing; choose a new directory."
            )
    free_bytes = shutil.disk_usage(
        next(
            ancestor
            for ancestor in (resolved_output, *resolved_output.parents)
            if ancestor.exists()
        )
    ).free
    if required_bytes > free_bytes:
        raise InputError(
            f"{output} needs {required_bytes / 1e6:,.0f} MB, "
            f"and {free_bytes / 1e6:,.0f} MB are free."
        )


@contextmanager
def _create_staging_directory(output: Path, archive_path: Path) -> Iterator[Path]:
    """Yield a hidden directory whose contents are moved to `output` on success.

    A new `output` is inaccessible to users who cannot read the archive.
    """
    output = output.resolve()
    if not output.exists():
        with write_atomically(output, [archive_path]) as staging_directory:
            staging_directory.mkdir()
            yield staging_directory
        return
    with create_scratch_directory(output) as staging_directory:
        yield staging_directory
        names = [child.name for child in staging_directory.iterdir()]
        _validate_destination(output, names, 0)
        for name in names:
            (staging_directory / name).rename(output / name)


def _write_entries(
    archive: ArchiveReader, directories: list[Folder], files: list[File], staging_directory: Path
) -> None:
    for directory in directories:
        (staging_directory / directory.name).mkdir(directory.mode & 0o777 | 0o700)
    for file, parts in archive.read_files(files, "unpacking"):
        _write_file(staging_directory / file.name, file, parts)
    entries: list[File | Folder] = [*files, *directories]
    for entry in entries:
        with suppress(OSError, OverflowError):  # some network drives do not store timestamps
            os.utime(staging_directory / entry.name, ns=(entry.modified_ns, entry.modified_ns))


def _write_file(path: Path, file: File, parts: Iterator[FilePart]) -> None:
    def open_with_mode(name: str, flags: int) -> int:
        return os.open(name, flags, file.mode & 0o777 | 0o400)

    with (
        open(path, "xb", opener=open_with_mode) as raw,
        gzip.GzipFile("", "wb", 1, raw, mtime=0) if file.gzip else nullcontext(raw) as stream,
    ):
        for part in parts:
            stream.write(part if isinstance(part, bytes) else part.tobytes())
