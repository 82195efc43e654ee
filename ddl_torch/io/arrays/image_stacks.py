"""Lazy arrays from a .npy file or from the pages of image files."""

import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.arrays.lazy_array import Index, LazyArray
from ddl_torch.io.files.opening import (
    get_suffix,
    join_truncated,
    report_read_errors,
    require_existing_path,
)
from ddl_torch.io.image.discovery import find_scans
from ddl_torch.io.scan import Scan

# The words by which beamlines and scanners mark reference frames in file and directory names.
_REFERENCE_PATTERNS = {
    "flats": re.compile(r"(?<![a-z])(flat|white|bright)(s|_?fields?)?(?![a-z])"),
    "darks": re.compile(r"(?<![a-z])dark(s|_?fields?)?(?![a-z])"),
}


def open_stack(path: Path) -> LazyArray:
    """Open one array lazily.

    Args:
        path: A .npy file, an image file of any number of pages, or a directory or zip of images.

    Returns:
        The .npy array, or the pages as (pages, rows, columns).
    """
    if get_suffix(require_existing_path(path)) != ".npy":
        return _stack_pages(path, find_scans(path).scans)
    with report_read_errors(path):
        array = np.lib.format.open_memmap(path, "r")

    def read_region(index: Index) -> np.ndarray:  # Mapping per call frees the pages.
        return np.lib.format.open_memmap(path, "r")[index]

    return LazyArray(path, "", array.shape, array.dtype, read_region)


def open_image_directory(path: Path, excluded_files: Collection[Path]) -> dict[str, LazyArray]:
    """Open the images in a directory as stacks of projections, flat fields and dark fields.

    Args:
        path: A directory or zip of images.
        excluded_files: Files to ignore.

    Returns:
        A (pages, rows, columns) array for "data", and for "flats" and "darks" if any file is so
        named.

    Raises:
        InputError: There are no projections, they form several series, or image sizes differ.
    """
    excluded_paths = {file.resolve() for file in excluded_files}
    scans = [scan for scan in find_scans(path).scans if scan.path.resolve() not in excluded_paths]
    groups = group_by_role(scans, path)
    if "data" not in groups:
        raise InputError(f"{path} holds only images named as flats or darks; rename the others.")
    name_patterns = list_name_patterns(groups["data"], path)
    if len(name_patterns) > 1:
        raise InputError(
            f"{path} holds images of several series ({join_truncated(name_patterns)}); "
            "keep one in the directory, and give --flats and --darks separate paths."
        )
    return {role: _stack_pages(path, scans) for role, scans in groups.items()}


def group_by_role(scans: list[Scan], root: Path) -> dict[str, list[Scan]]:
    """Group scans as "data", "flats" and "darks" by the words in their paths.

    Args:
        scans: The scans below `root`.
        root: The directory to which their paths are made relative.

    Returns:
        The groups that are not empty, by role.
    """
    groups: dict[str, list[Scan]] = {}
    for scan in scans:
        name = str(scan.path.relative_to(root)).lower()
        role = next(
            (role for role, pattern in _REFERENCE_PATTERNS.items() if pattern.search(name)), "data"
        )
        groups.setdefault(role, []).append(scan)
    # A single group is the data whatever its name, such as a scan of white oak.
    return {"data": scans} if len(groups) == 1 else groups


def list_name_patterns(scans: list[Scan], root: Path) -> list[str]:
    """Return the distinct relative paths of scans, sorted, with # for each number.

    Args:
        scans: The scans below `root`.
        root: The directory to which their paths are made relative.
    """
    return sorted({re.sub(r"\d+", "#", str(scan.path.relative_to(root))) for scan in scans})


def _stack_pages(path: Path, scans: list[Scan]) -> LazyArray:
    first = scans[0]
    if mismatched := next((scan for scan in scans if scan.shape[1:] != first.shape[1:]), None):
        raise InputError(
            f"{mismatched.path} has {mismatched.shape[1:]} pixels and {first.path.name} "
            f"has {first.shape[1:]}; remove the files that do not belong to the scan."
        )
    end_indices = np.cumsum([scan.shape[0] for scan in scans])
    shape = (int(end_indices[-1]), *first.shape[1:])

    def read_region(index: Index) -> np.ndarray:
        pages, *plane_ranges = (
            range(length)[axis_slice] for length, axis_slice in zip(shape, index, strict=True)
        )
        values = np.empty((len(pages), *map(len, plane_ranges)), np.float32)
        for scan, end in zip(scans, end_indices.tolist(), strict=True):
            start = end - scan.shape[0]
            if requested_pages := [page for page in range(start, end) if page in pages]:
                for page, plane in enumerate(
                    islice(scan.slices(), requested_pages[-1] + 1 - start), start
                ):
                    if page in pages:
                        values[pages.index(page)] = plane[index[1:]]
        return values

    files = tuple(file for scan in scans for file in scan.files)
    return LazyArray(path, "", shape, first.dtype, read_region, {"pages": first.format}, files)
