"""Siemens raw data, with `twixtools` for the layout of records and the protocol's syntax."""

import io
import re
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.files.opening import report_read_errors
from ddl_torch.io.mri.acquisitions import (
    CALIBRATION,
    IMAGE_AND_CALIBRATION,
    NOISE,
    RECORD_DTYPE,
    Acquisitions,
    decode_roles,
    has_bit,
    has_role,
)
from ddl_torch.io.mri.free_counters import SEGMENT, assign_free_counters
from ddl_torch.io.mri.grid import EncodingExtent
from ddl_torch.io.mri.ismrmrd_header import require_supported_encoding
from ddl_torch.io.mri.sequence_parameters import SequenceParameters
from ddl_torch.messages import WarningMessage

_ROLE_BY_FLAG = {
    "PATREFSCAN": CALIBRATION,
    "PATREFANDIMASCAN": IMAGE_AND_CALIBRATION,
    "RTFEEDBACK": "feedback",
    "HPFEEDBACK": "feedback",
    "PHASCOR": "phase-correction",
    "PHASESTABSCAN": "phase-stabilisation",
    "REFPHASESTABSCAN": "phase-stabilisation",
    "RETRO_DUMMYSCAN": "dummy",
    "noname60": "vendor-specific",
    "NOISEADJSCAN": NOISE,
}
_COUNTER_FIELDS = {"slice": "Sli", "echo": "Eco", "phase": "Phs", "repetition": "Rep", "set": "Set"}
_PATIENT_AXES = ("Sag", "Cor", "Tra")
_TRAJECTORIES = {1: "cartesian", 2: "radial", 4: "spiral", 8: "BLADE"}
_SEPARATE_CALIBRATION_MODES = (0x4, 0x40, 0x80, 0x100)
_NOISE_RECORD_US = 7680  # duration, independent of the number of samples
# { "element" } { FFT scale } { real part } { imaginary part }, where a zero is left empty.
_COIL_FACTOR_PATTERN = re.compile(r'\{\s*"([^"]*)"\s*\}' + r"\s*\{([-+.\deE\s]*)\}" * 3)


def read_acquisitions(path: Path) -> Acquisitions:
    """Read the protocol and the record headers of a Siemens file.

    The last measurement is the scan. Earlier ones are adjustments, which may supply its noise.

    Args:
        path: The .dat file.

    Returns:
        The acquisitions, with lines and partitions counted from DC.

    Raises:
        InputError: `twixtools` is not installed, or the file is corrupt or not supported.
    """
    try:
        from twixtools import helpers
    except ImportError as error:
        raise InputError(
            f"{path} is Siemens raw data, which needs twixtools; run `pip install twixtools`."
        ) from error
    with report_read_errors(path), path.open("rb") as file:
        is_ve = helpers.idea_version_check(file)[0]
        *adjustment_ranges, (start, stop) = _read_measurement_ranges(
            file, is_ve, path.stat().st_size
        )
        protocol = _read_protocol(file, start, stop)
        settings = protocol["MeasYaps"]
        trajectory = _TRAJECTORIES.get(_get_number(settings, "sKSpace/ucTrajectory", 1), "other")
        multiband_factor = _get_number(settings, "sSliceAcceleration/lMultiBandFactor", 1)
        require_supported_encoding(path, trajectory, multiband_factor)
        record_headers, offsets, has_end_record = _read_record_headers(file, start, stop, is_ve)
        table = _build_table(
            record_headers, offsets, _get_number(settings, "sRXSPEC/alDwellTime/0", 0) / 1000
        )
        notes = [f"measurements before the last give only noise: {len(adjustment_ranges)}"] * bool(
            adjustment_ranges
        )
        if not has_end_record:
            text = "the measurement has no end record (ACQEND); the file may be truncated"
            notes.append(WarningMessage(text))
        # Record positions exclude the table offset, which the frame of reference includes.
        table["position"] += [
            _get_number(settings, f"lScanRegionPos{axis}", 0) for axis in _PATIENT_AXES
        ]
        counters = {f"Id{letter}": record_headers["Counter"][f"Id{letter}"] for letter in "abcde"}
        counters[SEGMENT] = record_headers["Counter"]["Seg"]
        notes += assign_free_counters(table, record_headers["Counter"]["Ave"], counters)
        factors = _find_correction_factors(protocol, record_headers, notes)
        while adjustment_ranges and not has_role(table, NOISE).any():
            adjustment = _build_table(
                *_read_record_headers(file, *adjustment_ranges.pop(), is_ve)[:2], 0
            )
            table = np.concatenate([adjustment[has_role(adjustment, NOISE)], table])
        config = protocol.get("Config", {})
        return Acquisitions(
            path,
            "Siemens",
            table,
            partial(_read_samples, path, is_ve, factors),
            _parse_extents(protocol),
            separate_calibration=_get_number(settings, "sPat/ucRefScanMode", 1)
            in _SEPARATE_CALIBRATION_MODES,
            is_mirrored=True,
            subject=str(config.get("PatientID") or "") or None,
            notes=tuple(notes),
            sequence=_parse_sequence(settings, echo_count=int(table["echo"].max(initial=0)) + 1),
            frame_of_reference_uid=str(config.get("FrameOfReference", "")),
        )


