"""Describe what a path holds, and every assumption that reading it makes."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from ddl_torch.errors import InputError
from ddl_torch.inference.ct.geometry_estimation import GeometryEstimate
from ddl_torch.inference.ct.projection_series import find_projection_series
from ddl_torch.inference.mri.options import KspaceOptions
from ddl_torch.inference.source import resolve_input_kind
from ddl_torch.io import (
    RawScan,
    Scan,
    SinogramOptions,
    find_kspace,
    find_scans,
    open_kspace,
    read_projections,
)
from ddl_torch.messages import WarningMessage, format_message
from ddl_torch.preprocessing.intensity_window import find_window
from ddl_torch.preprocessing.subject_identification import infer_subject_names, is_annotation
from ddl_torch.tasks.mri.calibration import require_acs_size
from ddl_torch.tasks.mri.sampling_masks import infer_sampling_mask
from ddl_torch.tasks.mri.self_supervision import is_undersampled


def inspect(
    path: str | Path,
    axes: str | None = None,
    *,
    key: str | None = None,
    sinogram: SinogramOptions | None = None,
    oversampling: float | tuple[float, float] | None = None,
    subject_pattern: str | None = None,
) -> Iterator[str]:
    """Describe the input at `path`, without reconstructing it.

    Args:
        path: A file or directory of images, projections or k-space.
        axes: Comma-separated axis names of a k-space or sinogram array, such as "y,x,coil".
        key: Name of the array to read from a file that holds several.
        sinogram: Geometry and preprocessing options for projections.
        oversampling: Oversampling factor of the k-space readout, or the factors of y and x.
        subject_pattern: Regular expression that groups scans into subjects.

    Returns:
        Lines for a terminal. They contain paths and subject names.
    """
    path, sinogram = Path(path), sinogram or SinogramOptions()
    open_scan = partial(open_kspace, axes=axes, key=key, oversampling=oversampling)
    if path.is_dir() and not sinogram.list_specified_names():
        files, images = find_kspace(path, axes=axes, key=key)
        if files:
            return _describe_kspace_directory(
                list(map(open_scan, files)), images, path, subject_pattern
            )
    input_type = resolve_input_kind(
        path, sinogram, KspaceOptions(oversampling=oversampling), axes, key
    )
    if input_type == "image":
        return _describe_images(path, subject_pattern)
    return (
        _describe_sinogram(path, sinogram, axes, key)
        if input_type == "sinogram"
        else _describe_kspace(open_scan(path))
    )


def _describe_images(path: Path, pattern: str | None) -> Iterator[str]:
    discovery = find_scans(path)
    if pattern is None and (groups := find_projection_series(discovery.scans, path)):
        yield from _describe_projection_series(groups, path)
        yield from (f"skipped {file}: {reason}" for file, reason in discovery.skipped)
        return
    masks = [scan for scan in discovery.scans if is_annotation(scan, path)]
    scans = [scan for scan in discovery.scans if scan not in masks]
    names, summary_line = _identify_subjects(scans, path, pattern)
    for scan, name in zip(scans, names, strict=True):
        notes = (find_window(scan).reason, *scan.notes)
        slices, rows, columns = scan.shape
        slices //= scan.volumes
        spacing = " x ".join(f"{length:.3g}" for length in scan.spacing_mm)
        format_label = " ".join(filter(None, (scan.format, scan.modality)))
        yield str(scan.path) + (f" ({scan.frames[0].label})" if scan.frames else "")
        shape = f"{slices} x {rows} x {columns}"
        yield f"  subject {name}: {format_label}, {shape} voxels of {spacing} mm"
        yield from _describe_volumes(scan)
        yield from _format_notes(notes)
        if scan.stored_channels > 1:
            yield "  infer and simulate keep colour and transparency when they write .png or .tif"
    reason = "its modality or pixel values mark it as a mask or label map"
    yield from (f"skipped {scan.path}: {reason}" for scan in masks)
    yield from (f"skipped {file}: {reason}" for file, reason in discovery.skipped)
    yield summary_line


def _format_notes(notes: Iterable[str]) -> Iterator[str]:
    """Indent each note, and prefix each warning with its severity."""
    return (
        f"  {format_message(note) if isinstance(note, WarningMessage) else note}" for note in notes
    )


def _describe_volumes(scan: Scan) -> Iterator[str]:
    if scan.volumes > 1:
        yield (
            f"  {scan.volumes} volumes (echoes, repetitions or time frames) "
            f"of {scan.shape[0] // scan.volumes} slices each"
        )


def _describe_projection_series(groups: dict[str, list[Scan]], path: Path) -> Iterator[str]:
    counts = ", ".join(
        f"{'views' if role == 'data' else role}: {len(groups[role])}"
        for role in ("data", "flats", "darks")
        if role in groups
    )
    _, rows, columns = groups["data"][0].shape
    yield str(path)
    yield f"  apparently the {rows} x {columns} projections of one CT scan; {counts}"
    yield "  add --angles, such as --angles 0:180, to inspect or reconstruct them as one scan"
    yield "  train and compare take them for images, which data.subject_pattern groups"


def _identify_subjects(scans: list[Scan], root: Path, pattern: str | None) -> tuple[list[str], str]:
    """Return the subject name of each scan, and a summary line with the counts."""
    try:
        names = infer_subject_names([(scan, root) for scan in scans], pattern)
    except InputError as error:
        if pattern is not None:
            raise
        return ["unknown"] * len(scans), f"scans: {len(scans)}, subjects: unknown. {error}"
    counts = f"scans: {len(names)}, subjects: {len(set(names))}"
    return names, counts + " (data.subject_pattern regroups them)" * (pattern is None)


def _describe_sinogram(
    path: Path, options: SinogramOptions, axes: str | None, key: str | None
) -> Iterator[str]:
    scan = read_projections(path, options, axes=axes, key=key)
    geometry_estimate = GeometryEstimate(scan, options)
    rows, views, bins = scan.shape
    row_label = "rows" if scan.settings.beam == "cone" else "slices"
    yield str(path)
    yield f"  sinogram: {rows} {row_label}, {views} views, {bins} bins"
    yield f"  {scan.format}: {scan.data.label} is {scan.data.dtype}, read as " + (
        "counts" if scan.flat_field else "line integrals"
    )
    yield from (f"  {line}" for line in geometry_estimate.describe_geometry())
    if photons := scan.settings.photons:
        yield f"  iterative methods weigh each ray by its count, of {photons:,.0f} in the open beam"
    yield from _format_notes(geometry_estimate.notes)
    if geometry_estimate.sample_masker and (
        faults := geometry_estimate.sample_masker.describe_faults()
    ):
        yield f"  warning: infer masks faulty rays; in {len(scan.sample)} of {rows} rows: {faults}"


def _describe_kspace_directory(
    scans: list[RawScan], images: list[Path], root: Path, pattern: str | None
) -> Iterator[str]:
    names, summary_line = _identify_subjects([scan.header for scan in scans], root, pattern)
    for scan, name in zip(scans, names, strict=True):
        yield from _describe_kspace(scan)
        yield f"  subject {name}"
    yield from (f"{image} is an image; train and compare take one kind" for image in images)
    yield summary_line


def _describe_kspace(scan: RawScan) -> Iterator[str]:
    slice_count, coil_count, rows, columns = scan.shape
    middle_slice = next(islice(scan.slices(), slice_count // 2, None))
    kspace = torch.from_numpy(middle_slice.kspace)[None]
    mask, nonzero = infer_sampling_mask(kspace), (kspace != 0).any(1, keepdim=True)
    spacing = " x ".join(f"{length:.3g}" for length in scan.header.spacing_mm)
    yield str(scan.header.path)
    shape = f"{slice_count} slices, {coil_count} coils, {rows} x {columns}"
    yield f"  k-space, taken as centred: {shape}"
    yield "  {}: images of {} x {}, with voxels of {} mm".format(scan.format, *scan.kept, spacing)
    yield from _describe_volumes(scan.header)
    yield from _format_notes(scan.notes)
    sampled_fraction = float(nonzero.sum() / (nonzero.sum() + (~mask).sum()).clamp(min=1))
    yield f"  zeros are taken as unsampled: {sampled_fraction:.1%} was measured"
    if (mask != nonzero).any():
        yield "  the empty margins are taken as zero padding, and are not filled in"
    if is_undersampled(mask):
        yield "  there is no full reference: train and compare go by held-out samples"
    if scan.noise_covariance is not None:
        yield "  the coils are whitened by the file's noise records"
    if middle_slice.reference is not None:
        mask = infer_sampling_mask(torch.from_numpy(middle_slice.reference)[None])
    try:
        acs_size = require_acs_size(mask[0, 0])
        origin = "" if middle_slice.reference is None else " of a separate scan"
        yield f"  coil maps come from the central {acs_size[0]} x {acs_size[1]} samples{origin}"
    except InputError as error:
        yield f"  {error}"
