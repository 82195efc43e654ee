"""Discovery of the scans in a file, a directory or a zip."""

import math
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import (
    AnyPath,
    NotAScanError,
    Source,
    get_natural_sort_key,
    get_suffix,
    join_truncated,
    list_zip_members,
    open_sources,
    report_read_errors,
    require_existing_path,
)
from ddl_torch.io.image.channels import count_channels, has_alpha, has_colour
from ddl_torch.io.scan import Scan
from ddl_torch.messages import WarningMessage

# Each format's module has a `read_header`. DICOM is detected by its content.
_FORMAT_BY_SUFFIX = {
    ".nii": "nifti",
    ".nii.gz": "nifti",
    ".npy": "npy",
    ".tif": "tiff",
    ".tiff": "tiff",
    **dict.fromkeys((".png", ".jpg", ".jpeg", ".bmp", ".webp", ".pgm", ".ppm"), "raster"),
}
_READER_MODULES = {
    "nifti": "ddl_torch.io.image.nifti",
    "npy": "ddl_torch.io.arrays.npy",
    "tiff": "ddl_torch.io.image.tiff",
    "raster": "ddl_torch.io.image.raster",
}
_VOLUME_FORMATS = ("dicom", "nifti", "npy")
_NUMBER_PATTERN = re.compile(r"\d+(?:\.\d+)*")  # or a UID
_UNSUPPORTED_FORMATS = {
    "Philips PAR/REC": (".par", ".rec"),
    "an Analyze or NIfTI pair": (".img", ".hdr"),
    "AFNI": (".head", ".brik"),
    "MINC": (".mnc",),
    "FreeSurfer's MGH": (".mgh", ".mgz"),
    "ECAT": (".v",),
    "NRRD": (".nrrd", ".nhdr"),
    "MetaImage": (".mha", ".mhd"),
}
_SKIP_REASONS = {
    **{
        suffix: f"{name}, which is not read; convert it to .nii"
        for name, suffixes in _UNSUPPORTED_FORMATS.items()
        for suffix in suffixes
    },
    **dict.fromkeys((".gz", ".tgz", ".tar", ".7z", ".rar"), "a packed file; unpack it"),
    ".npz": "a sinogram or other NumPy archive, not an image",
    **dict.fromkeys(
        (".mat", ".h5", ".hdf5", ".hdf", ".mrd"), "raw measurements, not an image; name one file"
    ),
    ".cfl": "k-space, not an image",
    ".ddla": "an archive; `ddl archive unpack` restores its scans",
    ".zip": "a zip inside a zip; unpack the outer one",
}


@dataclass(frozen=True)
class DiscoveryResult:
    """The result of `find_scans`.

    Attributes:
        scans: The scans, in natural order of their paths.
        skipped: Every other file, with the reason for skipping it.
    """

    scans: list[Scan]
    skipped: list[tuple[Path, str]]


def find_scans(path: AnyPath) -> DiscoveryResult:
    """Read the header of every scan below a path.

    Args:
        path: A file, directory or zip. Hidden files are ignored.

    Returns:
        The scans, with each volume of a DICOM series as a separate one, and the skipped files.

    Raises:
        InputError: The path is missing, a file is damaged, or there is no readable image.
    """
    path = require_existing_path(path)
    sources = list_sources(path)
    disc_roots = {
        source.path.parent for source in sources if source.path.name.upper() == "DICOMDIR"
    }
    scans, frames, skipped = [], [], []
    unidentified: dict[Path, bool] = {}  # whether each is blank, as an interrupted copy is
    for source, file in open_sources(sources):
        suffix = get_suffix(source.path)
        try:
            with report_read_errors(source.path):
                if _FORMAT_BY_SUFFIX.get(suffix) == "raster" and not disc_roots.isdisjoint(
                    source.path.parents
                ):
                    raise NotAScanError("an image that belongs to a DICOM disc's viewer")
                if suffix in _FORMAT_BY_SUFFIX:
                    module = import_module(_READER_MODULES[_FORMAT_BY_SUFFIX[suffix]])
                    scans.append(_check_limits(module.read_header(source, file), source))
                elif is_dicom(file, suffix):
                    from ddl_torch.io.dicom.frames import parse_frames, read_dataset
                    from ddl_torch.io.dicom.mosaic import split_mosaic

                    dataset = read_dataset(file)
                    frames += split_mosaic(parse_frames(source, dataset), dataset)
                else:
                    if suffix == ".hdr" and source.path.with_suffix(".cfl").exists():
                        suffix = ".cfl"
                    if suffix not in _SKIP_REASONS:
                        file.seek(0)
                        unidentified[source.path] = not any(file.read(132)[:128])
                    raise NotAScanError(
                        _SKIP_REASONS.get(suffix, "not DICOM, NIfTI, .npy or a raster image")
                    )
        except NotAScanError as reason:
            skipped.append((source.path, str(reason)))
    if frames:
        from ddl_torch.io.dicom.series import assemble_scans

        series, skipped_frames = assemble_scans(frames)
        scans += _check_lost_slices(series, unidentified)
        skipped += skipped_frames
    if not scans:
        reasons = (
            join_truncated(list(dict.fromkeys(reason for _, reason in skipped))) or "it is empty"
        )
        raise InputError(f"{path} holds no image that can be read: {reasons}.")
    return DiscoveryResult(sorted(scans, key=lambda scan: get_natural_sort_key(scan.path)), skipped)


