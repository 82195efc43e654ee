"""Opening raw MRI data of any format, and writing k-space."""

import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.arrays import cfl, npy
from ddl_torch.io.arrays.containers import CONTAINER_SUFFIXES, find_array, open_arrays
from ddl_torch.io.arrays.image_stacks import open_stack
from ddl_torch.io.files.atomic import write_atomically
from ddl_torch.io.files.opening import AnyPath, get_suffix, open_sources, require_existing_path
from ddl_torch.io.files.output_guard import Output, guard_outputs
from ddl_torch.io.files.output_validation import require_file_suffix, validate_slices
from ddl_torch.io.image.discovery import is_volume, list_sources
from ddl_torch.io.input_detection import detect_input_kind
from ddl_torch.io.mri import fastmri, ismrmrd, twix
from ddl_torch.io.mri.acquisitions import assemble_scan
from ddl_torch.io.mri.arrays import open_array_scan, select_kspace_array
from ddl_torch.io.mri.grid import Oversampling
from ddl_torch.io.mri.raw_scan import RawScan

_COMPLEX_SUFFIXES = (".npy", ".cfl")
_KSPACE_SUFFIXES = (*_COMPLEX_SUFFIXES, ".mrd", ".dat", *CONTAINER_SUFFIXES)


def find_kspace(
    path: AnyPath, *, axes: str | None = None, key: str | None = None
) -> tuple[list[Path], list[Path]]:
    """Find the raw MRI files in a file or directory tree.

    Args:
        path: The file or directory to search.
        axes: The axis order of plain arrays, such as "y,x,coil".
        key: The array, or the ISMRMRD group, in files that hold several.

    Returns:
        The raw files, and the DICOM, NIfTI and NumPy images found with them. Both lists are empty
        if the images outnumber the raw files.
    """
    raw_paths, image_paths = [], []
    for source, file in open_sources(list_sources(require_existing_path(path))):
        is_candidate = get_suffix(source.path) in _KSPACE_SUFFIXES and not source.member
        if is_candidate and detect_input_kind(source.file, key=key, axes=axes) == "kspace":
            raw_paths.append(source.file)
        elif is_volume(source, file):
            image_paths.append(source.path)
    return (raw_paths, image_paths) if len(raw_paths) >= len(image_paths) else ([], [])


def open_kspace(
    path: AnyPath,
    *,
    axes: str | None = None,
    key: str | None = None,
    oversampling: Oversampling = None,
    keep_kspace: bool = False,
) -> RawScan:
    """Open Cartesian raw data without loading the samples of all slices.

    Args:
        path: A .npy, .npz, .cfl, .mat, .h5, .mrd or .dat file.
        axes: An array's axis order, such as "y,x,coil". Axes of length 1 may be left unnamed.
        key: The array, or the ISMRMRD group, in a file that holds several.
        oversampling: The factor of the readout, or those of (y, x). It overrides a header.
        keep_kspace: Whether to only warn where a plain array would be padded or shifted.

    Returns:
        The scan, whose `slices()` yields centred (coil, y, x) k-space.

    Raises:
        InputError: The file is not supported k-space, or an option does not apply to its format.
    """
    path = require_existing_path(path)
    suffix = get_suffix(path) if path.is_file() else ""
    oversampling = _validate_oversampling(path, oversampling)
    if suffix in (".npy", ".cfl", ".hdr"):
        _reject_option(path, "--key", key)
        array, format = (
            (open_stack(path), "NumPy") if suffix == ".npy" else (cfl.open_cfl_pair(path), "BART")
        )
        return open_array_scan(array, format, axes, oversampling, [], keep_kspace=keep_kspace)
    if suffix == ".dat":
        _reject_option(path, "--axes", axes)
        _reject_option(path, "--key", key)
        return assemble_scan(twix.read_acquisitions(path), oversampling)
    if suffix not in (*CONTAINER_SUFFIXES, ".mrd"):
        raise InputError(
            f"{path} is not k-space; give a .npy, .npz, .cfl, .mat, .h5, .mrd or .dat file."
        )
    arrays = open_arrays(path)
    # A key may also name a plain array that is stored beside the records.
    selected = find_array(arrays, key) if key else None
    if ismrmrd.list_acquisition_arrays(arrays) and (selected is None or selected.dtype.names):
        _reject_option(path, "--axes", axes)
        return assemble_scan(ismrmrd.read_acquisitions(path, arrays, key), oversampling)
    if "dataset/xml" in arrays and key is None:
        raise InputError(f"{path} is an ISMRMRD file without acquisitions; give the raw data.")
    if fastmri.HEADER_DATASET in arrays and suffix not in (".npz", ".mat"):
        return fastmri.open_fastmri(path, arrays, axes, key, oversampling)
    array, notes = select_kspace_array(path, arrays, key)
    format = {".npz": "NumPy", ".mat": "MATLAB"}.get(suffix, "HDF5")
    return open_array_scan(array, format, axes, oversampling, notes, keep_kspace=keep_kspace)


def _validate_oversampling(path: Path, oversampling: Oversampling) -> Oversampling:
    if oversampling is None:
        return None
    factors = np.ravel(oversampling).astype(float).tolist()
    if len(factors) not in (1, 2) or not all(1 <= factor < math.inf for factor in factors):
        raise InputError(f"{path}: --oversampling takes one or two numbers of at least 1.")
    return factors[0] if len(factors) == 1 else (factors[0], factors[1])


def _reject_option(path: Path, flag: str, value: str | None) -> None:
    if value is not None:
        raise InputError(f"{path}: {flag} has no meaning for this format; leave it out.")


def check_complex_output(path: Path, purpose: str) -> None:
    """Check that an output file can hold complex values.

    Args:
        path: The file to write.
        purpose: Text to append to the error message, such as " for k-space".

    Raises:
        InputError: `path` is not a .npy or .cfl file.
    """
    if get_suffix(path) not in _COMPLEX_SUFFIXES:
        raise InputError(f"{path} cannot hold complex values; use .npy or .cfl{purpose}.")
    require_file_suffix(path, _COMPLEX_SUFFIXES)


def write_kspace(
    path: AnyPath,
    shape: tuple[int, ...],
    slices: Iterable[np.ndarray],
    *,
    volume_count: int = 1,
    layout: cfl.Layout | None = None,
    sources: tuple[Path, ...] = (),
) -> None:
    """Stream slices of k-space or of coil maps to a .npy or .cfl file.

    Args:
        path: The file to write.
        shape: (slice, [set,] coil, y, x). `shape[0]` counts the slices of all volumes.
        slices: Arrays of `shape[1:]`, one volume after another.
        volume_count: The length of the outer axis. Above 1, a .npy file has it first.
        layout: The dimensions of a .cfl file; see `cfl.write` for the default.
        sources: The files that the output is made from, which it may not replace. Its
            permissions are no wider than theirs.
    """
    path = Path(path)
    check_complex_output(path, " for k-space")
    guard_outputs([Output(path)], sources)
    slices = validate_slices(slices, shape, path)
    if get_suffix(path) == ".cfl":
        cfl.write(path, shape, slices, layout=layout, sources=sources)
    else:
        if volume_count > 1:
            shape = volume_count, shape[0] // volume_count, *shape[1:]
        with write_atomically(path, sources) as temporary:
            npy.write(temporary, shape, np.dtype(np.complex64), slices)
