"""The JSON record in which our NIfTI, PNG and TIFF files store metadata without a native field."""

import math
from dataclasses import asdict
from typing import Any

from ddl_torch.io.metadata import VolumeMetadata
from ddl_torch.io.scan import Scan

RECORD_KEY = "ddl_torch"


def build_scan_record(scan: Scan) -> dict[str, Any]:
    """Build the JSON record of a PNG or TIFF file.

    Args:
        scan: The scan to be written. Its spacing is omitted if it is only a placeholder.
    """
    record: dict[str, Any] = {"modality": scan.modality, "units": scan.units}
    if scan.spacing_known:
        record["spacing_mm"] = list(map(float, scan.spacing_mm))
    if scan.time_step_s:
        record["time_step_s"] = scan.time_step_s
    return record | encode_volume_metadata(scan)


def encode_volume_metadata(scan: Scan) -> dict[str, Any]:
    """Encode `Scan.volume_metadata` as an entry of the record.

    Args:
        scan: The scan to be written.

    Returns:
        The entry, or an empty dict for a single volume or without metadata.
    """
    if scan.volumes == 1 or not scan.volume_metadata:
        return {}
    return {
        "volume_metadata": [
            {name: float(value) for name, value in asdict(volume).items() if value is not None}
            for volume in scan.volume_metadata
        ]
    }


def decode_volume_metadata(record: dict[str, Any], volume_count: int) -> tuple[VolumeMetadata, ...]:
    """Decode `Scan.volume_metadata` from a record.

    Args:
        record: The parsed JSON record.
        volume_count: The number of volumes in the file.

    Returns:
        One item for each volume, or none if the record describes another number of volumes, as
        after an edit by another program.
    """
    entries = record.get("volume_metadata", [])
    if len(entries) != volume_count:
        return ()
    return tuple(VolumeMetadata(**_convert_numbers(entry)) for entry in entries)


def _convert_numbers(entry: dict[str, Any]) -> dict[str, Any]:
    return {
        name: int(value) if name in ("echo_number", "temporal_index") else float(value)
        for name, value in entry.items()
        if math.isfinite(value)
    }