def _check_lost_slices(series: list[Scan], unidentified: dict[Path, bool]) -> list[Scan]:
    """Treat a file without a DICOM header as a damaged slice if it is named like a series' files.

    A blank file of another name gives each series in its directory a warning.
    """
    if not unidentified:
        return series
    patterns = {_get_name_pattern(frame.source.path) for scan in series for frame in scan.frames}
    blank_files = {}
    for path, is_blank in unidentified.items():
        if _get_name_pattern(path) in patterns:
            raise InputError(
                f"{path} cannot be read (it is named like the DICOM slices beside it, but has no "
                "DICOM header); replace or remove it."
            )
        # Disc writers leave an empty LOCKFILE.
        if is_blank and not get_suffix(path) and path.name.upper() != "LOCKFILE":
            blank_files[path.parent] = path.name
    checked_series = []
    for scan in series:
        directories = {frame.source.path.parent for frame in scan.frames}
        warnings = (
            WarningMessage(f"{name} holds no data and may be a lost slice; replace or remove it")
            for directory, name in blank_files.items()
            if directory in directories
        )
        checked_series.append(replace(scan, notes=(*scan.notes, *warnings)))
    return checked_series


def _get_name_pattern(path: Path) -> tuple[Path, str]:
    return path.parent, _NUMBER_PATTERN.sub("0", path.name)


def _check_limits(scan: Scan, source: Source) -> Scan:
    limits.FILE_COUNT.check(scan.shape[0], source.path)
    limits.SLICE_PIXELS.check(math.prod(scan.shape[1:]), source.path)
    decoded_bytes = math.prod(scan.shape) * scan.stored_channels * scan.dtype.itemsize
    limits.check_expansion(decoded_bytes, source.file.stat().st_size, source.path)
    return scan


def list_sources(path: Path) -> list[Source]:
    """List every file that is not hidden, recursively and in natural order.

    Args:
        path: A file, directory or zip. A zip on disk is expanded to its members.
    """
    sources = list(islice(_walk_sources(path, set()), limits.FILE_COUNT.maximum + 1))
    limits.FILE_COUNT.check(len(sources), path)
    return sorted(sources, key=lambda source: get_natural_sort_key(source.path))


def is_volume(source: Source, file: IO[bytes]) -> bool:
    """Return whether a file is DICOM, NIfTI or .npy, as opposed to a raster image or other file.

    Args:
        source: The file or zip member.
        file: Its open binary file, at its start.
    """
    return _FORMAT_BY_SUFFIX.get(get_suffix(source.path)) in _VOLUME_FORMATS or is_dicom(file, "")


def _walk_sources(path: Path, visited: set[Path]) -> Iterator[Source]:
    if path.is_dir():
        if path.resolve() in visited:  # links may form a loop
            return
        visited.add(path.resolve())
        with report_read_errors(path):
            children = sorted(child for child in path.iterdir() if not _is_hidden(child.name))
        for child in children:
            yield from _walk_sources(child, visited)
    elif get_suffix(path) == ".zip":
        with report_read_errors(path), zipfile.ZipFile(path) as archive:
            members = [
                entry.filename for entry in list_zip_members(archive, path) if not entry.is_dir()
            ]
        for member in members:
            if not any(map(_is_hidden, Path(member).parts)):
                yield Source(path, member)
    elif path.is_file() or not path.exists():  # a broken link is reported when it is opened
        yield Source(path)


def _is_hidden(name: str) -> bool:
    # These include macOS's "._scan.png" sidecars, and our staging directories.
    return (name.startswith(".") and name != "..") or name == "__MACOSX"


def is_dicom(file: IO[bytes], suffix: str) -> bool:
    """Detect DICOM by its content, with or without a preamble.

    Args:
        file: A binary file, at its start. Up to 1024 bytes are consumed.
        suffix: The file's lower-case suffix.

    Raises:
        ValueError: `suffix` is a DICOM suffix, but the content is not DICOM.
    """
    prefix = file.read(1024)
    # Without a preamble, a file starts in group 2 or 8 and has a standard UID in its first 1 KiB.
    is_bare_dataset = prefix[:2] in (b"\x02\x00", b"\x08\x00") and b"1.2.840.10008" in prefix
    if prefix[128:132] == b"DICM" or is_bare_dataset:
        return True
    if suffix in (".dcm", ".dicom", ".ima"):
        raise ValueError("it has no DICOM header")
    return False


