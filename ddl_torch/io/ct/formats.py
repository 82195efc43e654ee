"""Detection of a CT file's format, and of its data, angle, flat, dark and geometry arrays."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from ddl_torch.errors import InputError, prefix_errors_with_path
from ddl_torch.io.arrays.containers import CONTAINER_SUFFIXES, open_arrays, select_array
from ddl_torch.io.arrays.image_stacks import open_image_directory, open_stack
from ddl_torch.io.arrays.lazy_array import LazyArray
from ddl_torch.io.ct.options import SCALAR_OPTION_NAMES, SinogramOptions
from ddl_torch.io.files.opening import MM_PER_UNIT, get_suffix, report_read_errors, require_finite
from ddl_torch.messages import WarningMessage

_NPZ_KEYS = ("sinogram", "angles_deg", "detector_mm", "pixel_mm", "size")
_DATA_KEYS = ("sinogram", "exchange/data")
_ANGLE_KEYS = ("angles_deg", "angles_rad", "angles", "theta")
_MAX_METADATA_SIZE = 1 << 20

_EXCHANGE_DETECTOR_AXES = ("x", "y", "bin", "row", "column", "slice")

# The directions of a `Scan`, and the position of its centre if the file records it.
Placement = tuple[np.ndarray, np.ndarray | None]


@dataclass(frozen=True, kw_only=True)
class ScanLayout:
    """The arrays and metadata of a CT file, before its projections are read.

    Attributes:
        format: The name of the file format.
        data: The projections, in their stored axis order.
        axes: The names of the axes of `data`, or None if the format fixes no order.
        angles: The array of view angles, a default range, or None.
        flats: The flat frames, if any.
        darks: The dark frames, if any.
        settings: The options that the file records.
        arrays: All arrays of a container file, by name.
        notes: Messages about what was assumed or ignored.
        placement: The orientation and position in patient coordinates, if recorded.
    """

    format: str
    data: LazyArray
    axes: str | None = None
    angles: LazyArray | str | None = None
    flats: LazyArray | None = None
    darks: LazyArray | None = None
    settings: SinogramOptions = field(default_factory=SinogramOptions)
    arrays: Mapping[str, LazyArray] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    placement: Placement | None = None


def read_layout(path: Path, options: SinogramOptions, key: str | None) -> ScanLayout:
    """Detect the format of a CT scan and locate its arrays.

    Args:
        path: A container (.mat, .h5, .npz), an array or image stack, a directory or a zip file.
        options: The user's options.
        key: The name of the data array or its group in a container, or None to detect it.

    Returns:
        The arrays and the recorded metadata.

    Raises:
        InputError: If the data array is missing or ambiguous, or the metadata are invalid.
    """
    if path.is_file() and get_suffix(path) in CONTAINER_SUFFIXES:
        arrays = open_arrays(path)
        if get_suffix(path) == ".npz":
            _require_npz_keys(path, arrays, options, key)
        data = _select_data_array(path, arrays, key)
        siblings = _select_group(arrays, posixpath.dirname(data.name))
        if "parameters/distanceSourceOrigin" in siblings:
            return _read_heltomo_layout(data, siblings, arrays)
        if data.name.startswith("exchange"):
            return _read_data_exchange_layout(data, siblings, arrays, options)
        return _read_generic_layout(data, siblings, arrays, options)
    if key is not None:
        raise InputError(f"{path}: --key chooses an array of a .mat, .h5 or .npz file.")
    if not path.is_dir() and get_suffix(path) != ".zip":
        data = open_stack(path)
        return ScanLayout(format=data.attributes.get("pages", "npy"), data=data)
    reference_paths = [Path(p) for p in (options.flats, options.darks) if isinstance(p, str | Path)]
    reference_files = [file for p in reference_paths for file in (p, *p.rglob("*"))]
    stacks = open_image_directory(path, excluded_files=reference_files)
    data, flats, darks = stacks["data"], stacks.get("flats"), stacks.get("darks")
    note = f"{data.shape[0]} images are stacked in numeric order of their names"
    return ScanLayout(format="pictures", data=data, flats=flats, darks=darks, notes=(note,))


def read_numeric_array(array: LazyArray) -> np.ndarray:
    """Read a small array of finite real numbers.

    Args:
        array: An array of at most 2**20 elements.

    Returns:
        Its values as float64, without axes of length 1.

    Raises:
        InputError: If the array is too large, not real or not finite.
    """
    if np.prod(array.shape, dtype=float) > _MAX_METADATA_SIZE:
        raise InputError(
            f"{array.path}: {array.label} has shape {array.shape}, which is too large."
        )
    values = array.read()
    if values.dtype.kind not in "iuf":
        raise InputError(f"{array.path}: {array.label} is {values.dtype}; store real numbers.")
    require_finite(values, array.path)
    return values.astype(np.float64).squeeze()


def _require_npz_keys(
    path: Path, arrays: Mapping[str, LazyArray], options: SinogramOptions, key: str | None
) -> None:
    # With any option, missing keys get defaults. Without one, they are probably a mistake.
    missing = [name for name in _NPZ_KEYS if name not in arrays]
    if missing and key is None and not options.list_specified_names():
        raise InputError(
            f"{path} lacks {', '.join(missing)}; a sinogram file holds {', '.join(_NPZ_KEYS)}, "
            "unless options give them."
        )


def _select_data_array(path: Path, arrays: Mapping[str, LazyArray], key: str | None) -> LazyArray:
    if key is not None:  # `key` may name the enclosing struct or group.
        group = key.strip("/")
        candidate_names = (f"{group}/{name}" for name in ("sinogram", "data"))
        return select_array(
            path, arrays, next((name for name in candidate_names if name in arrays), key)
        )
    standard_arrays = {
        n: a for n, a in arrays.items() if n in _DATA_KEYS or n.endswith("/sinogram")
    }
    return (
        next(iter(standard_arrays.values()))
        if len(standard_arrays) == 1
        else select_array(path, standard_arrays or arrays, None)
    )


def _select_group(arrays: Mapping[str, LazyArray], group: str) -> dict[str, LazyArray]:
    """Select the arrays under `group`, with names relative to it."""
    prefix = f"{group}/" if group else ""
    return {n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}


def _create_options(path: Path, values: dict[str, Any]) -> SinogramOptions:
    with prefix_errors_with_path(path):
        return SinogramOptions(**values)


def _read_generic_layout(
    data: LazyArray,
    siblings: Mapping[str, LazyArray],
    arrays: Mapping[str, LazyArray],
    options: SinogramOptions,
) -> ScanLayout:
    """Read the layout of any container from the key names of the .npz sinogram format."""
    names = [
        name for name in (*SCALAR_OPTION_NAMES, "size") if name != "slices" or "row_mm" in siblings
    ]
    values = {
        name: read_numeric_array(siblings[name]).tolist() for name in names if name in siblings
    }
    is_native_format = "sinogram" in siblings and (
        "angles_deg" in siblings or get_suffix(data.path) == ".npz"
    )
    if is_native_format and "row_mm" in values:
        values["beam"] = "cone"
    elif is_native_format and ("source_to_axis_mm" in values or options.source_to_axis_mm):
        values["beam"] = "fan"
    axis_order = {2: "view,bin", 3: "row,view,bin"}.get(len(data.shape))
    return ScanLayout(
        format=get_suffix(data.path)[1:],
        data=data,
        axes=axis_order if is_native_format else None,
        angles=next((siblings[name] for name in _ANGLE_KEYS if name in siblings), None),
        settings=_create_options(data.path, values),
        arrays=arrays,
        placement=_read_placement(siblings)
        if is_native_format and "directions" in siblings
        else None,
    )


def _read_placement(siblings: Mapping[str, LazyArray]) -> Placement:
    directions = read_numeric_array(siblings["directions"])
    centre = read_numeric_array(siblings["centre_mm"]) if "centre_mm" in siblings else None
    # Gantry tilt shears the slice direction and leaves the determinant at 1.
    has_valid_shape = directions.shape == (3, 3) and (centre is None or centre.shape == (3,))
    if not has_valid_shape or abs(abs(np.linalg.det(directions)) - 1) > 0.1:
        raise InputError(
            f"{siblings['directions'].path}: directions must be three unit vectors of three "
            "numbers, and centre_mm one point."
        )
    return directions, centre


def _read_data_exchange_layout(
    data: LazyArray,
    siblings: Mapping[str, LazyArray],
    arrays: Mapping[str, LazyArray],
    options: SinogramOptions,
) -> ScanLayout:
    values, notes = {}, []
    for name, axis in (("detector_mm", "x"), ("row_mm", "y")):
        pitch = arrays.get(f"measurement/instrument/detector/actual_pixel_size_{axis}")
        # A unit is required: the standard's default is metres, but beamlines write microns.
        if pitch and pitch.unit in MM_PER_UNIT and (number := read_numeric_array(pitch)).any():
            values[name] = (number * MM_PER_UNIT[pitch.unit]).tolist()
    data, view_axis = _rename_view_axis(data)
    written = _select_written(siblings, ["data_white", "data_dark", "theta", view_axis])
    notes += [
        f"{siblings[name].name} is declared but was never written, and is ignored"
        for name in ("data_white", "data_dark", "theta")
        if name in siblings and name not in written
    ]
    flats, darks = (
        _rename_view_axis(written[name])[0] if name in written else None
        for name in ("data_white", "data_dark")
    )
    angles = written.get("theta") or written.get(view_axis)
    if angles and angles.unit in MM_PER_UNIT and options.angles is None:
        raise InputError(
            f"{data.path}: {angles.name} is in {angles.unit}, so {data.name} is a volume and not "
            "a set of views; if it does hold projections, give --angles."
        )
    if angles is None and options.angles is None:
        notes.append(
            "the file has no theta, so the views are spread over 0:180; --angles says more"
        )
    notes += [
        WarningMessage(f"{name} is not applied, so shifted views blur the image; align them first")
        for name in siblings
        if name.startswith("data_shift")
    ]
    return ScanLayout(
        format="Data Exchange",
        data=data,
        axes=data.attributes.get("axes", "theta:y:x" if len(data.shape) == 3 else None),
        angles=angles or "0:180",
        flats=flats,
        darks=darks,
        settings=_create_options(data.path, values),
        arrays=arrays,
        notes=tuple(notes),
    )


def _rename_view_axis(array: LazyArray) -> tuple[LazyArray, str]:
    """Rename the one axis that is not the detector's to theta, and return its stored name too."""
    names = [name.strip() for name in re.split("[,:]", array.attributes.get("axes", "theta"))]
    view_axes = [name for name in names if name.lower() not in _EXCHANGE_DETECTOR_AXES]
    if len(names) < 2 or len(view_axes) != 1:
        return array, "theta"
    axes = ":".join("theta" if name in view_axes else name for name in names)
    return replace(array, attributes={**array.attributes, "axes": axes}), view_axes[0]


