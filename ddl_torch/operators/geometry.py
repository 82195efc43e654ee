"""CT scan geometries: parallel, fan and cone beams.

The conventions are those of ASTRA's 'parallel' and 'fanflat' geometries. Lengths are in mm. The
origin is the image centre, x points right along the columns and y up, towards row 0. At angle θ
the detector's bins count along (cos θ, sin θ) and its central ray travels along (−sin θ, cos θ):
at θ = 0 a fan's source is below the image, bins follow columns, and the scan turns anticlockwise.
A cone is that fan with a height z, which grows with both the slice and the detector row.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ddl_torch.operators.angle_units import are_degrees

ViewIndices = slice | Sequence[int] | Tensor
# Slices of the views, each with its (batch, views, detector_rows, bins) values. 2D has one row.
ViewChunks = Iterable[tuple[slice, Tensor]]
FloatArray = NDArray[np.float64]


def _parse_finite_array(name: str, value: Any) -> FloatArray:
    try:
        numbers = np.asarray(value.tolist() if isinstance(value, Tensor) else value, np.float64)
    except TypeError, ValueError:
        raise ValueError(f"{name} must be numeric, got {value!r}") from None
    if not np.isfinite(numbers).all():
        raise ValueError(f"{name} must be finite")
    return numbers


def _parse_positive_integers(name: str, value: Any, shape: tuple[int, ...], expected: str) -> Any:
    numbers = _parse_finite_array(name, value)
    if numbers.shape != shape or (numbers < 1).any() or (numbers % 1).any():
        raise ValueError(f"{name} must be {expected}, got {value!r}")
    return numbers.astype(int).tolist()


def _create_centred_coordinates(count: int) -> FloatArray:
    return np.arange(count, dtype=np.float64) - (count - 1) / 2


@dataclass(frozen=True, repr=False)
class Geometry(ABC):
    """An image grid and its views. Instances with equal fields compare and hash as equal.

    Attributes:
        size: The (rows, columns) of the image.
        angles: One per view, in radians and any order. Stored as a tuple of floats.
        detectors: The number of detector bins.
        pixel_mm: The side of a square pixel.
        detector_mm: The bin pitch.
        offset_mm: The offset of the detector's centre from the central ray, towards higher bins.
    """

    size: tuple[int, int]
    angles: Sequence[float]
    detectors: int
    pixel_mm: float = 1.0
    detector_mm: float = 1.0
    offset_mm: float = 0.0

    def __post_init__(self) -> None:
        angles = _parse_finite_array("angles", self.angles)
        if angles.ndim != 1 or not angles.size:
            raise ValueError(f"angles must list at least one view, got shape {angles.shape}")
        if are_degrees(angles):
            raise ValueError(
                f"angles must be in radians, but run from {angles.min():g} to {angles.max():g}, "
                "which looks like degrees; convert them with numpy.radians"
            )
        self._set_field("angles", tuple(angles.tolist()))
        self._set_field(
            "size",
            tuple(_parse_positive_integers("size", self.size, (2,), "two positive integers")),
        )
        self._validate_count("detectors")
        self._validate_length("pixel_mm", lower_bound=0)
        self._validate_length("detector_mm", lower_bound=0)
        self._validate_length("offset_mm")

    def __repr__(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        first, last = self.angles[0], self.angles[-1]
        values["angles"] = f"<{len(self.angles)} from {first:.4g} to {last:.4g} rad>"
        return f"{type(self).__name__}({', '.join(f'{k}={v}' for k, v in values.items())})"

    @property
    def image_shape(self) -> tuple[int, ...]:
        """(rows, columns), or (slices, rows, columns) for a cone."""
        return self.size

    @property
    def data_shape(self) -> tuple[int, ...]:
        """(views, bins), or (views, detector_rows, bins) for a cone."""
        return len(self.angles), self.detectors

    @property
    def axis_magnification(self) -> float:
        """The geometric magnification of a point on the rotation axis."""
        return 1.0

    @property
    def axis_bin(self) -> float:
        """The fractional bin onto which the rotation axis projects in every view."""
        return (self.detectors - 1) / 2 - self.offset_mm / self.detector_mm

    def compute_bin_positions(self) -> FloatArray:
        """Return each bin's offset from the central ray, (bins,), in mm on the detector."""
        return _create_centred_coordinates(self.detectors) * self.detector_mm + self.offset_mm

    def subset(self, views: ViewIndices) -> Self:
        """Select a subset of the views.

        Args:
            views: A slice, or view indices in the order that the result should have.

        Returns:
            A copy of the geometry with only those views.

        Raises:
            ValueError: If an index is out of range, or no view is selected.
        """
        indices = views if isinstance(views, slice) else torch.as_tensor(views).tolist()
        try:
            return replace(self, angles=np.asarray(self.angles)[indices].tolist())
        except IndexError as error:
            raise ValueError(f"cannot choose among {len(self.angles)} views: {error}") from None

    def compute_detector_coordinates(
        self, points_x: Tensor, points_y: Tensor, views: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Project points onto the detector.

        Args:
            points_x: x coordinates, in mm.
            points_y: y coordinates, in mm. They broadcast with `points_x`.
            views: The views to project in.

        Returns:
            The fractional bin and the magnification of each point, both (views, *points). Bin k has
            its centre at k.
        """
        point_ndim = max(points_x.ndim, points_y.ndim)
        angles = torch.tensor(self.angles[views], dtype=torch.float64).reshape(
            -1, *[1] * point_ndim
        )
        dtype = torch.result_type(points_x, 1.0)
        cos, sin = (
            component.to(points_x.device, dtype) for component in (angles.cos(), angles.sin())
        )
        magnification = self._compute_magnification(points_y * cos - points_x * sin)
        position_mm = (points_x * cos + points_y * sin) * magnification
        return position_mm / self.detector_mm + self.axis_bin, magnification

    def compute_ray_lines(self) -> tuple[FloatArray, FloatArray]:
        """Express each ray as the line x cos φ + y sin φ = d.

        Returns:
            φ in radians and d in mm, both (views, bins).
        """
        fan_angle, distance = self._compute_fan_angle_and_distance(self.compute_bin_positions())
        normal_angle = np.asarray(self.angles)[:, None] - fan_angle
        return normal_angle, np.broadcast_to(distance, normal_angle.shape)

    @abstractmethod
    def _compute_magnification(self, depth_mm: Tensor) -> Tensor:
        """Return the magnification at `depth_mm` beyond the axis, along the central ray."""

    @abstractmethod
    def _compute_fan_angle_and_distance(
        self, position_mm: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the fan angle and the distance from the axis of rays that end at `position_mm`."""

    def _set_field(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _validate_count(self, name: str) -> None:
        self._set_field(
            name, _parse_positive_integers(name, getattr(self, name), (), "a positive integer")
        )

    def _validate_length(self, name: str, lower_bound: float = -math.inf) -> None:
        length = _parse_finite_array(name, getattr(self, name))
        if length.ndim:
            raise ValueError(f"{name} must be one number, got shape {length.shape}")
        if length <= lower_bound:
            raise ValueError(f"{name} must be above {lower_bound:g}, got {length:g}")
        self._set_field(name, float(length))


@dataclass(frozen=True, repr=False)
class ParallelBeam(Geometry):
    """Parallel-beam geometry: the view at θ projects (x, y) to x cos θ + y sin θ."""

    def _compute_magnification(self, depth_mm: Tensor) -> Tensor:
        return torch.ones_like(depth_mm)

    def _compute_fan_angle_and_distance(
        self, position_mm: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        return np.zeros_like(position_mm), position_mm


@dataclass(frozen=True, kw_only=True, repr=False)
class FanBeam(Geometry):
    """A point source at `source_to_axis_mm` · (sin θ, −cos θ) that faces a flat detector.

    `detector_mm` and `offset_mm` are measured on the detector. Rays cross the whole image, so the
    detector may be a virtual one through the axis.

    Attributes:
        source_to_axis_mm: The orbit's radius. It must exceed half the image's diagonal.
        source_to_detector_mm: The distance from the source to the detector, at least
            `source_to_axis_mm`.
    """

    source_to_axis_mm: float
    source_to_detector_mm: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_length("source_to_axis_mm", lower_bound=0)
        self._validate_length("source_to_detector_mm", lower_bound=0)
        corner_mm = math.hypot(*self.size) * self.pixel_mm / 2
        if self.source_to_axis_mm <= corner_mm:
            raise ValueError(
                f"source_to_axis_mm={self.source_to_axis_mm:g} puts the source inside the image, "
                f"whose corners are {corner_mm:g} mm from the axis; check pixel_mm and size"
            )
        if self.source_to_detector_mm < self.source_to_axis_mm:
            raise ValueError(
                f"source_to_detector_mm={self.source_to_detector_mm:g} is less than "
                f"source_to_axis_mm={self.source_to_axis_mm:g}; measure both from the source"
            )

    @property
    def axis_magnification(self) -> float:
        return self.source_to_detector_mm / self.source_to_axis_mm

    def _compute_magnification(self, depth_mm: Tensor) -> Tensor:
        return self.source_to_detector_mm / (self.source_to_axis_mm + depth_mm)

    def _compute_fan_angle_and_distance(
        self, position_mm: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        fan_angle = np.arctan(position_mm / self.source_to_detector_mm)
        return fan_angle, self.source_to_axis_mm * np.sin(fan_angle)


@dataclass(frozen=True, kw_only=True, repr=False)
class ConeBeam(FanBeam):
    """Cone-beam geometry with a circular orbit in the central plane of a volume.

    `size`, `compute_ray_lines` and `compute_detector_coordinates` describe that plane.

    Attributes:
        slices: The number of slices in the volume.
        slice_mm: The slice spacing.
        detector_rows: The number of detector rows.
        row_mm: The row pitch, on the detector.
        row_offset_mm: The offset of the detector's centre from that plane, towards higher rows.
    """

    slices: int
    slice_mm: float = 1.0
    detector_rows: int
    row_mm: float = 1.0
    row_offset_mm: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_count("slices")
        self._validate_count("detector_rows")
        self._validate_length("slice_mm", lower_bound=0)
        self._validate_length("row_mm", lower_bound=0)
        self._validate_length("row_offset_mm")

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self.slices, *self.size

    @property
    def data_shape(self) -> tuple[int, ...]:
        return len(self.angles), self.detector_rows, self.detectors

    def compute_row_positions(self) -> FloatArray:
        """Return each detector row's height above the orbit's plane, (detector_rows,), in mm."""
        return _create_centred_coordinates(self.detector_rows) * self.row_mm + self.row_offset_mm

    def compute_obliquity(self) -> FloatArray:
        """Return each ray's length over its length in the orbit's plane, (detector_rows, bins)."""
        in_plane_length = np.hypot(self.source_to_detector_mm, self.compute_bin_positions())
        return np.hypot(1, self.compute_row_positions()[:, None] / in_plane_length)