def read_scan(path: AnyPath, series: int | None = None, *, suggest_series: bool = True) -> Scan:
    """Read the header of the single scan below a path.

    A directory of raster images of equal size is one stack. The echoes and time points of a DICOM
    series are the volumes of one scan.

    Args:
        path: A file, directory or zip.
        series: The DICOM series number to select among several.
        suggest_series: Whether an error may advise `--series`; False for a guide or a mask.

    Returns:
        The scan, whose pixels are read by `Scan.slices()`.

    Raises:
        InputError: There is no readable scan or there are several, or a file is damaged.
    """
    discovery = find_scans(path)
    if sum(bool(scan.frames) for scan in discovery.scans) > 1:
        from ddl_torch.io.dicom.volumes import combine_volumes

        discovery = replace(discovery, scans=combine_volumes(discovery.scans))
    if series is not None:
        discovery = replace(discovery, scans=_select_series(discovery.scans, series, Path(path)))
    images = [scan for scan in discovery.scans if scan.format not in _VOLUME_FORMATS]
    volume_scans = [scan for scan in discovery.scans if scan.format in _VOLUME_FORMATS]
    if len(discovery.scans) == 1:
        scan = discovery.scans[0]
    elif [scan.format for scan in volume_scans] == ["dicom"]:  # previews and a viewer's icons
        scan = volume_scans[0]
    elif not volume_scans and _can_stack(images):
        scan = _stack_images(images)
    else:
        listing = join_truncated([_describe_scan(scan, Path(path)) for scan in discovery.scans])
        advice = _advise_selection(discovery.scans, suggest_series and series is None)
        raise InputError(
            f"{path} holds {len(discovery.scans)} scans or series ({listing}); {advice}."
        )
    if unused_count := len(discovery.skipped) + (len(images) if volume_scans else 0):
        scan = replace(
            scan, notes=(*scan.notes, f"files that are not part of the scan: {unused_count}")
        )
    return scan


def _advise_selection(scans: list[Scan], suggest_series: bool) -> str:
    """Name only the ways of selecting one of `scans` that work."""
    number_counts = Counter(scan.frames[0].series_number for scan in scans if scan.frames)
    numbers = sorted(n for n, count in number_counts.items() if n is not None and count == 1)
    file_counts = Counter(path for scan in scans for path in {f.source for f in scan.frames})
    if max(file_counts.values(), default=1) > 1:
        advice = "one file holds several grids, so split it with dcm2niix and give one NIfTI file"
    else:
        advice = "give the path of one, after moving it to a folder of its own if need be"
    if _has_incomplete_volume(scans):
        advice = f"restore the slices that one of the volumes lacks, or {advice}"
    if suggest_series and numbers:
        return f"choose one with --series ({join_truncated(list(map(str, numbers)))}), or {advice}"
    return advice


def _has_incomplete_volume(scans: list[Scan]) -> bool:
    """Whether scans of one series have slices in common, although they could not be combined."""
    slice_counts = Counter(
        location
        for scan in scans
        for location in {
            (frame.series.uid, frame.series.size, frame.position, frame.orientation)
            for frame in scan.frames
            if frame.position
        }
    )
    return max(slice_counts.values(), default=1) > 1


def _select_series(scans: list[Scan], series: int, root: Path) -> list[Scan]:
    if selected := [
        scan for scan in scans if scan.frames and scan.frames[0].series_number == series
    ]:
        return selected
    listing = join_truncated([_describe_scan(scan, root) for scan in scans])
    raise InputError(f"{root} holds no DICOM series {series}, but {listing}.")


def _describe_scan(scan: Scan, root: Path) -> str:
    name = os.path.relpath(scan.path, root)
    if scan.frames:
        name = f"{scan.frames[0].label} in {root.name if name == '.' else name}"
    shape = (*scan.stack_shape, *scan.shape[1:]) if scan.volumes > 1 else scan.shape
    return f"{name}, {' x '.join(map(str, shape))}"


def _can_stack(images: list[Scan]) -> bool:
    signatures = {(scan.path.parent, scan.shape, scan.dtype, scan.units) for scan in images}
    return len(signatures) == 1 and images[0].shape[0] == 1


def _stack_images(images: list[Scan]) -> Scan:
    first = images[0]
    notes = dict.fromkeys(note for scan in images for note in scan.notes)
    channel_counts = {scan.stored_channels for scan in images}
    profiles = {scan.icc_profile for scan in images}
    return replace(
        first,
        stored_channels=count_channels(
            colour=any(map(has_colour, channel_counts)), alpha=any(map(has_alpha, channel_counts))
        ),
        icc_profile=first.icc_profile if len(profiles) == 1 else None,
        path=first.path.parent,
        shape=(len(images), *first.shape[1:]),
        notes=(f"{len(images)} images are stacked in numeric order of their names", *notes),
        rescaled=any(scan.rescaled for scan in images),
        files=tuple(file for scan in images for file in scan.files),
        reader=partial(_chain_readers, [scan.reader for scan in images if scan.reader]),
    )


def _chain_readers(
    readers: list[Callable[..., Iterator[np.ndarray]]], *, finite: bool
) -> Iterator[np.ndarray]:
    for reader in readers:
        yield from reader(finite=finite)
