"""Assembly of acquisition records, one readout each, into the k-space of images."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.files.opening import report_read_errors, require_finite
from ddl_torch.io.metadata import VolumeMetadata
from ddl_torch.io.mri.grid import EncodingExtent, Grid, Oversampling, X, Z, is_contiguously_sampled
from ddl_torch.io.mri.raw_scan import Block, BlockGeometry, RawScan, create_raw_scan
from ddl_torch.io.mri.reversed_readouts import flip_centres
from ddl_torch.io.mri.sequence_parameters import SequenceParameters
from ddl_torch.messages import WarningMessage

# Records with any other role are skipped, and a note reports their count by role.
IMAGE, CALIBRATION, IMAGE_AND_CALIBRATION, NOISE = (
    "image",
    "calibration",
    "image and calibration",
    "noise",
)
VOLUME_COUNTERS = ("repetition", "phase", "set", "other", "echo")  # the last changes fastest
_MIN_CALIBRATION_LINES = 8  # required to estimate sensitivity maps

RECORD_DTYPE = np.dtype(
    [
        ("number", "i8"),  # the record index (ISMRMRD) or the file offset (Siemens)
        ("role", "O"),
        *((name, "i4") for name in ("line", "partition")),  # counted from DC
        *((name, "i4") for name in ("slice", *VOLUME_COUNTERS)),
        *((name, "i4") for name in ("coils", "samples", "discard_pre", "discard_post")),
        ("centre", "i4"),  # index of DC; `assemble_scan` converts it from stored to flipped order
        ("reversed", "?"),
        ("dwell_us", "f4"),
        ("position", "f8", 3),
        ("directions", "f8", (3, 3)),  # as rows: slice, phase and readout
    ]
)


@dataclass(frozen=True)
class Acquisitions:
    """A format-independent table of readouts, whose samples are read lazily.

    Attributes:
        path: The raw data file.
        format: The name of the file format.
        table: One `RECORD_DTYPE` row for each readout.
        read_samples: Yields a (coil, sample) array for each of the given rows, which must be in the
            order of `table`.
        extents: The encoding along z, y and x.
        separate_calibration: Whether the header declares a separate calibration scan.
        is_mirrored: Whether pixels run against the records' direction vectors. True for Siemens,
            whose Fourier sign convention is the opposite of this package's.
        subject: The patient ID, if known.
        notes: The reader's messages.
        sequence: Echo times, repetition times and flip angles.
        frame_of_reference_uid: The DICOM frame of reference of the positions.
    """

    path: Path
    format: str
    table: np.ndarray
    read_samples: Callable[[np.ndarray], Iterable[np.ndarray]]
    extents: tuple[EncodingExtent, ...]
    separate_calibration: bool
    is_mirrored: bool
    subject: str | None
    notes: tuple[str, ...] = ()
    sequence: SequenceParameters = field(default_factory=SequenceParameters)
    frame_of_reference_uid: str | None = None


def decode_roles(flags: np.ndarray, role_by_bit: dict[int, str]) -> np.ndarray:
    """Decode the role of each record from its flags.

    Args:
        flags: (records,) uint64 bit fields.
        role_by_bit: The role for each bit index. If several bits are set, the last entry applies.

    Returns:
        (records,) role names; `IMAGE` where none of the bits is set.
    """
    roles = np.full(len(flags), IMAGE, object)
    for bit, role in role_by_bit.items():
        roles[has_bit(flags, bit)] = role
    return roles


def has_bit(flags: np.ndarray, bit: int) -> np.ndarray:
    """Test one bit of each flag word.

    Args:
        flags: (records,) uint64 bit fields.
        bit: The bit index, from 0.

    Returns:
        A (records,) boolean mask.
    """
    return flags & np.uint64(1 << bit) != 0


def has_role(table: np.ndarray, *roles: str) -> np.ndarray:
    """Test which records have one of the given roles.

    Args:
        table: (records,) of `RECORD_DTYPE`.
        *roles: The role names to match.

    Returns:
        A (records,) boolean mask.
    """
    return np.isin(table["role"], roles)


def assemble_scan(acquisitions: Acquisitions, oversampling: Oversampling) -> RawScan:
    """Sort acquisitions into a lazy scan. Repeated lines are averaged; counters become volumes.

    Args:
        acquisitions: The records of one file.
        oversampling: The factor of the readout, or those of both in-plane axes. None uses the
            header.

    Returns:
        The scan, with slices sorted by position where the geometry is known.

    Raises:
        InputError: The records hold no image, are inconsistent, or come from EPI.
    """
    path, table = acquisitions.path, acquisitions.table.copy()
    if not has_role(table, IMAGE, IMAGE_AND_CALIBRATION).any():
        raise InputError(f"{path} holds no image records; give the scan's main measurement.")
    skipped_counts = Counter(
        table["role"][~has_role(table, IMAGE, IMAGE_AND_CALIBRATION, CALIBRATION, NOISE)]
    )
    notes = [
        *acquisitions.notes,
        *(
            f"{role} records are skipped: {record_count}"
            for role, record_count in skipped_counts.items()
        ),
    ]
    if acquisitions.is_mirrored:
        table["directions"] *= -1
        notes.append("by Siemens' Fourier sign, pixels run against the records' directions")
    _resolve_centres(acquisitions, table, notes)
    lines, calibration = _split_calibration_records(table, acquisitions.separate_calibration, notes)
    coil_count = _validate_coil_count(path, np.concatenate([lines, calibration]))
    images = _group_images(path, lines, notes)
    grid = Grid(
        tuple(extent.to_grid_axis() for extent in _expand_extents(acquisitions, lines)), readout=X
    )
    grid.validate_size(path, coil_count, coil_count * int(lines["samples"].sum()))
    slice_axis = X if any(map(_has_gaps_along_z, images.values())) else Z
    grid = replace(grid, slice_axis=slice_axis).apply_oversampling(oversampling)
    _report_partial_coverage(lines, grid, notes)
    slice_numbers, placement = _sort_slices(lines, grid, notes)
    volumes = _list_complete_volumes(path, images, slice_numbers, notes)
    get_reference_rows = _create_reference_lookup(table, lines, calibration, images, notes)

    def iterate_blocks() -> Iterator[Block]:
        for rows in (images[(*volume, index)] for volume in volumes for index in slice_numbers):
            reference = get_reference_rows(rows)
            yield (
                _read_block(acquisitions, rows, grid),
                _read_block(acquisitions, reference, grid) if len(reference) else None,
            )

    return create_raw_scan(
        (path,),
        acquisitions.format,
        grid,
        iterate_blocks,
        block_count=len(slice_numbers),
        coil_count=coil_count,
        volume_count=len(volumes),
        volume_metadata=_describe_volumes(acquisitions.sequence, volumes),
        geometry=placement,
        noise_covariance=_estimate_noise_covariance(acquisitions, lines[0], notes),
        subject=acquisitions.subject,
        frame_of_reference_uid=acquisitions.frame_of_reference_uid,
        notes=notes,
    )


def _group_rows(rows: np.ndarray, *fields: str) -> dict[tuple[int, ...], np.ndarray]:
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, key in enumerate(rows[list(fields)].tolist()):
        groups.setdefault(key, []).append(index)
    return {key: rows[indices] for key, indices in groups.items()}


def _collect_unique_keys(rows: np.ndarray, *fields: str) -> set[tuple[int, ...]]:
    return set(rows[list(fields)].tolist())


def _compute_readout_range(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and stop index of each readout's retained samples, relative to DC."""
    discard_counts = rows["discard_pre"], rows["discard_post"]
    before, after = np.where(rows["reversed"], discard_counts[::-1], discard_counts)
    return before - rows["centre"], rows["samples"] - after - rows["centre"]


