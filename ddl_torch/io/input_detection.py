"""Classification of an input as an image, a sinogram or k-space."""

import math
import zipfile
from pathlib import Path
from typing import Literal

import numpy as np

from ddl_torch.io.arrays.containers import CONTAINER_SUFFIXES, find_array, open_arrays
from ddl_torch.io.arrays.image_stacks import open_stack
from ddl_torch.io.arrays.lazy_array import LazyArray
from ddl_torch.io.files.opening import (
    AnyPath,
    get_suffix,
    report_read_errors,
    require_existing_path,
)
from ddl_torch.io.mri.axes import has_complex_pairs, parse_kspace_axes
from ddl_torch.io.mri.ismrmrd import list_acquisition_arrays


def detect_input_kind(
    path: AnyPath, *, key: str | None = None, axes: str | None = None, has_geometry: bool = False
) -> Literal["image", "sinogram", "kspace"]:
    """Classify an input by its suffix, its dtype and the names of its arrays.

    Complex arrays and raw MRI formats are k-space. Other .npz, .mat and .h5 files are sinograms.
    Everything else is an image, unless `has_geometry` is true.

    Args:
        path: An existing file or directory.
        key: The array to examine in a container; by default `kspace`, or else the largest.
        axes: The value of `--axes`, which may name an axis of real and imaginary parts.
        has_geometry: Whether the user gave a CT geometry.

    Returns:
        "image", "sinogram" or "kspace".
    """
    path = require_existing_path(path)
    suffix = get_suffix(path) if path.is_file() else ""
    if (
        suffix in (".cfl", ".mrd")
        or (suffix == ".hdr" and path.with_suffix(".cfl").is_file())
        or (suffix == ".dat" and not _is_dicom(path))
        or (suffix == ".npy" and _is_kspace(open_stack(path), axes, has_geometry))
    ):
        return "kspace"
    if suffix in CONTAINER_SUFFIXES:
        return "kspace" if _contains_kspace(path, key, axes, has_geometry) else "sinogram"
    return "sinogram" if has_geometry else "image"


def _is_dicom(path: Path) -> bool:
    with report_read_errors(path), path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def _contains_kspace(path: Path, key: str | None, axes: str | None, has_geometry: bool) -> bool:
    if get_suffix(path) == ".npz" and not zipfile.is_zipfile(path):
        return False
    arrays = open_arrays(path)
    if list_acquisition_arrays(arrays) or "dataset/xml" in arrays:
        return True
    largest = max(
        arrays.values(), key=lambda a: (math.prod(a.shape), a.dtype.kind == "c"), default=None
    )
    data = find_array(arrays, key or "kspace") or largest
    has_angles = any(word in name.lower() for name in arrays for word in ("angle", "theta"))
    return data is not None and _is_kspace(data, axes, has_geometry or has_angles)


def _is_kspace(array: LazyArray, axes: str | None, has_geometry: bool) -> bool:
    if array.dtype.kind == "c":
        return True
    if axes is not None:
        axis_names = parse_kspace_axes(axes)
        return "complex" in axis_names or (bool(axis_names) and has_complex_pairs(array))
    if has_geometry or not has_complex_pairs(array):
        return False
    if array.name == "kspace" or (not array.name and len(array.squeezed_shape) > 3):
        return True
    # A pair of images or sinograms has this shape too, but its values are mostly of one sign.
    values = array.read(*[slice(0, 1)] * (len(array.shape) - 4)).astype(np.float64)
    values = values[np.isfinite(values)]
    return bool(abs(values.sum()) < 0.5 * np.abs(values).sum())
