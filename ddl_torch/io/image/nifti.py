"""NIfTI-1 and -2. nibabel handles the header; slices are streamed, so gzip runs through once."""

import gzip
import json
import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

import nibabel
import numpy as np
from nibabel.nifti1 import Nifti1Extension
from numpy.lib.recfunctions import structured_to_unstructured

from ddl_torch.io.files.opening import (
    NotAScanError,
    Source,
    get_suffix,
    read_raw_planes,
    stream_slices,
)
from ddl_torch.io.image.channels import LUMA_NOTE, compute_luma
from ddl_torch.io.image.nifti_geometry import read_geometry, write_geometry
from ddl_torch.io.image.resampling import plan_resampling
from ddl_torch.io.image.scan_record import (
    RECORD_KEY,
    decode_volume_metadata,
    encode_volume_metadata,
)
from ddl_torch.io.metadata import Units
from ddl_torch.io.scan import NO_SPACING_NOTE, Scan, describe_tilt

_UNITS: dict[str, Units] = {"HU": "HU", "grey": "grey"}
_MODALITIES = ("CT", "MR", "PT", "NM", "US")
_MAX_NIFTI1_LENGTH = 32767  # dim is int16
_MAX_RECORD_BYTES = 1 << 24
_CHUNK_BYTES = 1 << 12


def wrap_gzip(file: IO[bytes], path: Path, mode: str = "rb") -> Any:
    """Return a context manager for the uncompressed stream of a NIfTI file.

    Args:
        file: The open binary file.
        path: Its path. Unless it ends in .nii.gz, the stream is `file` itself.
        mode: "rb" or "wb".
    """
    if get_suffix(path) != ".nii.gz":
        return nullcontext(file)
    # Higher levels take several times as long on floats and save almost nothing.
    return gzip.GzipFile("", mode, compresslevel=1, fileobj=file, mtime=0)


def read_header(source: Source, file: IO[bytes]) -> Scan:
    """Read the header of a NIfTI file. Axes after the third become the volumes of one scan.

    Args:
        source: The .nii or .nii.gz file or zip member.
        file: Its open binary file, at its start.

    Raises:
        NotAScanError: The declared shape is not that of an image.
        ValueError: The header or its affine is invalid.
    """
    with wrap_gzip(file, source.path) as data:
        header = parse_header(data)
        record = _read_record(data, header)
    stored_shape = header.get_data_shape()
    if (
        len(stored_shape) < 2 or min(stored_shape) < 1 or stored_shape[:4] == (1, 1, 1, 1)
    ):  # the last is CIFTI
        raise NotAScanError(f"shape {stored_shape} is not that of an image")
    shape, volume_count = (
        (math.prod(stored_shape[2:]), stored_shape[1], stored_shape[0]),
        math.prod(stored_shape[3:]),
    )
    dtype = header.get_data_dtype()
    slope, intercept = header.get_slope_inter()
    scaling = (slope or 1.0, intercept or 0.0)
    labels = header["intent_name"].item().decode("latin-1").split()
    decode = partial(_decode_planes, source.path, header.get_data_offset(), shape, dtype, scaling)
    scan = Scan(
        path=source.path,
        shape=shape,
        format="nifti",
        dtype=dtype.newbyteorder("="),
        modality=next((label for label in labels if label in _MODALITIES), None),
        units=next((_UNITS[label] for label in labels if label in _UNITS), None),
        volumes=volume_count,
        volume_metadata=decode_volume_metadata(record, volume_count),
        rescaled=scaling != (1, 0),
        files=(source.file,),
        reader=partial(stream_slices, [(source, decode)]),
    )
    scan = read_geometry(header, scan)
    # Other programs copy extensions, so the record counts only while the header agrees with it.
    if record.get("spacing_known") is False and header.get_xyzt_units()[0] == "unknown":
        scan = replace(scan, spacing_known=False)
    if record.get("position_known") is False and header.get_value_label("sform_code") == "aligned":
        scan = replace(scan, position_known=False)
    return replace(scan, notes=tuple(_describe_scan(scan, stored_shape[3:])))


def _describe_scan(scan: Scan, outer_shape: tuple[int, ...]) -> Iterator[str]:
    yield from describe_tilt(scan.directions)
    if not scan.spacing_known:
        yield NO_SPACING_NOTE
    if not scan.orientation_known:
        yield "the file gives no orientation or position"
    if scan.volumes > 1 and outer_shape[0] != scan.volumes:
        yield f"the axes after the third, {outer_shape}, are read as one of {scan.volumes} volumes"
    if scan.dtype.names:
        yield LUMA_NOTE
    if scan.dtype.kind == "c":
        yield "complex values are read as their magnitude"


