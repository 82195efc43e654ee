"""In-memory arrays as the scans that file readers return.

Each scan's path is the name of its Python argument, so that shared error messages name that.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.io import Projections, RawScan, Scan, SinogramOptions, create_blank_scan
from ddl_torch.io.arrays.lazy_array import wrap_array
from ddl_torch.io.ct.formats import ScanLayout
from ddl_torch.io.ct.options import SCALAR_OPTION_NAMES
from ddl_torch.io.ct.projections import create_projections
from ddl_torch.io.files.opening import require_finite
from ddl_torch.io.mri.arrays import open_array_scan
from ddl_torch.operators import ConeBeam, FanBeam, Geometry

DATA_PATH = Path("data")

_MAX_CHANNEL_COUNT = 4
# A last axis of up to 4 entries holds colour channels if the two before it are at least so long.
_MIN_COLOUR_IMAGE_SIDE = 16


def convert_to_array(values: object, name: str, *, allow_complex: bool = False) -> np.ndarray:
    """Return a read-only NumPy view of an argument, or of its copy on the CPU.

    Args:
        values: A tensor, an array or nested sequences of numbers.
        name: The argument's name, for error messages.
        allow_complex: Whether complex values are valid.
    """
    if isinstance(values, Tensor):
        if values.is_meta or values.layout != torch.strided:
            raise InputError(
                f"{name} must be a dense tensor that holds values, got {values.layout} on "
                f"{values.device}."
            )
        # NumPy has neither of these types.
        wider_dtypes = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
        values = values.to(wider_dtypes.get(values.dtype, values.dtype)).numpy(force=True)
    try:
        array = np.asarray(values).view()
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} must be one array or tensor: {error}") from None
    if array.dtype.kind not in ("biufc" if allow_complex else "biuf"):
        raise InputError(
            f"{name} must be an array or tensor of real{' or complex' * allow_complex} numbers, "
            f"got {type(values).__name__} of dtype {array.dtype}."
        )
    if not array.size:
        raise InputError(f"{name} must not be empty, got shape {array.shape}.")
    array.flags.writeable = False
    return array


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Return whether an image's last axis holds grey, colour or alpha channels.

    Args:
        shape: The shape of the array.
    """
    is_short = len(shape) > 2 and shape[-1] <= _MAX_CHANNEL_COUNT
    return is_short and min(shape[-3:-1]) >= _MIN_COLOUR_IMAGE_SIDE


def wrap_images(images: np.ndarray, name: str, *, is_8_bit: bool = False) -> Scan:
    """Return the scan that a file of these images would give.

    Args:
        images: Real values, ([volumes,] [slices,] y, x[, channels]).
        name: The argument's name, for error messages.
        is_8_bit: Whether the values are grey levels from 0 to 255.
    """
    path, is_channels_last = Path(name), has_channels_last(images.shape)
    shape = images.shape[:-1] if is_channels_last else images.shape
    if not 2 <= len(shape) <= 4:
        raise InputError(
            f"{name} must be (y, x), (slices, y, x) or (volumes, slices, y, x), with any colour "
            f"channels last, got shape {images.shape}."
        )

    def read_slices(*, finite: bool) -> Iterator[np.ndarray]:
        for index in np.ndindex(shape[:-2]):
            with np.errstate(over="ignore"):  # refused below, as infinite
                plane = np.array(images[index], np.float32, order="C")
            if finite:
                require_finite(plane, path)
            yield plane

    return replace(
        create_blank_scan((math.prod(shape[:-2]), shape[-2], shape[-1]), (1, 1, 1)),
        path=path,
        dtype=images.dtype.newbyteorder("="),
        units="grey" if is_8_bit else None,
        volumes=math.prod(shape[:-3]),
        stored_channels=images.shape[-1] if is_channels_last else 1,
        spacing_known=False,
        orientation_known=False,
        position_known=False,
        reader=read_slices,
    )


def wrap_kspace(kspace: np.ndarray, axes: str | None, *, keep_kspace: bool = False) -> RawScan:
    """Return the scan that a .npy file of this k-space would give.

    Args:
        kspace: Centred complex samples, ([slices,] [coils,] y, x) unless `axes` says otherwise.
        axes: The names of its axes, such as "y,x,coil".
        keep_kspace: Whether to only warn where the array would be padded or shifted.
    """
    if axes is None and not 2 <= kspace.ndim <= 4:
        raise InputError(
            "data must be (y, x), (coils, y, x) or (slices, coils, y, x) k-space unless axes names "
            f"its order, got shape {kspace.shape}."
        )
    if not isinstance(axes, str | None):
        raise InputError(f"axes must be a string such as 'y,x,coil', got {axes!r}.")
    return open_array_scan(
        wrap_array(DATA_PATH, "", kspace), "NumPy", axes, None, [], keep_kspace=keep_kspace
    )


def wrap_sinogram(
    sinogram: np.ndarray, geometry: Geometry, options: SinogramOptions, flats: object, darks: object
) -> Projections:
    """Return the scan that a .npz file of this sinogram and geometry would give.

    Args:
        sinogram: (slices, views, bins), or (views, detector rows, bins) for a cone beam.
        geometry: The rays and the image grid.
        options: What `geometry` does not state, such as the dose.
        flats: Open-beam counts as a number or as frames, or "none" or None for line integrals.
        darks: Dark counts as a number or as frames, or None.
    """
    is_cone = isinstance(geometry, ConeBeam)
    recorded = SinogramOptions(
        beam="cone" if is_cone else "fan" if isinstance(geometry, FanBeam) else "parallel",
        size=geometry.size,
        **{name: value for name, value in vars(geometry).items() if name in SCALAR_OPTION_NAMES},
    )
    frames: dict[str, Any] = {}
    levels: dict[str, Any] = {}
    for name, value in (("flats", flats), ("darks", darks)):
        if isinstance(value, Real | None) or (isinstance(value, str) and value == "none"):
            levels[name] = value
        else:
            frames[name] = wrap_array(Path(name), "", convert_to_array(value, name))
    if darks is not None and flats is None:
        raise InputError("darks needs flats, got flats=None.")
    data = wrap_array(DATA_PATH, "", sinogram)
    layout = ScanLayout(format="NumPy", data=data, settings=recorded, **frames)
    names = ["view", "row", "bin"] if is_cone else ["row", "view", "bin"]
    degrees = np.degrees(geometry.angles)
    return create_projections(DATA_PATH, layout, replace(options, **levels), names, degrees)
