"""TIFF metadata in ImageJ, OME and our own descriptions: spacing, calibration and page order."""

import math
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from ddl_torch.io.files.opening import MM_PER_UNIT, NotAScanError
from ddl_torch.io.image.scan_record import RECORD_KEY

_MM_PER_UNIT = {**MM_PER_UNIT, "Å": 1e-7, "pm": 1e-9}
_SECONDS_PER_UNIT = {"h": 3600.0, "min": 60.0, "s": 1.0, "sec": 1.0, "ms": 1e-3, "msec": 1e-3}
_IMAGEJ_POLYNOMIALS = range(4)  # `cf` is the degree less one


def read_record(tiff: tifffile.TiffFile) -> dict[str, Any]:
    """Read the metadata of a TIFF file.

    Plain resolution tags give only a print size and are ignored.

    Args:
        tiff: The open file.

    Returns:
        A record with the keys of `scan_record`. It has `spacing_mm` only if that is valid.
    """
    if tiff.is_ome:
        record = _read_ome_record(tiff.ome_metadata or "")
    elif tiff.is_imagej:
        record = _read_imagej_record(tiff.imagej_metadata or {}, tiff.pages.first.resolution)
    else:
        record = dict((tiff.shaped_metadata or [{}])[0].get(RECORD_KEY, {}))
    if not all(0 < length < math.inf for length in record.get("spacing_mm", ())):
        del record["spacing_mm"]
    return record


def _read_ome_record(xml: str) -> dict[str, Any]:
    pixels = ElementTree.fromstring(xml).find(".//{*}Pixels")
    fields = {} if pixels is None else pixels.attrib
    slice_spacing, row_spacing, column_spacing = (
        float(fields.get(f"PhysicalSize{axis}", 0))
        * _MM_PER_UNIT.get(fields.get(f"PhysicalSize{axis}Unit", "µm"), 0)
        for axis in "ZYX"
    )
    seconds_per_unit = _SECONDS_PER_UNIT.get(fields.get("TimeIncrementUnit", "s"), 0)
    return {
        "spacing_mm": (slice_spacing or column_spacing, row_spacing, column_spacing),
        "time_step_s": float(fields.get("TimeIncrement", 0)) * seconds_per_unit,
    }


def _read_imagej_record(fields: dict[str, Any], resolution: tuple[float, ...]) -> dict[str, Any]:
    z_mm, y_mm, x_mm = (
        _MM_PER_UNIT.get(fields.get(name, fields.get("unit", "")), 0)
        for name in ("zunit", "yunit", "unit")
    )
    x_density, y_density = (density or math.inf for density in resolution)
    seconds_per_unit = _SECONDS_PER_UNIT.get(fields.get("tunit", "sec"), 0)
    return {
        "spacing_mm": (
            z_mm * abs(fields.get("spacing", 1) or 1),
            y_mm / y_density,
            x_mm / x_density,
        ),
        "time_step_s": fields.get("finterval", 0) * seconds_per_unit,
        "units": "HU" if str(fields.get("vunit")).lower() in ("hu", "hounsfield") else None,
    }


def read_calibration(tiff: tifffile.TiffFile) -> tuple[float, ...] | None:
    """Read ImageJ's polynomial from stored numbers to values.

    ImageJ stores signed 16-bit images as unsigned, with the polynomial (-32768, 1).

    Args:
        tiff: The open file.

    Returns:
        The coefficients, constant term first. Empty without a calibration, and None if the
        calibration is not a polynomial.
    """
    fields, page = tiff.imagej_metadata or {}, tiff.pages.first
    if "cf" not in fields or page.dtype not in (np.uint8, np.uint16) or page.samplesperpixel > 1:
        return ()
    if fields["cf"] not in _IMAGEJ_POLYNOMIALS:
        return None
    return tuple(float(fields.get(f"c{power}", 0)) for power in range(fields["cf"] + 2))


def order_planes(tiff: tifffile.TiffFile, pages: list[Any]) -> np.ndarray:
    """Arrange the planes of a TIFF file as volumes of slices.

    Z is the slice axis. Time, channels and further images of an OME file form the outer axis, in
    their stored order. A stack with one axis other than time is a single volume.

    Args:
        tiff: The open file.
        pages: Its full-resolution pages.

    Returns:
        The stored index of each plane, (volumes, slices).

    Raises:
        EOFError: Declared planes are missing.
        NotAScanError: The file has stacks of different shapes.
    """
    series, plane_size = tiff.series[0], pages[0].size
    plane_count = max(len(pages), series.size // plane_size)
    if plane_count > len(pages) and not series.is_truncated:
        raise EOFError(f"it ends after page {len(pages)} of {plane_count}")
    _require_declared_planes(tiff, plane_count)
    axis_lengths = [(axis, n) for axis, n in zip(series.axes, series.shape, strict=True) if n > 1]
    stack_axes = [(axis, length) for axis, length in axis_lengths if axis not in "YXS"]
    indices = np.arange(plane_count)
    if series.kind == "ome" and not series.is_truncated:
        index_of_offset = {page.offset: index for index, page in enumerate(pages)}
        planes: list[Any] = [page for image in tiff.series for page in image.pages]
        if any(page is None for page in planes):
            raise EOFError("some of the planes that its OME description declares are missing")
        indices = np.array([index_of_offset[page.offset] for page in planes])
    axes, shape = "".join(axis for axis, _ in stack_axes), [length for _, length in stack_axes]
    is_uniform = all(image.shape == series.shape for image in tiff.series)
    if len(axes) < 2 and axes != "T" and not (series.kind == "ome" and axes and is_uniform):
        return indices[None]
    if not is_uniform or len(indices) % math.prod(shape):
        raise NotAScanError("it holds stacks of different shapes; save each separately")
    indices = indices.reshape(-1, *shape)
    candidates = [index for index, axis in enumerate(axes) if axis not in "TC"]
    if "Z" not in axes and not candidates:
        return indices.reshape(-1, 1)
    slice_axis = axes.index("Z") if "Z" in axes else candidates[-1]
    return np.moveaxis(indices, 1 + slice_axis, -1).reshape(-1, shape[slice_axis])


def _require_declared_planes(tiff: tifffile.TiffFile, plane_count: int) -> None:
    """Refuse a truncated ImageJ stack with one page, of which tifffile would read the first plane.

    A page that another program has extracted keeps the description too, but no further data.
    """
    page, declared_count = tiff.pages.first, (tiff.imagej_metadata or {}).get("images", 1)
    surplus_bytes = tiff.filehandle.size - page.dataoffsets[0] - page.nbytes
    if (
        plane_count == 1 < declared_count
        and page.offset < page.dataoffsets[0]
        and surplus_bytes > 16
    ):
        raise EOFError(f"it ends before the last of its {declared_count} planes")