def _read_measurement_ranges(file: IO[bytes], is_ve: bool, file_size: int) -> list[tuple[int, int]]:
    from twixtools.hdr_def import MultiRaidFileHeader

    if not is_ve:
        return [(0, file_size)]
    index = np.frombuffer(file.read(MultiRaidFileHeader.itemsize), MultiRaidFileHeader)[0]
    entries = index["entry"][: index["hdr"]["count_"]][["off_", "len_"]].tolist()
    if not entries:
        raise ValueError("it is not Siemens raw data")
    return [(start, start + length if length else file_size) for start, length in entries]


def _read_header_length(file: IO[bytes], start: int) -> int:
    file.seek(start)
    return int.from_bytes(file.read(4), "little")


def _read_protocol(file: IO[bytes], start: int, stop: int) -> dict[str, Any]:
    from twixtools.twixprot import parse_twix_hdr

    text = file.read(min(_read_header_length(file, start), stop - start, 2**26))
    # The parser builds lists as long as their highest index.
    if b"MeasYaps\0" not in text or re.search(rb"\[0*[1-9]\d{5,}\]\S*\s*=", text):
        raise ValueError("it is not Siemens raw data, or its protocol is damaged")
    file.seek(start)
    with redirect_stdout(io.StringIO()):
        return parse_twix_hdr(file)


def _get_number(section: Any, path: str, default: float) -> Any:
    """Look up a number by its path, or return `default`: protocols omit zero or unused values."""
    try:
        for name in path.split("/"):
            section = section[int(name) if name.isdigit() else name]
    except LookupError:
        return default
    return section if isinstance(section, int | float) else default


def _parse_sequence(settings: dict[str, Any], echo_count: int) -> SequenceParameters:
    """Read TE, TR and the flip angle. Protocol times are in µs, and lists have stale entries."""
    return SequenceParameters(
        echo_times_ms=tuple(
            _get_number(settings, f"alTE/{i}", 0) / 1000 for i in range(echo_count)
        ),
        repetition_times_ms=(_get_number(settings, "alTR/0", 0) / 1000,),
        flip_angles_deg=(_get_number(settings, "adFlipAngleDegree/0", 0),),
    )


def _find_correction_factors(
    protocol: dict[str, Any], record_headers: np.ndarray, notes: list[str]
) -> np.ndarray | None:
    """Return the (coil, 1) gains of records flagged RAWDATACORRECTION, if any are and have them."""
    from twixtools.mdh_def import mask_dict

    flagged = has_bit(record_headers["EvalInfoMask"], mask_dict["RAWDATACORRECTION"])
    if not flagged.any():
        return None
    text = "".join(value for name, value in protocol.items() if name.endswith("_raw"))
    # Each list follows its own field declarations, in the order of the receive channels.
    for section in text.split('"dRawDataCorrectionFactorIm"')[1:]:
        entries = _COIL_FACTOR_PATTERN.findall(section.partition("<Param")[0])
        factors = [complex(*(float(part.strip() or 0) for part in entry[2:])) for entry in entries]
        if all(factors) and (record_headers["UsedChannels"][flagged] == len(factors)).all():
            notes.append(f"records scaled by the raw-data correction factors: {flagged.sum()}")
            return np.array(factors, np.complex64)[:, None]
    text = (
        f"{flagged.sum()} records need raw-data correction factors that the protocol does not "
        "list; they are used as stored, so their gain may differ from the other lines'"
    )
    notes.append(WarningMessage(text))
    return None


def _parse_extents(protocol: dict[str, Any]) -> tuple[EncodingExtent, ...]:
    kspace = protocol["MeasYaps"]["sKSpace"]
    first_slice = protocol["MeasYaps"]["sSliceArray"]["asSlice"][0]
    # The parser returns as text whatever it cannot read as a number.
    depth, height, width = (
        float(first_slice[f"d{n}"]) for n in ("Thickness", "PhaseFOV", "ReadoutFOV")
    )
    base_resolution, line_count = int(kspace["lBaseResolution"]), int(kspace["lPhaseEncodingLines"])
    oversampling_x = _get_number(protocol, "Dicom/flReadoutOSFactor", 2)
    oversampling_y = 1 + _get_number(
        kspace, "dPhaseOversamplingForDialog", _get_number(protocol, "Dicom/flPhaseOS", 0)
    )
    oversampling_z = 1 + _get_number(kspace, "dSliceOversamplingForDialog", 0)
    partition_count, image_count = (
        _get_number(kspace, name, 1) for name in ("lPartitions", "lImagesPerSlab")
    )
    return (
        EncodingExtent(partition_count, depth * oversampling_z, image_count, depth),
        EncodingExtent(
            line_count, height * oversampling_y, round(base_resolution * height / width), height
        ),
        EncodingExtent(
            round(base_resolution * oversampling_x), width * oversampling_x, base_resolution, width
        ),
    )


