"""Parsing and inference of the axis order of k-space arrays."""

import re
from dataclasses import replace

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.arrays import cfl
from ddl_torch.io.arrays.lazy_array import Index, LazyArray, parse_axis_names

AXES = ("slice", "coil", "z", "y", "x")

VOLUME_AXES = ("repetition", "time", "echo")  # the outer axis, slowest first

_BART_NAMES = {
    cfl.COIL_DIM: "coil",
    cfl.ECHO_DIM: "echo",
    cfl.TIME_DIM: "time",
    cfl.TIME2_DIM: "repetition",
    cfl.SLICE_DIM: "slice",
}
_MAX_COIL_COUNT = 128


def parse_kspace_axes(axes: str) -> list[str]:
    """Parse the value of `--axes` as k-space axis names.

    Args:
        axes: Names separated by commas or colons, such as "y,x,coil".

    Returns:
        The lower-case names, or an empty list if they do not describe k-space.
    """
    names = [name.strip().lower() for name in re.split("[,:]", axes)]
    return names if {"y", "x"} <= set(names) <= {*AXES, *VOLUME_AXES, "complex"} else []


def has_complex_pairs(array: LazyArray) -> bool:
    """Test whether the last axis could hold real and imaginary parts.

    Args:
        array: A stored array of any dtype.

    Returns:
        True for a signed real array with at least three non-singleton axes, the last of length 2.
    """
    return array.dtype.kind in "if" and len(array.squeezed_shape) > 2 and array.shape[-1] == 2


def convert_to_complex(
    array: LazyArray, axes: str | None, allowed_axes: tuple[str, ...] = AXES
) -> tuple[LazyArray, list[str] | None]:
    """Join real and imaginary parts lazily, and resolve the names of the other axes.

    Args:
        array: A complex array, or a real one with an axis of length 2.
        axes: The value of `--axes`, in which "complex" names that axis. The default is the last.
        allowed_axes: The axis names that the caller supports, ending in y and x.

    Returns:
        The complex array and its axis names, which are None if `axes` is None.

    Raises:
        InputError: The array cannot be interpreted as complex, or `axes` does not match it.
    """
    aliases = {name: name for name in (*allowed_axes[::-1], "complex")}
    optional_axes = ", ".join(allowed_axes[-3::-1])
    usage = f"y, x and, if present, {optional_axes} and complex, once each, as in y,x,coil"
    if axes is not None and "complex" in parse_kspace_axes(axes):
        names = parse_axis_names(array, axes, aliases, usage)
        remaining_names = [name for name in names if name != "complex"]
        array = array.reorder_axes(names, [*remaining_names, "complex"])
        if array.dtype.kind not in "if" or array.shape[-1] != 2:
            raise InputError(
                f"{array.path}: the axis that --axes calls complex must hold two real numbers; "
                "check the order."
            )
        return _join_complex_pairs(array), remaining_names
    if has_complex_pairs(array):
        array = _join_complex_pairs(array)
    if array.dtype.kind != "c":
        raise InputError(
            f"{array.path} is not k-space, as {array.label} is not complex; if one axis holds "
            "real and imaginary parts, name it with --axes, as in complex,coil,y,x."
        )
    return array, None if axes is None else parse_axis_names(array, axes, aliases, usage)


def _join_complex_pairs(pairs: LazyArray) -> LazyArray:
    def read_complex(index: Index) -> np.ndarray:
        values = np.ascontiguousarray(pairs.reader((*index, slice(None))), np.float32)
        return values.view(np.complex64)[..., 0]

    return replace(pairs, shape=pairs.shape[:-1], dtype=np.dtype(np.complex64), reader=read_complex)


def infer_numpy_axes(array: LazyArray) -> list[str]:
    """Infer axis names by the NumPy convention, (slice, coil, y, x).

    Args:
        array: Complex k-space with 2 to 4 axes.

    Returns:
        The name of each axis.

    Raises:
        InputError: The shape does not fit the convention.
    """
    shape = array.shape
    if 2 <= len(shape) <= 4:
        coil_count, line_count = (1, *shape)[-3], min(shape[-2:])
        # More coils than lines suggests that the coil axis is one of the last two.
        if line_count > 1 and (coil_count <= line_count or line_count > 64):
            return ["slice", "coil", "y", "x"][-len(shape) :]
    raise _create_ambiguous_shape_error(array, "(coil, y, x) or (slice, coil, y, x)")


def infer_matlab_axes(array: LazyArray) -> list[str]:
    """Infer axis names from the shortest axis: coils are last (MATLAB) or first (NumPy).

    Args:
        array: Complex k-space from a MAT file.

    Returns:
        The axis names, in stored order.

    Raises:
        InputError: The shape fits neither convention.
    """
    lengths = array.squeezed_shape
    if len(lengths) == 2:
        return ["y", "x"]
    if len(lengths) == 3 and lengths[2] < min(*lengths[:2], _MAX_COIL_COUNT + 1):
        return ["y", "x", "coil"]
    if len(lengths) in (3, 4) and max(lengths[:-2]) < min(lengths[-2:]):
        return infer_numpy_axes(array)
    raise _create_ambiguous_shape_error(array, "(y, x, coil)")


def infer_bart_axes(array: LazyArray) -> list[str]:
    """Infer axis names from BART's fixed dimensions.

    Args:
        array: Complex k-space from a .cfl file.

    Returns:
        The name of each axis that is longer than 1.

    Raises:
        InputError: There are fewer than two spatial axes, or an unsupported dimension is used.
    """
    spatial_dims = list_bart_spatial_dims(array)
    if len(spatial_dims) < 2:
        raise _create_ambiguous_shape_error(array, "BART's 2D or 3D Cartesian k-space")
    names = {**_BART_NAMES, **dict(zip(spatial_dims, "yxz", strict=False))}
    used_dims = [dim for dim, length in enumerate(array.shape) if length > 1]
    for dim in used_dims:
        if dim not in names:
            raise InputError(
                f"{array.path} has {array.shape[dim]} entries on BART dimension {dim}, which is "
                f"not read; take one with `bart slice {dim} 0`."
            )
    return [names[dim] for dim in used_dims]


def list_bart_spatial_dims(array: LazyArray) -> list[int]:
    """List the spatial dimensions that a BART array uses.

    Args:
        array: An array from a .cfl file.

    Returns:
        Those of dimensions 0 to 2 that are longer than 1.
    """
    return [dim for dim in range(3) if array.shape[dim] > 1]


def map_to_bart_dims(names: list[str], spatial_dims: list[int]) -> dict[str, int]:
    """Map axis names to BART dimensions.

    Args:
        names: The axes of an array, in stored order.
        spatial_dims: The dimensions that its spatial axes occupy, if it is a BART file. Other
            arrays pass an empty list, and get y, x and z on dimensions 0, 1 and 2.

    Returns:
        The dimension of each spatial, coil, slice and volume axis.
    """
    spatial_names = [name for name in names if name in ("z", "y", "x")]
    dims = {name: dim for dim, name in _BART_NAMES.items()}
    if len(spatial_names) != len(spatial_dims):
        return dims | {"y": 0, "x": 1, "z": 2}
    unused_dims = [dim for dim in range(3) if dim not in spatial_dims]
    return dims | dict(zip([*spatial_names, "z"], spatial_dims + unused_dims, strict=False))


def _create_ambiguous_shape_error(array: LazyArray, expected_layout: str) -> InputError:
    return InputError(
        f"{array.path} has shape {array.shape}, which does not look like {expected_layout}; "
        "name its order with --axes, as in y,x,coil."
    )
