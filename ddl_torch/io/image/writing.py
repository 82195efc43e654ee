"""Writing a scan in the format that the output's suffix selects."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from itertools import chain
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.arrays import cfl, npy
from ddl_torch.io.files.atomic import write_atomically
from ddl_torch.io.files.opening import AnyPath, get_suffix
from ddl_torch.io.files.output_guard import Output, guard_outputs
from ddl_torch.io.files.output_validation import require_file_suffix, validate_slices
from ddl_torch.io.scan import Scan

# The module whose `write` handles each suffix. These formats store real values and a header.
_WRITER_MODULES = {
    ".nii": "nifti",
    ".nii.gz": "nifti",
    ".png": "raster",
    ".tif": "tiff",
    ".tiff": "tiff",
}
_ARRAY_SUFFIXES = (".npy", ".cfl")
_MAX_SIDE_LENGTH = {"": 65535, ".png": 1_000_000}  # DICOM's 16-bit Rows and Columns; libpng's limit


def _is_dicom_directory(path: Path) -> bool:
    return not get_suffix(path) or (
        path.is_dir() and get_suffix(path) not in (*_WRITER_MODULES, *_ARRAY_SUFFIXES)
    )


def is_nifti_output(path: AnyPath) -> bool:
    """Return whether `write_scan` writes NIfTI, and so needs a rectangular grid.

    Args:
        path: The output.
    """
    return _WRITER_MODULES.get(get_suffix(Path(path))) == "nifti"


def supports_colour(path: AnyPath) -> bool:
    """Return whether an output format can store the channels of `Scan.in_colour()`.

    Args:
        path: The output, whose suffix selects the format.
    """
    return _WRITER_MODULES.get(get_suffix(Path(path))) in ("raster", "tiff")


def check_output(path: AnyPath, header: Scan) -> None:
    """Validate a destination as `write_scan` does, before any slice is computed.

    Args:
        path: The output file or DICOM directory.
        header: The scan to be written.

    Raises:
        InputError: The output would overwrite an input, its suffix is unknown, a DICOM directory is
            not empty, or the format cannot store the scan's shape or channels.
    """
    path = Path(path)
    guard_outputs([Output(path)], (header.path, *header.files))
    if not _is_dicom_directory(path):
        require_file_suffix(
            path, (*_WRITER_MODULES, *_ARRAY_SUFFIXES), ", or none for a DICOM directory"
        )
    elif path.is_file() or (path.is_dir() and any(path.iterdir())):
        raise InputError(
            f"{path} exists and is not an empty directory; choose a new one for DICOM."
        )
    if get_suffix(path) == ".png" and header.shape[0] > 1:
        raise InputError(
            f"{path} cannot hold {header.shape[0]} slices; "
            "use .nii.gz, .tif, .npy, .cfl, or no suffix for a DICOM directory."
        )
    suffix = "" if _is_dicom_directory(path) else get_suffix(path)
    if (side_length := max(header.shape[1:])) > _MAX_SIDE_LENGTH.get(suffix, side_length):
        raise InputError(
            f"{path} cannot hold {side_length} rows or columns, above its format's limit of "
            f"{_MAX_SIDE_LENGTH[suffix]}; use .tif, .nii.gz or .npy."
        )
    if header.channels > 1 and not supports_colour(path):
        raise InputError(f"{path} cannot hold colour or alpha; use .png or .tif.")
    is_unscaled = header.is_stored_unscaled(np.uint8) or header.is_stored_unscaled(np.uint16)
    if header.channels > 1 and get_suffix(path) == ".png" and not is_unscaled:
        raise InputError(f"{path} cannot hold colour or alpha of type {header.dtype}; use .tif.")


def write_scan(
    path: AnyPath, header: Scan, slices: Iterable[np.ndarray], *, description: str
) -> list[str]:
    """Stream slices to a file or a DICOM directory, atomically.

    Args:
        path: The output. Its suffix selects the format: .nii, .nii.gz, .tif, .tiff, .png, .npy,
            .cfl, or none for DICOM.
        header: The shape, geometry and units of the output.
        slices: `header.shape[0]` arrays in the header's units, (rows, columns) or (rows, columns,
            channels). Only .npy and .cfl keep complex values; other formats store the magnitude.
        description: Free text for the output's metadata.

    Returns:
        Notes on what the output could not keep, and on any conversion.

    Raises:
        InputError: The destination is invalid or unwritable, or a slice is not finite.
    """
    path = Path(path)
    check_output(path, header)
    planes = validate_slices(slices, header.array_shape, path)
    first_plane = next(planes)
    is_complex = np.iscomplexobj(first_plane)
    planes = chain([first_plane], planes)
    suffix = "" if _is_dicom_directory(path) else get_suffix(path)
    notes = list(_describe_lost_geometry(suffix, header))
    if suffix == ".cfl":
        shape: tuple[int, ...] = (header.shape[0], 1, *header.shape[1:])
        cfl.write(path, shape, planes, layout=cfl.choose_layout(header), sources=header.files)
        return notes
    with write_atomically(path, header.files) as temporary:
        if suffix == ".npy":
            dtype = np.dtype(np.complex64 if is_complex else np.float32)
            shape = (*(header.stack_shape or (1,)), *header.shape[1:])
            npy.write(temporary, shape, dtype, planes)
            return notes
        if is_complex:
            notes.append("the magnitude is written; .npy and .cfl keep the phase")
            planes = map(np.abs, planes)
        planes = (plane.astype(np.float32, copy=False) for plane in planes)
        module = import_module(
            f"ddl_torch.io.image.{_WRITER_MODULES[suffix]}"
            if suffix
            else "ddl_torch.io.dicom.writing"
        )
        return notes + module.write(temporary, header, planes, description)


def _describe_lost_geometry(suffix: str, header: Scan) -> Iterator[str]:
    has_orientation = header.orientation_known and header.format != "blank"
    if suffix and _WRITER_MODULES.get(suffix) != "nifti" and has_orientation:
        lost_fields = (
            "spacing, position or orientation"
            if suffix in _ARRAY_SUFFIXES
            else "position or orientation"
        )
        yield f"{suffix} keeps no {lost_fields}; NIfTI and DICOM do"
