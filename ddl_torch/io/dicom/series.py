"""Sorting DICOM frames into stacks."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np

from ddl_torch.io.dicom.frames import Frame, Series, decode_frames
from ddl_torch.io.files.opening import stream_slices
from ddl_torch.io.metadata import VolumeMetadata
from ddl_torch.io.scan import MAX_STEP_ERROR, NO_SPACING_NOTE, Scan, describe_tilt
from ddl_torch.messages import WarningMessage

REPEAT_NOTE = "the series repeats its positions"
_POSITION_TOLERANCE_MM = 1e-3
_AXIAL_ORIENTATION = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0)


def assemble_scans(frames: list[Frame]) -> tuple[list[Scan], list[tuple[Path, str]]]:
    """Group frames by series and grid, and sort each group into volumes.

    Args:
        frames: Frames of any files and series.

    Returns:
        One scan per volume, and the path and reason for each file skipped as a scout or a
        duplicate. Scouts are skipped only if there are other frames.
    """
    has_only_scouts = all(frame.series.is_scout for frame in frames)
    unique_frames: dict[object, Frame] = {}
    scouts: dict[Path, str | None] = {}
    duplicates: dict[Path, str] = {}
    for frame in frames:
        # Some anonymisers give every file the same UID, so it alone does not identify a duplicate.
        identity = (frame.series, frame.sop_instance or frame.source, frame.order, frame.position)
        if frame.series.is_scout and not has_only_scouts:
            scouts[frame.source.path] = frame.series.patient
        elif unique_frames.setdefault(identity, frame) is not frame:
            duplicates[frame.source.path] = "a second copy of a DICOM image"

    scans = []
    for group in _group_by_grid(list(unique_frames.values())):
        notes = ["this is a scout, not a cross-section"] if has_only_scouts else []
        if scout_count := list(scouts.values()).count(group[0].series.patient):
            notes.append(f"scout images skipped: {scout_count}")
        volumes = _split_volumes(group)
        for volume_number, volume in enumerate(volumes, 1):
            repeat_note = f"{REPEAT_NOTE}; this is volume {volume_number} of {len(volumes)}"
            scans.append(_build_scan(volume, [*notes, repeat_note] if len(volumes) > 1 else notes))
    return scans, [*((path, "a DICOM scout") for path in scouts), *duplicates.items()]


def _group_by_grid(frames: list[Frame]) -> list[list[Frame]]:
    """Split by series, then by orientation and pixel size, which vary in their last digits."""
    by_series: dict[Series, list[list[Frame]]] = {}
    for frame in frames:
        groups = by_series.setdefault(frame.series, [])
        if match := next((group for group in groups if _has_same_grid(group[0], frame)), None):
            match.append(frame)
        else:
            groups.append([frame])
    return [group for groups in by_series.values() for group in groups]


def _has_same_grid(first: Frame, second: Frame) -> bool:
    first_grid, second_grid = (
        first.orientation + first.pixel_mm,
        second.orientation + second.pixel_mm,
    )
    return len(first_grid) == len(second_grid) and np.allclose(
        first_grid, second_grid, rtol=0, atol=1e-3
    )


def _compute_directions(frame: Frame) -> np.ndarray:
    """Return the unit directions of the slice, row and column index, as matrix columns."""
    row_direction, column_direction = np.reshape(frame.orientation or _AXIAL_ORIENTATION, (2, 3))
    directions = np.stack(
        [np.cross(row_direction, column_direction), column_direction, row_direction], axis=1
    )
    return directions / np.linalg.norm(directions, axis=0)


def _split_volumes(frames: list[Frame]) -> list[list[Frame]]:
    """Sort along the normal. The n-th frame at each position goes to the n-th volume."""
    frames = sorted(frames, key=lambda frame: (frame.volume.temporal_index or 0, frame.order))
    if not all(frame.position for frame in frames):
        # Without positions, two multi-frame files are not known to be contiguous.
        stacks: dict[object, list[Frame]] = {}
        for frame in frames:
            file = None if frame.index is None else frame.source
            stacks.setdefault((file, frame.volume.temporal_index), []).append(frame)
        return list(stacks.values())
    normal_offsets = (
        np.array([frame.position for frame in frames]) @ _compute_directions(frames[0])[:, 0]
    )
    if all(frame.is_descending for frame in frames):  # keep the order that the file defines
        normal_offsets = -normal_offsets
    sorted_indices = np.argsort(normal_offsets)
    position_groups = np.split(
        sorted_indices,
        np.flatnonzero(np.diff(normal_offsets[sorted_indices]) > _POSITION_TOLERANCE_MM) + 1,
    )
    return [
        [
            frames[np.sort(indices)[volume_index]]
            for indices in position_groups
            if volume_index < len(indices)
        ]
        for volume_index in range(max(map(len, position_groups)))
    ]


def _build_scan(frames: list[Frame], notes: list[str]) -> Scan:
    first, slice_count = frames[0], len(frames)
    directions = _compute_directions(first)
    slice_spacing_mm, offsets = first.slice_mm or 1.0, None
    notes = [*notes, *dict.fromkeys(note for frame in frames for note in frame.notes)]
    if not first.pixel_mm:
        notes.append(NO_SPACING_NOTE)
    position_known = all(frame.position for frame in frames)
    if slice_count > 1 and position_known:
        positions = np.array([frame.position for frame in frames])
        steps = np.abs(np.diff(positions @ directions[:, 0]))
        slice_spacing_mm = float(steps.mean())
        directions[:, 0] = (positions[-1] - positions[0]) / steps.sum()
        offsets = positions - np.linspace(positions[0], positions[-1], slice_count)
        notes += [*describe_tilt(directions), *_describe_slice_steps(steps, first.slice_mm)]
    elif slice_count > 1:
        notes.append(
            f"slices have no positions; they are taken as numbered, {slice_spacing_mm:g} mm apart"
        )
    row_spacing_mm, column_spacing_mm = first.pixel_mm or (1.0, 1.0)
    return Scan(
        path=Path(os.path.commonpath([frame.source.path for frame in frames])),
        shape=(slice_count, *first.series.size),
        format="dicom",
        dtype=first.series.dtype,
        spacing_mm=(slice_spacing_mm, row_spacing_mm, column_spacing_mm),
        modality=first.series.modality,
        units=first.series.units,
        patient=first.series.patient,
        notes=tuple(notes),
        volume_metadata=() if first.volume == VolumeMetadata() else (first.volume,),
        time_step_s=first.time_step_ms and first.time_step_ms / 1000,
        spacing_known=bool(first.pixel_mm),
        # Without positions, the direction in which the slices are stacked is unknown.
        orientation_known=bool(first.orientation) and (position_known or slice_count == 1),
        position_known=position_known,
        slice_thickness_mm=first.thickness_mm,
        frame_of_reference_uid=first.frame_of_reference_uid,
        origin=np.array(first.position or (0.0, 0.0, 0.0)),
        directions=directions,
        offsets=offsets,
        rescaled=any(
            (frame.slope, frame.intercept, abs(frame.value_map.slope)) != (1, 0, 1)
            for frame in frames
        ),
        files=tuple(dict.fromkeys(frame.source.file for frame in frames)),
        frames=tuple(frames),
        reader=create_reader(frames),
    )


def create_reader(frames: list[Frame]) -> Callable[..., Iterator[np.ndarray]]:
    """Create the `Scan.reader` of a DICOM scan.

    Args:
        frames: The scan's frames, in slice order.

    Returns:
        A picklable function that yields the decoded slices, (rows, columns) each.
    """
    frames_by_file = groupby(frames, lambda frame: frame.source)
    return partial(
        stream_slices,
        [(file, partial(decode_frames, list(file_frames))) for file, file_frames in frames_by_file],
    )


def _describe_slice_steps(steps: np.ndarray, nominal_step_mm: float | None) -> Iterator[str]:
    if np.ptp(steps) > MAX_STEP_ERROR * steps.mean():
        yield (
            f"slice steps are uneven, {steps.min():.3g} to {steps.max():.3g} mm; "
            "the spacing is their mean"
        )
        multiples = steps / steps.min()
        if np.allclose(multiples, np.rint(multiples), rtol=0, atol=0.05):
            missing_counts = np.rint(multiples).astype(int) - 1
            if missing_counts.any():
                yield WarningMessage(
                    f"gaps: {np.count_nonzero(missing_counts)}, with {missing_counts.sum()} "
                    "slices missing; check that the series was copied completely"
                )
    elif nominal_step_mm and steps.mean() > 1.5 * nominal_step_mm:
        yield (
            f"slices of {nominal_step_mm:g} mm lie {steps.mean():.3g} mm apart, "
            "with gaps between them"
        )