def _resolve_centres(acquisitions: Acquisitions, table: np.ndarray, notes: list[str]) -> None:
    """Make `table["centre"]` the index of DC in each readout, once reversed ones are flipped."""
    is_used = has_role(table, IMAGE, IMAGE_AND_CALIBRATION, CALIBRATION)
    is_unset = is_used & (table["centre"] == 0)
    if table["reversed"][has_centre := is_used & ~is_unset].any():
        with report_read_errors(acquisitions.path):
            centres = flip_centres(
                table[has_centre], acquisitions.read_samples, is_siemens=acquisitions.is_mirrored
            )
        table["centre"][has_centre] = centres
    if is_unset.any():
        table["centre"][is_unset] = table["samples"][is_unset] // 2
        notes.append("records give no centre sample; their middle is assumed")


def _split_calibration_records(
    table: np.ndarray, is_separate: bool, notes: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the image records and the records of a separate calibration scan."""
    lines, calibration_only = (
        table[has_role(table, IMAGE, IMAGE_AND_CALIBRATION)],
        table[has_role(table, CALIBRATION)],
    )
    if not len(calibration_only):
        return lines, calibration_only
    # A line that has both roles implies a separate calibration scan, whatever the header says.
    key_fields = ("slice", *VOLUME_COUNTERS, "partition", "line")
    # Calibration lines under counters that no image has would form a low-resolution volume.
    is_separate |= not _collect_unique_keys(
        calibration_only, *key_fields[:-2]
    ) <= _collect_unique_keys(lines, *key_fields[:-2])
    if not is_separate and _collect_unique_keys(lines, *key_fields).isdisjoint(
        _collect_unique_keys(calibration_only, *key_fields)
    ):
        notes.append("embedded calibration lines are used as image data too")
        return table[has_role(table, IMAGE, IMAGE_AND_CALIBRATION, CALIBRATION)], calibration_only[
            :0
        ]
    notes.append(
        "records of a separate calibration scan serve only for calibration: "
        f"{len(calibration_only)}"
    )
    calibration = table[has_role(table, CALIBRATION, IMAGE_AND_CALIBRATION)]
    for name in ("line", "partition"):
        low, high = int(calibration[name].min()), int(calibration[name].max())
        if abs(low + high) > (high - low) / 2 + 1:
            calibration[name] -= (low + high + 1) // 2
            notes.append(f"calibration {name}s are numbered on their own; their middle is DC")
    return lines, calibration


def _validate_coil_count(path: Path, rows: np.ndarray) -> int:
    start, stop = _compute_readout_range(rows)
    if (start >= stop).any() or rows["coils"].min() < 1:
        raise InputError(f"{path} has image records without samples; convert the scan again.")
    if np.ptp(rows["coils"]):
        raise InputError(
            f"{path} mixes records of {rows['coils'].min()} and {rows['coils'].max()} coils; "
            "keep one scan in the file."
        )
    return int(rows["coils"][0])


def _group_images(
    path: Path, lines: np.ndarray, notes: list[str]
) -> dict[tuple[int, ...], np.ndarray]:
    images = _group_rows(lines, *VOLUME_COUNTERS, "slice")
    if any(0 < rows["reversed"].sum() < len(rows) for rows in images.values()):
        raise InputError(
            f"{path} alternates its readout direction within an image, as EPI does, which is not "
            "read; correct its phase elsewhere and save Cartesian k-space."
        )
    if lines["reversed"].any():
        notes.append("reversed readouts are flipped, without phase correction")
    repeat_counts = Counter(lines[["slice", *VOLUME_COUNTERS, "partition", "line"]].tolist())
    if (max_repeat_count := max(repeat_counts.values())) > 1:
        notes.append(f"lines that were measured up to {max_repeat_count} times are averaged")
    return images


def _expand_extents(acquisitions: Acquisitions, lines: np.ndarray) -> list[EncodingExtent]:
    """Enlarge encoded sizes that count only acquired samples, so that DC can be centred."""
    extents, (start, stop), expanded = acquisitions.extents, _compute_readout_range(lines), []
    # A reversed readout may end on the Nyquist sample, which an even grid holds only at its start.
    last = stop - 1 - (lines["reversed"] & (2 * (stop - 1) == extents[X].encoded_size))
    offsets = lines["partition"], lines["line"], np.concatenate([start, last])
    for extent, axis_offsets in zip(extents, offsets, strict=True):
        required_size = max(-2 * int(axis_offsets.min()), 2 * int(axis_offsets.max()) + 1)
        if required_size > 2 * extent.encoded_size + 2:
            raise InputError(
                f"{acquisitions.path} has records far outside its encoded matrix of "
                f"{extent.encoded_size}; it is damaged, or its header belongs to another scan."
            )
        is_large_enough = required_size <= extent.encoded_size
        expanded.append(
            extent
            if is_large_enough
            else extent._replace(encoded_size=required_size + required_size % 2)
        )
    if not lines["partition"].any():
        expanded[Z] = EncodingExtent(1, extents[Z].recon_mm, 1, extents[Z].recon_mm)
    elif extents[Z].encoded_size == 1:
        raise InputError(
            f"{acquisitions.path} has records of several partitions but a 2D header; "
            "correct the header, or number them as slices."
        )
    return expanded


def _has_gaps_along_z(rows: np.ndarray) -> bool:
    z, y = rows["partition"] - rows["partition"].min(), rows["line"] - rows["line"].min()
    sampled = np.zeros((z.max() + 1, y.max() + 1), bool)
    sampled[z, y] = True
    return not is_contiguously_sampled(sampled, 0)


def _report_partial_coverage(lines: np.ndarray, grid: Grid, notes: list[str]) -> None:
    start, stop = _compute_readout_range(lines)
    offsets_by_axis = {"partitions": lines["partition"], "lines": lines["line"]}
    offsets_by_axis["readout samples"] = np.array([start.min(), stop.max() - 1])
    for (name, offsets), axis in zip(offsets_by_axis.items(), grid.axes, strict=True):
        low, high = int(offsets.min()), int(offsets.max())
        if high - low + 1 < 0.95 * axis.size:
            notes.append(f"{name} reach from {low} to {high} around DC, on a grid of {axis.size}")


def _sort_slices(
    lines: np.ndarray, grid: Grid, notes: list[str]
) -> tuple[list[int], BlockGeometry | None]:
    numbers, first_indices, slice_indices = np.unique(
        lines["slice"], return_index=True, return_inverse=True
    )
    centres, directions = lines["position"][first_indices], lines["directions"][first_indices]
    with np.errstate(invalid="ignore"):
        offset_mm = np.abs(lines["position"] - centres[slice_indices]).max()
        direction_change = np.abs(lines["directions"] - directions[slice_indices]).max()
    if offset_mm > 1 or direction_change > 0.02:
        text = (
            "records with one slice number differ in position or orientation, and the first one's "
            "is used for all; unless that is motion correction, give each plane its own number"
        )
        notes.append(WarningMessage(text))
    axes = directions[0]
    if not (np.isfinite(centres).all() and np.allclose(axes @ axes.T, np.eye(3), atol=1e-2)):
        problem = "records give no orientation"
    elif not np.allclose(directions, axes, atol=1e-2):
        problem = "slices differ in orientation"
    else:
        normal_offsets = centres @ BlockGeometry(centres, axes).compute_normal(grid)
        order = np.argsort(normal_offsets)
        if (np.diff(normal_offsets[order]) > 1e-3).all():
            if (np.diff(order) < 0).any():
                notes.append("slices are sorted by position")
            return numbers[order].tolist(), BlockGeometry(centres[order], axes)
        problem = "slices share a position"
    notes.append(f"{problem}; slices follow their numbers, with unknown orientation and position")
    return numbers.tolist(), None


def _list_complete_volumes(
    path: Path,
    images: dict[tuple[int, ...], np.ndarray],
    slice_numbers: list[int],
    notes: list[str],
) -> list[tuple[int, ...]]:
    counts = Counter(key[:-1] for key in images)
    volumes = sorted(volume for volume, count in counts.items() if count == len(slice_numbers))
    if not volumes:
        raise InputError(
            f"{path} has no echo, phase, set or repetition with all its {len(slice_numbers)} "
            "slices; save them as separate files."
        )
    if len(volumes) < len(counts):
        skipped_count = len(counts) - len(volumes)
        notes.append(WarningMessage(f"volumes that lack slices are skipped: {skipped_count}"))
    if len(volumes) > 1:
        values = zip(VOLUME_COUNTERS, map(set, zip(*volumes, strict=True)), strict=True)
        order = " x ".join(
            f"{name} ({len(unique_values)})"
            for name, unique_values in values
            if len(unique_values) > 1
        )
        notes.append(f"{len(volumes)} volumes follow one another: {order}, then slices")
    return volumes


def _describe_volumes(
    sequence: SequenceParameters, volumes: list[tuple[int, ...]]
) -> tuple[VolumeMetadata, ...]:
    """Each (repetition, cardiac phase) is one time frame."""
    frames = sorted({volume[:2] for volume in volumes})
    time_indices = {frame: index for index, frame in enumerate(frames)} if len(frames) > 1 else {}
    return sequence.describe_volumes(
        [volume[-1] for volume in volumes], [time_indices.get(volume[:2]) for volume in volumes]
    )


def _create_reference_lookup(
    table: np.ndarray,
    lines: np.ndarray,
    calibration: np.ndarray,
    images: dict[tuple[int, ...], np.ndarray],
    notes: list[str],
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from an image's records to its calibration records, possibly empty."""
    if len(calibration):
        scans = _group_rows(calibration, *VOLUME_COUNTERS, "slice")
        by_slice = {key[-1]: scans[key] for key in sorted(scans, reverse=True)}
        return lambda rows: scans.get(
            rows[[*VOLUME_COUNTERS, "slice"]][0].item(), by_slice.get(rows["slice"][0], rows[:0])
        )
    series_fields = ("set", "other", "echo", "slice")
    frames = _group_rows(lines, *series_fields)
    first_image = next(iter(images.values()))
    frame_lines = _collect_unique_keys(first_image, "partition", "line")
    series_lines = _collect_unique_keys(
        frames[first_image[list(series_fields)][0].item()], "partition", "line"
    )
    if has_role(table, CALIBRATION, IMAGE_AND_CALIBRATION).any() or len(series_lines) < 1.5 * len(
        frame_lines
    ):
        return _create_cross_volume_lookup(images, notes)
    notes.append("frames interleave their lines; the nearest of each serves for calibration")

    def select_nearest_rows(rows: np.ndarray) -> np.ndarray:
        series_rows = frames[rows[list(series_fields)][0].item()]
        series_rows = series_rows[np.argsort(abs(series_rows["number"] - rows["number"].mean()))]
        _, first_indices = np.unique(series_rows[["partition", "line"]], return_index=True)
        return series_rows[first_indices][np.argsort(series_rows["number"][first_indices])]

    return select_nearest_rows


def _create_cross_volume_lookup(
    images: dict[tuple[int, ...], np.ndarray], notes: list[str]
) -> Callable[[np.ndarray], np.ndarray]:
    """Use another volume of the slice as the reference of an image without calibration lines."""
    widths = {key: _count_central_lines(rows) for key, rows in images.items()}
    widest_keys: dict[int, tuple[int, ...]] = {}
    for key in sorted(images, key=lambda key: (-widths[key], key)):
        widest_keys.setdefault(key[-1], key)
    references = {
        key: images[widest_keys[key[-1]]]
        for key, width in widths.items()
        if width < _MIN_CALIBRATION_LINES and widths[widest_keys[key[-1]]] > 2 * max(1, width)
    }
    if references:
        notes.append(f"images that are calibrated by another volume's lines: {len(references)}")
    return lambda rows: references.get(rows[[*VOLUME_COUNTERS, "slice"]][0].item(), rows[:0])


def _count_central_lines(rows: np.ndarray) -> int:
    """Count the consecutive lines around DC; in 3D, the fewer of those along y and along z."""
    counts = []
    for axis, other in (("line", "partition"), ("partition", "line")):
        if axis == "line" or rows[axis].any():
            indices = set(rows[axis][rows[other] == 0].tolist())
            above = next(index for index in itertools.count() if index not in indices)
            below = next(index for index in itertools.count() if -index - 1 not in indices)
            counts.append(above + below)
    return min(counts)


def _read_block(acquisitions: Acquisitions, rows: np.ndarray, grid: Grid) -> np.ndarray:
    """Read (coil, z, y, x) k-space. Samples outside the grid are surplus calibration data."""
    depth, height, width = shape = [axis.size for axis in grid.axes]
    total = np.zeros((rows["coils"][0], *shape), np.complex64)
    counts = np.zeros(shape, np.float32)
    starts, stops = _compute_readout_range(rows)
    spans = np.stack([starts, stops], 1).clip(-(width // 2), width - width // 2).tolist()
    line_positions = rows[["partition", "line", "centre", "reversed"]].tolist()
    with report_read_errors(acquisitions.path):
        for samples, (z, y, centre, is_reversed), (start, stop) in zip(
            acquisitions.read_samples(rows), line_positions, spans, strict=True
        ):
            z, y = z + depth // 2, y + height // 2
            if 0 <= z < depth and 0 <= y < height:
                x = slice(start + width // 2, stop + width // 2)
                samples = samples[:, ::-1] if is_reversed else samples
                total[:, z, y, x] += samples[:, centre + start : centre + stop]
                counts[z, y, x] += 1
        if counts.max() > 1:
            total /= counts.clip(1)
    return total


def _estimate_noise_covariance(
    acquisitions: Acquisitions, image_record: np.void, notes: list[str]
) -> np.ndarray | None:
    rows = acquisitions.table[has_role(acquisitions.table, NOISE)]
    if not len(rows):
        return None
    coil_count, total, sample_count = int(image_record["coils"]), np.zeros((), complex), 0
    rows = rows[rows["coils"] == coil_count]
    with report_read_errors(acquisitions.path):
        for row, samples in zip(rows, acquisitions.read_samples(rows), strict=True):
            noise = samples[:, row["discard_pre"] : row["samples"] - row["discard_post"]]
            require_finite(noise, acquisitions.path)
            noise = noise.astype(complex)
            # Noise power is proportional to bandwidth, and noise records have another dwell time.
            has_dwell_times = row["dwell_us"] > 0 and image_record["dwell_us"] > 0
            scale = row["dwell_us"] / image_record["dwell_us"] if has_dwell_times else 1.0
            total, sample_count = (
                total + scale * noise @ noise.conj().T,
                sample_count + noise.shape[1],
            )
    if sample_count < 2 * coil_count or not total.any():
        notes.append("noise records are skipped: they are too few, all zero or of other coils")
        return None
    notes.append(f"the coils' noise covariance is measured from {sample_count} samples")
    return (total / sample_count).astype(np.complex64)
