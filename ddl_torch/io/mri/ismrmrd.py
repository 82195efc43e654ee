"""ISMRMRD files, read as plain HDF5 because the `ismrmrd` package needs one call per record."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.arrays.hdf5_integrity import check_datatype, open_checked_dataset
from ddl_torch.io.arrays.lazy_array import LazyArray
from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import join_truncated, report_read_errors
from ddl_torch.io.mri.acquisitions import (
    CALIBRATION,
    IMAGE,
    IMAGE_AND_CALIBRATION,
    NOISE,
    RECORD_DTYPE,
    VOLUME_COUNTERS,
    Acquisitions,
    decode_roles,
    has_bit,
    has_role,
)
from ddl_torch.io.mri.free_counters import SEGMENT, assign_free_counters
from ddl_torch.io.mri.ismrmrd_header import Encoding, parse_xml_header, require_supported_encoding

# The standard numbers its flags from 1; these bit indices start at 0.
_ROLE_BY_BIT = {
    19: CALIBRATION,
    20: IMAGE_AND_CALIBRATION,
    22: "navigator",
    23: "phase-correction",
    25: "feedback",
    26: "dummy",
    27: "feedback",
    29: "phase-stabilisation",
    30: "phase-stabilisation",
    18: NOISE,
}
_REVERSED_BIT, _SURFACE_COIL_BIT, _COMPRESSION_BITS = 21, 28, range(52, 56)
_HEADER_FIELDS = {
    "coils": "active_channels",
    "samples": "number_of_samples",
    "centre": "center_sample",
    "dwell_us": "sample_time_us",
    **{name: name for name in ("discard_pre", "discard_post", "position")},
}
_COUNTER_FIELDS = {
    "line": "kspace_encode_step_1",
    "partition": "kspace_encode_step_2",
    "echo": "contrast",
    **{name: name for name in ("slice", "repetition", "phase", "set")},
}
_RECORD_CHUNK_SIZE = 256


def list_acquisition_arrays(arrays: Mapping[str, LazyArray]) -> list[str]:
    """List the datasets that hold ISMRMRD acquisitions.

    Args:
        arrays: The datasets of a file by name.

    Returns:
        The names of those with the fields head, traj and data.
    """
    return [name for name, array in arrays.items() if array.dtype.names == ("head", "traj", "data")]


def read_acquisitions(path: Path, arrays: Mapping[str, LazyArray], key: str | None) -> Acquisitions:
    """Read the XML header and the record headers of an ISMRMRD file.

    Args:
        path: The HDF5 file.
        arrays: Its datasets by name.
        key: The group to read. It may be None if the file holds one scan.

    Returns:
        The acquisitions, with lines and partitions counted from DC.

    Raises:
        InputError: The group or header is missing, or the scan is corrupt or not supported.
    """
    groups = {name.rpartition("/")[0]: name for name in list_acquisition_arrays(arrays)}
    group = next(iter(groups)) if key is None and len(groups) == 1 else (key or "").strip("/")
    if group not in groups:
        raise InputError(
            f"{path} holds the scans {join_truncated(list(groups))}; choose one with --key."
        )
    if (xml := arrays.get(f"{group}/xml".lstrip("/"))) is None:
        raise InputError(f"{path} lacks its XML header; convert the scan again.")
    header = parse_xml_header(xml)
    is_siemens = "siemens" in header.vendor.lower()
    with report_read_errors(path):
        record_headers = _read_record_headers(arrays[groups[group]])
        table = _build_table(record_headers)
        notes = _resolve_surface_coil_flag(
            table, has_bit(record_headers["flags"], _SURFACE_COIL_BIT), is_siemens
        )
        encoding = _centre_on_encoding(
            path, table, record_headers["encoding_space_ref"], header.encodings
        )
        indices = record_headers["idx"]
        counters = {f"user[{index}]": column for index, column in enumerate(indices["user"].T)}
        counters[SEGMENT] = indices["segment"]
        notes += assign_free_counters(table, indices["average"], counters)
    require_supported_encoding(path, encoding.trajectory, encoding.multiband_factor)
    if any(has_bit(record_headers["flags"], bit).any() for bit in _COMPRESSION_BITS):
        raise InputError(f"{path} holds compressed records; convert it without compression.")
    has_separate_calibration = encoding.calibration in ("separate", "external")
    read_samples = partial(_read_samples, arrays[groups[group]])
    if f"{group}/waveforms" in arrays:
        notes.append("physiological waveforms are skipped")
    return Acquisitions(
        path,
        "ISMRMRD",
        table,
        read_samples,
        encoding.extents,
        has_separate_calibration,
        is_siemens,
        header.subject,
        tuple(notes),
        header.sequence,
        header.frame_of_reference_uid,
    )


def _read_record_headers(array: LazyArray) -> np.ndarray:
    """Read every record's header, and validate the storage that `_read_samples` reads later."""
    with open_checked_dataset(array.path, array.name) as dataset:
        check_datatype(dataset.id.get_type())
        limits.IN_MEMORY_BYTES.check(dataset.nbytes, array.path)
        if dataset.nbytes > limits.MAX_EXPANSION_RATIO * dataset.id.get_storage_size():
            raise EOFError(f"it claims {len(dataset)} records but holds fewer")
        # When only the "head" field is requested, HDF5 still reads the samples and leaks them.
        starts = range(0, len(dataset) or 1, _RECORD_CHUNK_SIZE)
        return np.concatenate(
            [dataset[start : start + _RECORD_CHUNK_SIZE]["head"].copy() for start in starts]
        )


