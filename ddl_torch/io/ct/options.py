"""The options of a CT scan, as specified by the user or recorded in a file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Literal, Self, get_args

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.files.opening import AnyPath

Beam = Literal["parallel", "fan", "cone"]

# Options with a scalar value. A file may store them under these names.
SCALAR_OPTION_NAMES = (
    "detector_mm",
    "row_mm",
    "source_to_axis_mm",
    "source_to_detector_mm",
    "offset_mm",
    "row_offset_mm",
    "pixel_mm",
    "slice_mm",
    "slices",
    "photons",
    "water_per_mm",
)


@dataclass(frozen=True, kw_only=True, eq=False)
class SinogramOptions:
    """The CT options of `ddl infer`; see docs/sinograms.md. None means unspecified.

    Attributes:
        angles: A range or a sequence in degrees, a file, or the name of an array in the scan.
        radians: Whether `angles` are in radians.
        beam: The beam type.
        detector_mm: The bin pitch.
        row_mm: The pitch of the detector rows.
        source_to_axis_mm: The distance from the source to the rotation axis.
        source_to_detector_mm: The distance from the source to the detector.
        centre: The fractional bin of the rotation axis; "auto" estimates it.
        offset_mm: The offset of the detector's centre from the central ray, along the bins.
        row_offset_mm: The same offset along the rows.
        rows: The detector rows to read.
        flats: Flat frames, as a path or an array name; a constant level; or "none".
        darks: Dark frames, in the same forms as `flats`.
        keep_bad_rays: Whether to disable the masking of faulty rays.
        photons: The unattenuated count per ray.
        water_per_mm: The attenuation of water, which converts 1/mm to HU.
        size: The side of the image, or its (rows, columns).
        pixel_mm: The pixel size of the image.
        slices: The number of slices in a cone's volume.
        slice_mm: The slice spacing.
    """

    angles: AnyPath | Sequence[float] | np.ndarray | None = None
    radians: bool | None = None
    beam: Beam | None = None
    detector_mm: float | None = None
    row_mm: float | None = None
    source_to_axis_mm: float | None = None
    source_to_detector_mm: float | None = None
    centre: float | Literal["auto", "middle"] | None = None
    offset_mm: float | None = None
    row_offset_mm: float | None = None
    rows: slice | None = None
    flats: AnyPath | float | None = None
    darks: AnyPath | float | None = None
    keep_bad_rays: bool | None = None
    photons: float | None = None
    water_per_mm: float | None = None
    size: int | tuple[int, int] | None = None
    pixel_mm: float | None = None
    slices: int | None = None
    slice_mm: float | None = None

    def __post_init__(self) -> None:
        for name in SCALAR_OPTION_NAMES:
            value, is_signed = getattr(self, name), name.endswith("offset_mm")
            if value is not None and not (_is_number(value) and (is_signed or value > 0)):
                raise InputError(f"{name} must be one {'' if is_signed else 'positive '}number.")
            if value and name.endswith("_mm") and not (is_signed or 1e-9 < value < 1e9):
                raise InputError(f"{name} is {value:g}; check that it is in millimetres.")
        if self.slices is not None and self.slices % 1:
            raise InputError(f"slices={self.slices} must be an integer.")
        if self.size is not None:
            size = np.ravel(self.size)
            if len(size) not in (1, 2) or not all(
                _is_number(n) and 0 < n < 1e9 and n % 1 == 0 for n in size
            ):
                raise InputError("size must be a positive whole number or (rows, columns).")
        if self.rows is not None and not (isinstance(self.rows, slice) and self.rows.step != 0):
            raise InputError(
                "rows must be a row index or a slice, START:STOP or START:STOP:STEP; "
                f"got {self.rows!r}."
            )
        if self.beam not in (None, *get_args(Beam)):
            raise InputError(f"beam must be parallel, fan or cone; got {self.beam!r}.")
        if self.centre not in (None, "auto", "middle") and not _is_number(self.centre):
            raise InputError(f"centre must be a bin position, auto or middle; got {self.centre!r}.")

    def list_specified_names(self) -> list[str]:
        """Return the names of the options that are not None."""
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    def merge_with_recorded(self, recorded: Self) -> Self:
        """Fill the unspecified options from those that a file records.

        Args:
            recorded: The file's options, which have lower priority.

        Returns:
            The merged options.
        """
        return replace(
            recorded, **{name: getattr(self, name) for name in self.list_specified_names()}
        )


def format_flag(name: str) -> str:
    """Format an option's name as a command-line flag.

    Args:
        name: A field name, such as "pixel_mm".

    Returns:
        The flag, such as "--pixel-mm".
    """
    return "--" + name.replace("_", "-")


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)
