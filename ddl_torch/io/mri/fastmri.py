"""fastMRI's HDF5 files: a centred, padded array beside an ISMRMRD header."""

import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path

from ddl_torch.errors import InputError
from ddl_torch.io.arrays.hdf5_integrity import check_datatype, open_checked_file
from ddl_torch.io.arrays.lazy_array import LazyArray
from ddl_torch.io.files.opening import report_read_errors
from ddl_torch.io.mri.arrays import iterate_array_blocks, select_kspace_array
from ddl_torch.io.mri.axes import AXES, convert_to_complex
from ddl_torch.io.mri.grid import Grid, GridAxis, Oversampling, X, Y
from ddl_torch.io.mri.ismrmrd_header import parse_xml_header, require_supported_encoding
from ddl_torch.io.mri.raw_scan import RawScan, create_raw_scan

HEADER_DATASET = "ismrmrd_header"

_DEFAULT_AXES_BY_RANK = {3: ["slice", "y", "x"], 4: ["slice", "coil", "y", "x"]}


def open_fastmri(
    path: Path,
    arrays: Mapping[str, LazyArray],
    axes: str | None,
    key: str | None,
    oversampling: Oversampling,
) -> RawScan:
    """Open a fastMRI file. The readout runs along y, as in the file's reference images.

    Args:
        path: The HDF5 file.
        arrays: Its datasets by name, including `HEADER_DATASET`.
        axes: The axis order, if not (slice, coil, y, x) or (slice, y, x).
        key: The name of the k-space dataset, or None to detect it.
        oversampling: The factor of the readout, or those of (y, x). None uses the header.

    Returns:
        The lazy scan.

    Raises:
        InputError: The shape, trajectory or multiband factor is not supported.
    """
    header = parse_xml_header(arrays[HEADER_DATASET])
    encoding = header.encodings[0]
    require_supported_encoding(path, encoding.trajectory, encoding.multiband_factor)
    array, notes = select_kspace_array(path, arrays, key)
    array, names = convert_to_complex(array, axes)
    names = names or _DEFAULT_AXES_BY_RANK.get(len(array.shape))
    if names is None or "z" in names or 0 in array.shape:
        raise InputError(
            f"{path} has k-space of shape {array.shape}, not fastMRI's (slice, coil, y, x) or "
            "(slice, y, x); save it so, or name another order of these with --axes."
        )
    array = array.reorder_axes(names, AXES)
    slice_count, coil_count = array.shape[:2]
    readout, phase = sorted((Y, X), key=lambda axis: names.index("zyx"[axis]))
    thickness = encoding.extents[0].recon_mm
    in_plane = {
        axis: extent._replace(encoded_size=array.shape[2 + axis]).to_grid_axis()
        for axis, extent in zip((phase, readout), encoding.extents[1:], strict=True)
    }
    slice_axis = GridAxis(1, 1, thickness if 0 < thickness < math.inf else None)
    grid = Grid((slice_axis, in_plane[Y], in_plane[X]), readout).apply_oversampling(oversampling)
    grid.validate_size(path, coil_count, math.prod(array.shape))
    return create_raw_scan(
        array.files or (path,),
        "fastMRI",
        grid,
        partial(iterate_array_blocks, array),
        block_count=slice_count,
        coil_count=coil_count,
        volume_metadata=header.sequence.describe_volumes([0], [None]),
        subject=_read_patient_id(path) or header.subject,
        notes=[*notes, "the file gives no orientation or position; no slice gap is assumed"],
    )


def _read_patient_id(path: Path) -> str:
    with report_read_errors(path), open_checked_file(path) as file:
        if "patient_id" not in file.attrs:
            return ""
        check_datatype(file.attrs.get_id("patient_id").get_type())
        patient = file.attrs["patient_id"]
        return patient.decode(errors="replace") if isinstance(patient, bytes) else str(patient)
