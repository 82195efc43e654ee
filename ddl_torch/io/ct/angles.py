"""Reading of view angles from a range, a list or a file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.arrays.containers import find_array
from ddl_torch.io.arrays.image_stacks import open_stack
from ddl_torch.io.arrays.lazy_array import LazyArray, wrap_array
from ddl_torch.io.ct.angle_table import parse_angle_unit, read_angle_column
from ddl_torch.io.ct.formats import read_numeric_array
from ddl_torch.io.files.opening import AnyPath, get_suffix

_NUMBER_PATTERN = r"\s*([-+]?(?:\d+(?:\.\d+)?|\.\d+))\s*"
_RANGE_PATTERN = re.compile(rf"{_NUMBER_PATTERN}(:|\.\.){_NUMBER_PATTERN}")


@dataclass(frozen=True)
class Angles:
    """View angles as specified: an explicit list, or an evenly spaced range.

    Attributes:
        label: The name of their source, for messages.
        values: One angle per view, or the two ends of a range.
        unit: "deg", "rad", or "" if none is stated.
        endpoint: Whether a range includes its end. None for a list.
        notes: Messages about what was inferred while reading.
    """

    label: str
    values: np.ndarray
    unit: str = ""
    endpoint: bool | None = None
    notes: tuple[str, ...] = ()

    @property
    def count(self) -> int | None:
        """The number of listed angles, or None for a range."""
        return len(self.values) if self.endpoint is None else None

    def to_degrees(
        self, view_count: int, radians: bool, path: Path
    ) -> tuple[np.ndarray, list[str]]:
        """Convert to one angle per view, in degrees.

        Values without a unit that span at most 2π are taken as radians.

        Args:
            view_count: The number of views that a range is divided into.
            radians: Whether to treat the values as radians, whatever their unit.
            path: The scan's path, for error messages.

        Returns:
            The angles, (views,), and notes about the assumptions.

        Raises:
            InputError: If the span of the values contradicts their unit.
        """
        values = self.values
        if self.endpoint is not None:
            values = np.linspace(values[0], values[1], view_count, self.endpoint)
        if radians or self.unit.startswith("rad"):
            if np.ptp(values) > 60:
                raise InputError(
                    f"{path}: {self.label} spans {np.ptp(values):.4g}, which looks like degrees, "
                    "not radians; give the degrees with --angles."
                )
            return np.degrees(values), list(self.notes)
        if not (len(values) > 2 and 0 < np.ptp(values) <= 2.001 * np.pi):
            return values, list(self.notes)
        if self.unit:
            raise InputError(
                f"{path}: {self.label} spans only {np.ptp(values):.3g}, which looks like radians; "
                "convert it with numpy.degrees, or add --radians."
            )
        note = f"{self.label} spans less than 2π, and is taken as radians"
        return np.degrees(values), [*self.notes, note]


def read_angles(
    source: LazyArray | AnyPath | Sequence[float] | np.ndarray | None,
    arrays: Mapping[str, LazyArray],
    path: Path,
) -> Angles:
    """Read the view angles of a scan.

    Args:
        source: A range in degrees, as START:STOP or FIRST..LAST; one of `arrays` or its name; the
            path of a .npy file or a text table; or a sequence in degrees.
        arrays: The arrays in the scan's file, by name.
        path: The scan's path, for error messages.

    Returns:
        The angles, not yet converted to degrees.

    Raises:
        InputError: If `source` is None or holds no valid list of angles.
    """
    if source is None:
        raise InputError(
            f"{path} records no angles; give --angles START:STOP in degrees, such as 0:180, "
            "or a file that lists them."
        )
    if isinstance(source, str) and (range_match := _RANGE_PATTERN.fullmatch(source)):
        return Angles(
            "--angles",
            np.array([range_match[1], range_match[3]], float),
            "deg",
            range_match[2] == "..",
        )
    notes: tuple[str, ...] = ()
    if isinstance(source, LazyArray):
        array = source
    elif isinstance(source, str | PathLike):
        stored = find_array(arrays, str(source))
        array, notes = (stored, ()) if stored else _read_angle_file(Path(source), path)
    else:
        return Angles(
            "--angles", _read_angle_values(wrap_array(path, "--angles", np.asarray(source))), "deg"
        )
    label = array.name or array.path.name
    return Angles(
        label, _read_angle_values(array), parse_angle_unit(f"{array.unit} {label}"), notes=notes
    )


def _read_angle_values(array: LazyArray) -> np.ndarray:
    values = np.atleast_1d(read_numeric_array(array))
    if values.ndim > 1 or not values.size:
        raise InputError(
            f"{array.path}: {array.label} has shape {array.shape}; store one angle a view."
        )
    if np.abs(values).max() > 1e9:
        raise InputError(f"{array.path}: {array.label} is too large for angles.")
    return values


def _read_angle_file(angle_path: Path, scan_path: Path) -> tuple[LazyArray, tuple[str, ...]]:
    if not angle_path.is_file():
        raise InputError(
            f"{scan_path}: --angles {angle_path} is neither a file nor a range; "
            "0:180 leaves the end out, and 0..180 includes it."
        )
    if get_suffix(angle_path) == ".npy":
        return open_stack(angle_path), ()
    values, unit, notes = read_angle_column(angle_path)
    return replace(
        wrap_array(angle_path, angle_path.name, values), attributes={"unit": unit}
    ), notes