def _select_written(arrays: Mapping[str, LazyArray], names: list[str]) -> dict[str, LazyArray]:
    """Select the named HDF5 datasets, except those that acquisition software only declared."""
    selected = {name: arrays[name] for name in names if name in arrays}
    return {name: array for name, array in selected.items() if _has_storage(array)}


def _has_storage(array: LazyArray) -> bool:
    import h5py

    if not h5py.is_hdf5(array.path):
        return True
    with report_read_errors(array.path), h5py.File(array.path) as file:
        dataset = file[array.name]
        return bool(dataset.is_virtual or dataset.id.get_storage_size())


def _read_heltomo_layout(
    data: LazyArray, siblings: Mapping[str, LazyArray], arrays: Mapping[str, LazyArray]
) -> ScanLayout:
    """Read the layout of a HelTomo struct, as in the Helsinki Tomography Challenge 2022."""
    parameters = _select_group(siblings, "parameters")

    def read_text(name: str) -> str:
        return parameters[name].read_string() if name in parameters else ""

    def read_length_mm(*names: str) -> float:
        lengths = [read_numeric_array(parameters[name]) for name in names if name in parameters]
        if not lengths or lengths[0].ndim or lengths[0] <= 0:
            raise InputError(f"{data.path}: parameters.{names[0]} must be one positive number.")
        return float(lengths[0]) * MM_PER_UNIT.get(read_text("distanceUnit"), 1)

    source_to_axis_mm, source_to_detector_mm = (
        read_length_mm("distanceSourceOrigin"),
        read_length_mm("distanceSourceDetector"),
    )
    pixel_mm = read_length_mm("effectivePixelSizePost", "effectivePixelSize")
    values: dict[str, Any] = {
        "source_to_axis_mm": source_to_axis_mm,
        "source_to_detector_mm": source_to_detector_mm,
        "detector_mm": pixel_mm * source_to_detector_mm / source_to_axis_mm,
    }
    if read_text("projectName").startswith("htc2022"):  # the grid of the challenge's references
        values |= {"size": 512, "pixel_mm": pixel_mm}
    return ScanLayout(
        format="HelTomo",
        data=data,
        axes="view,bin" if len(data.shape) == 2 else "bin,view,row",
        angles=parameters.get("angles"),
        settings=_create_options(data.path, values),
        arrays=arrays,
    )