def _build_table(record_headers: np.ndarray) -> np.ndarray:
    table = np.zeros(len(record_headers), RECORD_DTYPE)
    table["number"] = np.arange(len(record_headers))
    table["role"] = decode_roles(record_headers["flags"], _ROLE_BY_BIT)
    table["reversed"] = has_bit(record_headers["flags"], _REVERSED_BIT)
    table["directions"] = np.stack(
        [record_headers[f"{n}_dir"] for n in ("slice", "phase", "read")], 1
    )
    for source, names in (
        (record_headers, _HEADER_FIELDS),
        (record_headers["idx"], _COUNTER_FIELDS),
    ):
        for column, source_field in names.items():
            table[column] = source[source_field]
    return table


def _resolve_surface_coil_flag(
    table: np.ndarray, flagged: np.ndarray, is_siemens: bool
) -> list[str]:
    """Skip the records of a surface-coil prescan, and keep image lines that carry its flag.

    `siemens_to_ismrmrd` sets flag 29 wherever the scanner set RAWDATACORRECTION. A real prescan
    differs from the image lines in shape, or repeats some of them.
    """
    candidates = has_role(table, IMAGE, IMAGE_AND_CALIBRATION, CALIBRATION) & flagged
    if not candidates.any():
        return []
    if not is_siemens:
        is_image = has_role(table, IMAGE, IMAGE_AND_CALIBRATION)
        unflagged_rows, flagged_rows = table[is_image & ~flagged], table[is_image & flagged]
        shape_fields, index_fields = (
            ["coils", "samples"],
            ["slice", *VOLUME_COUNTERS, "partition", "line"],
        )
        if len(unflagged_rows) and (
            set(flagged_rows[shape_fields].tolist()) - set(unflagged_rows[shape_fields].tolist())
            or set(flagged_rows[index_fields].tolist()) & set(unflagged_rows[index_fields].tolist())
        ):
            table["role"][candidates] = "surface-coil correction"
            return []
    return [
        f"records with flag 29 (surface-coil correction) are used as stored: {candidates.sum()}"
    ]


def _centre_on_encoding(
    path: Path, table: np.ndarray, space_indices: np.ndarray, encodings: list[Encoding]
) -> Encoding:
    """Count lines from DC, and return the images' encoding space."""
    image_spaces = np.unique(
        space_indices[has_role(table, IMAGE, IMAGE_AND_CALIBRATION)]
    ).tolist() or [0]
    if len(image_spaces) > 1:
        raise InputError(
            f"{path} has images in {len(image_spaces)} encoding spaces, and only one is read; "
            "save each in its own file."
        )
    if space_indices[has_role(table, IMAGE, IMAGE_AND_CALIBRATION, CALIBRATION)].max(
        initial=0
    ) >= len(encodings):
        raise ValueError("its records refer to an encoding space that its header lacks")
    image_encoding = encodings[image_spaces[0]]
    for space_index, encoding in enumerate(encodings):
        is_in_space = space_indices == space_index
        if table["partition"][is_in_space].any():
            table["partition"][is_in_space] -= encoding.centres[0]
        table["line"][is_in_space] -= encoding.centres[1]
        fov_mm, expected_fov_mm = (
            [axis.encoded_mm for axis in e.extents[1:]] for e in (encoding, image_encoding)
        )
        if encoding.trajectory != image_encoding.trajectory or not np.allclose(
            fov_mm, expected_fov_mm, rtol=0.01
        ):
            table["role"][is_in_space & has_role(table, CALIBRATION)] = (
                "differently encoded calibration"
            )
    is_separate = has_role(table, CALIBRATION) & (space_indices != image_spaces[0])
    return image_encoding._replace(calibration="separate") if is_separate.any() else image_encoding


def _read_samples(array: LazyArray, rows: np.ndarray) -> Iterator[np.ndarray]:
    import h5py

    with h5py.File(array.path) as file:
        dataset = file[array.name]
        for start in range(0, len(rows), _RECORD_CHUNK_SIZE):
            chunk = rows[start : start + _RECORD_CHUNK_SIZE]
            # Indexing would derive the compound dtype from the file again for each slice.
            dataset.read_direct(records := np.zeros(len(chunk), array.dtype), chunk["number"])
            for row, values in zip(chunk, records["data"], strict=True):
                pairs = np.asarray(values, np.float32)
                yield pairs.view(np.complex64).reshape(row["coils"], row["samples"])
