"""Recursive listing of the files to pack, including hidden files."""

import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ddl_torch.errors import InputError
from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import (
    get_natural_sort_key,
    report_read_errors,
    require_existing_path,
)
from ddl_torch.io.files.output_guard import Output, guard_outputs


class ListingEntry(NamedTuple):
    """A file or directory to pack.

    Attributes:
        name: The relative path in the archive, with "/" as the separator.
        mode: Permission bits.
        modified_ns: Modification time, in nanoseconds since the epoch.
        size: Size in bytes.
        path: The path on disk.
    """

    name: str
    mode: int
    modified_ns: int
    size: int
    path: Path


@dataclass
class Listing:
    """The recursive contents of a source.

    Attributes:
        source: The directory or file that was listed.
        files: The regular files.
        directories: The subdirectories, each after its parent.
        skipped: The names of broken links, link cycles, pipes and devices.
    """

    source: Path
    files: list[ListingEntry] = field(default_factory=list)
    directories: list[ListingEntry] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def paths(self) -> list[Path]:
        """The source, and every directory and file in it."""
        return [self.source, *(entry.path for entry in (*self.directories, *self.files))]


def list_source(source: Path) -> Listing:
    """List a source recursively. Links are followed, so that an archive is self-contained.

    Args:
        source: A directory or one file.

    Returns:
        Its files and directories, in natural sort order.

    Raises:
        InputError: If `source` is missing, unreadable or holds no files.
    """
    listing = Listing(source)
    if require_existing_path(source).is_dir():
        _add_children(listing, source, "", {source.resolve()})
    else:
        _add_entry(listing, source, source.name, set())
    if not listing.files:
        raise InputError(f"{source} holds no files.")
    return listing


def require_outside_source(outputs: list[Path], listing: Listing) -> None:
    """Reject outputs that would modify the source, or that `guard_outputs` rejects.

    Args:
        outputs: The paths to be written.
        listing: The source.

    Raises:
        InputError: If an output is inside the source or inside a directory that it links to.
    """
    for root in (listing.source, *(e.path for e in listing.directories if e.path.is_symlink())):
        for output in outputs:
            if output.resolve().is_relative_to(root.resolve()):
                raise InputError(f"{output} lies inside {root}; choose a path outside it with -o.")
    guard_outputs(map(Output, outputs), listing.paths)


def _add_children(listing: Listing, directory: Path, prefix: str, ancestors: set[Path]) -> None:
    with report_read_errors(directory):
        children = sorted(directory.iterdir(), key=get_natural_sort_key)
    for child in children:
        _add_entry(listing, child, prefix + child.name, ancestors)


def _add_entry(listing: Listing, path: Path, name: str, ancestors: set[Path]) -> None:
    limits.FILE_COUNT.check(len(listing.files) + len(listing.directories) + 1, path.parent)
    with report_read_errors(path):
        if not path.exists():
            listing.skipped.append(name)
            return
        stat_result = path.stat()
    entry = ListingEntry(
        name, stat_result.st_mode & 0o777, stat_result.st_mtime_ns, stat_result.st_size, path
    )
    if stat.S_ISREG(stat_result.st_mode):
        listing.files.append(entry)
    elif stat.S_ISDIR(stat_result.st_mode) and not any(
        directory.is_relative_to(path.resolve()) for directory in ancestors
    ):
        listing.directories.append(entry)
        _add_children(listing, path, name + "/", ancestors | {path.resolve()})
    else:
        listing.skipped.append(name)
