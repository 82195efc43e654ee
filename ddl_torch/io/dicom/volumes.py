"""Combining the echoes and time points of a DICOM series into one scan with an outer axis."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from ddl_torch.io.dicom.series import REPEAT_NOTE, create_reader
from ddl_torch.io.metadata import VolumeMetadata
from ddl_torch.io.scan import Scan

_GEOMETRY_TOLERANCE = 1e-2  # mm, for the elements of the affine and for slice positions


def combine_volumes(scans: list[Scan]) -> list[Scan]:
    """Combine the DICOM scans that belong to one series and lie on one grid.

    Series count as one if they share a study, a number and a description.

    Args:
        scans: Scans of any format. Each DICOM scan holds one volume.

    Returns:
        Every other scan unchanged, after the DICOM scans.
    """
    series_keys: dict[str, object] = {}
    groups_by_key: dict[object, list[list[Scan]]] = {}
    for scan in (scan for scan in scans if scan.frames):
        frame = scan.frames[0]
        series_name = (
            frame.series.uid if frame.series_number is None else (frame.study_uid, frame.label)
        )
        key = series_keys.setdefault(frame.series.uid, series_name)
        groups = groups_by_key.setdefault((key, scan.patient, scan.modality, scan.units), [])
        if group := next((group for group in groups if _has_same_grid(group[0], scan)), None):
            group.append(scan)
        else:
            groups.append([scan])
    combined = [
        _concatenate_volumes(group) for groups in groups_by_key.values() for group in groups
    ]
    return combined + [scan for scan in scans if not scan.frames]


def _has_same_grid(first: Scan, second: Scan) -> bool:
    return first.shape == second.shape and all(
        np.allclose(*pair, rtol=0, atol=_GEOMETRY_TOLERANCE)
        for pair in ((first.affine, second.affine), (first.positions, second.positions))
    )


def _concatenate_volumes(volumes: list[Scan]) -> Scan:
    if len(volumes) == 1:
        return volumes[0]
    volumes, metadata = zip(*_sort_volumes(volumes), strict=True)  # type: ignore[assignment]
    first, frames = volumes[0], [frame for volume in volumes for frame in volume.frames]
    notes = dict.fromkeys(note for volume in volumes for note in volume.notes)
    return replace(
        first,
        path=Path(os.path.commonpath([volume.path for volume in volumes])),
        shape=(len(frames), *first.shape[1:]),
        dtype=np.result_type(*(volume.dtype for volume in volumes)),
        notes=(
            *(note for note in notes if not note.startswith(REPEAT_NOTE)),
            f"the series holds {len(volumes)} volumes, such as echoes or time points",
        ),
        volumes=len(volumes),
        volume_metadata=metadata,
        offsets=None if first.offsets is None else np.tile(first.offsets, (len(volumes), 1)),
        rescaled=any(volume.rescaled for volume in volumes),
        files=tuple(dict.fromkeys(file for volume in volumes for file in volume.files)),
        frames=tuple(frames),
        reader=create_reader(frames),
    )


def _sort_volumes(volumes: list[Scan]) -> list[tuple[Scan, VolumeMetadata]]:
    """Sort by instance number, unless that puts a later echo or time point before an earlier."""
    volumes = sorted(volumes, key=lambda volume: min(frame.order for frame in volume.frames))
    metadata = _assign_echo_numbers([volume.frames[0].volume for volume in volumes])
    indices = [(entry.temporal_index or 0, entry.echo_number or 0) for entry in metadata]
    order = list(range(len(volumes)))
    last_time: dict[int, int] = {}
    last_echo: dict[int, int] = {}
    for time_index, echo_number in indices:
        # Without a temporal index, the echoes recur at each time point.
        is_recurrence = not time_index and echo_number in last_time
        if time_index < last_time.get(echo_number, 0) or (
            echo_number < last_echo.get(time_index, 0) and not is_recurrence
        ):
            order.sort(key=indices.__getitem__)
            break
        last_time[echo_number], last_echo[time_index] = time_index, echo_number
    return [(volumes[index], metadata[index]) for index in order]


def _assign_echo_numbers(metadata: list[VolumeMetadata]) -> list[VolumeMetadata]:
    """Number the echoes by their echo time where EchoNumbers does not distinguish them."""
    echo_times = sorted({entry.echo_time_ms or 0.0 for entry in metadata})
    echo_numbers = {entry.echo_number for entry in metadata}
    if len(echo_times) == 1 or (len(echo_numbers) > 1 and None not in echo_numbers):
        return metadata
    return [
        replace(entry, echo_number=echo_times.index(entry.echo_time_ms or 0.0) + 1)
        for entry in metadata
    ]