def _read_record(data: IO[bytes], header: Any) -> dict[str, Any]:
    """Return our record if it is the first extension. Other extensions are not parsed."""
    prefix = f'{{"{RECORD_KEY}":'.encode()
    start = header.single_vox_offset
    if header.get_data_offset() < start + 8 + len(prefix):
        return {}
    data.seek(start)
    size, _ = struct.unpack(f"{header.endianness}2i", data.read(8))
    if data.read(len(prefix)) != prefix or not 8 + len(prefix) < size <= _MAX_RECORD_BYTES:
        return {}
    return json.loads(prefix + data.read(size - 8 - len(prefix)).rstrip(b"\0"))[RECORD_KEY]


def parse_header(data: IO[bytes]) -> Any:
    """Parse a NIfTI-1 or NIfTI-2 header, without its extensions.

    Args:
        data: The uncompressed stream, at its start.

    Returns:
        The nibabel header.

    Raises:
        ValueError: The stream has neither header.
    """
    block = data.read(nibabel.Nifti2Header.sizeof_hdr)
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if header_class.may_contain_header(block):
            header = header_class(block[: header_class.sizeof_hdr])
            header.set_data_offset(max(header.get_data_offset(), header_class.single_vox_offset))
            return header
    raise ValueError("it has no NIfTI header")


def _decode_planes(
    path: Path,
    offset: int,
    shape: tuple[int, int, int],
    dtype: np.dtype,
    scaling: tuple[float, float],
    file: IO[bytes],
) -> Iterator[np.ndarray]:
    with wrap_gzip(file, path) as data:
        data.seek(offset)
        for plane in read_raw_planes(data, shape, dtype):
            if dtype.names:
                plane = compute_luma(structured_to_unstructured(plane))
            if scaling != (1, 0):
                plane = plane * np.float64(scaling[0]) + scaling[1]
            yield np.abs(plane) if dtype.kind == "c" else plane
        while data.read(_CHUNK_BYTES):  # gzip tests its checksum only on reaching the end
            pass


def write(path: Path, scan: Scan, slices: Iterable[np.ndarray], description: str) -> list[str]:
    """Stream slices to a float32 NIfTI file. Tilted or unevenly spaced slices are resampled.

    Args:
        path: The .nii or .nii.gz file.
        scan: The header of the output.
        slices: The (rows, columns) slices of all volumes.
        description: Free text, of which 79 ASCII characters are stored.

    Returns:
        Notes on resampling, the use of NIfTI-2 and an unknown orientation.
    """
    notes = []
    if resampling := plan_resampling(scan):
        scan, slices = resampling.header, resampling.resample_slices(slices)
        notes.append(f"{resampling.message}; DICOM output keeps the original slices")
    shape = (*scan.shape[:0:-1], scan.slices_per_volume, *[scan.volumes] * (scan.volumes > 1))
    header: Any = nibabel.Nifti1Header(endianness="<")
    if max(shape) > _MAX_NIFTI1_LENGTH:
        header = nibabel.Nifti2Header(endianness="<")
        notes.append(f"the output is NIfTI-2, as NIfTI-1 holds no axis of length {max(shape)}")
    header.set_data_shape(shape)
    header.set_data_dtype(np.float32)
    header.set_slope_inter(1, 0)
    write_geometry(header, scan)
    if not scan.orientation_known:
        notes.append("the orientation is unknown, so the output's qform and sform codes are 0")
    header["descrip"] = description.encode("ascii", "replace")[:79]
    # NIfTI has no field for either, and this one is free when no intent is set.
    header["intent_name"] = " ".join(filter(None, (scan.modality, scan.units))).encode()
    if record := _build_record(scan):
        content = json.dumps({RECORD_KEY: record}).encode()
        header.extensions.append(Nifti1Extension("comment", content))
    with path.open("wb") as file, wrap_gzip(file, path, "wb") as data:
        header.write_to(data)
        data.writelines(plane.astype("<f4", copy=False).tobytes() for plane in slices)
    return notes


def _build_record(scan: Scan) -> dict[str, Any]:
    record = encode_volume_metadata(scan)
    if not scan.spacing_known:
        record["spacing_known"] = False
    if scan.orientation_known and not scan.position_known:
        record["position_known"] = False
    return record