def _read_record_headers(
    file: IO[bytes], start: int, stop: int, is_ve: bool
) -> tuple[np.ndarray, list[int], bool]:
    """Return the records' headers, their file offsets, and whether an end record follows them.

    `read_twix` would only print a warning at a damaged record, and repeat the one before.
    """
    from twixtools import mdb, mdh_def

    layout = np.dtype(mdh_def.Scan_header if is_ve else mdh_def.VB17_header)
    record_headers: list[bytes] = []
    offsets: list[int] = []
    offset = start + _read_header_length(file, start)
    file_size = file.seek(0, io.SEEK_END)
    while offset < stop:
        record = mdb.Mdb(None, is_ve)
        record.mdh = mdh_def.Scan_header() if is_ve else mdh_def.VB17_header()
        file.seek(offset)
        is_complete = file.readinto(record.mdh) == layout.itemsize  # type: ignore[attr-defined]
        length = int(record.dma_len)
        if is_complete and record.is_flag_set("ACQEND"):
            file.seek(offset + length)
            next_header = file.read(layout.itemsize) if offset + length < stop else b""
            if _continues_scan(bytes(record.mdh), next_header, layout):
                raise ValueError(
                    f"record {len(record_headers) + 1} is an end record, but the scan goes on"
                )
            return np.frombuffer(b"".join(record_headers), layout), offsets, True
        if not is_complete or length < layout.itemsize or offset + length > file_size:
            raise EOFError(f"it is cut short or damaged in record {len(record_headers) + 1}")
        if not record.is_flag_set("SYNCDATA"):
            record_headers.append(bytes(record.mdh))
            offsets.append(offset)
        offset += length
    return np.frombuffer(b"".join(record_headers), layout), offsets, False


def _continues_scan(end_header: bytes, next_header: bytes, layout: np.dtype) -> bool:
    """Return whether `next_header` is the header of the next readout, and not padding."""
    if len(next_header) < layout.itemsize:
        return False
    last, header = np.frombuffer(end_header + next_header, layout)
    is_next = int(header["ScanCounter"]) == int(last["ScanCounter"]) + 1
    return bool(is_next and header["SamplesInScan"] and not int(header["EvalInfoMask"]) & 1)


def _build_table(record_headers: np.ndarray, offsets: list[int], dwell_us: float) -> np.ndarray:
    from twixtools.mdh_def import mask_dict

    flags, counters, slice_data = (
        record_headers["EvalInfoMask"],
        record_headers["Counter"],
        record_headers["SliceData"],
    )
    table = np.zeros(len(record_headers), RECORD_DTYPE)
    table["number"] = offsets
    table["role"] = decode_roles(
        flags, {mask_dict[flag]: role for flag, role in _ROLE_BY_FLAG.items()}
    )
    table["reversed"] = has_bit(flags, mask_dict["REFLECT"])
    table["line"] = counters["Lin"].astype(int) - record_headers["CenterLin"]
    if counters["Par"].any():
        table["partition"] = counters["Par"].astype(int) - record_headers["CenterPar"]
    for column, source_field in _COUNTER_FIELDS.items():
        table[column] = counters[source_field]
    table["coils"], table["samples"] = (
        record_headers["UsedChannels"],
        record_headers["SamplesInScan"],
    )
    table["discard_pre"], table["discard_post"] = (
        record_headers["CutOff"]["Pre"],
        record_headers["CutOff"]["Post"],
    )
    table["centre"] = record_headers["CenterCol"]
    noise_us = _NOISE_RECORD_US / table["samples"].clip(1)
    table["dwell_us"] = np.where(has_role(table, NOISE), noise_us, dwell_us)
    table["position"] = np.stack([slice_data["SlicePos"][name] for name in _PATIENT_AXES], 1)
    table["directions"] = _compute_directions(slice_data["Quaternion"])
    return table


def _compute_directions(quaternions: np.ndarray) -> np.ndarray:
    """Convert quaternions to rows of slice, phase and readout directions; zeros where unset.

    Each quaternion rotates (phase, readout, slice) into patient coordinates.
    """
    from scipy.spatial.transform import Rotation

    directions = np.zeros((len(quaternions), 3, 3))
    if (is_valid := np.isclose(np.linalg.norm(quaternions, axis=1), 1, atol=1e-2)).any():
        matrices = Rotation.from_quat(quaternions[is_valid], scalar_first=True).as_matrix()
        directions[is_valid] = matrices.swapaxes(1, 2)[:, [2, 0, 1]]
    return directions


def _read_samples(
    path: Path, is_ve: bool, factors: np.ndarray | None, rows: np.ndarray
) -> Iterator[np.ndarray]:
    from twixtools.mdb import Mdb

    with path.open("rb") as file:
        for offset in rows["number"].tolist():
            file.seek(offset)
            record = Mdb(file, is_ve)
            needs_scaling = factors is not None and record.is_flag_set("RAWDATACORRECTION")
            yield record.data * factors if needs_scaling else record.data
