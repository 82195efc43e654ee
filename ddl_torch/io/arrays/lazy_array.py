"""A lazily read array in a file, and the names of its axes."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import report_read_errors

Index = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class LazyArray:
    """An array in a file, whose values are read on demand.

    Attributes:
        path: The file or directory.
        name: The array's name in a container; empty if the file has only one array.
        shape: The length of each axis.
        dtype: The type of the values.
        reader: Reads a region, given one slice for each axis.
        attributes: String metadata, such as HDF5's `axes` and `units`.
        files: The data files, if `path` is a directory, is one of a pair, or links to others.
        supports_partial_reads: False if every read costs as much as reading the entire array.
    """

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    reader: Callable[[Index], np.ndarray]
    attributes: Mapping[str, str] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    supports_partial_reads: bool = True

    @property
    def label(self) -> str:
        """The name to use in messages."""
        return self.name or "the array"

    @property
    def unit(self) -> str:
        """The `units` or `unit` attribute, or an empty string."""
        return (self.attributes.get("units") or self.attributes.get("unit", "")).strip()

    @property
    def squeezed_shape(self) -> tuple[int, ...]:
        """The shape without axes of length 1, which MATLAB adds and drops implicitly."""
        return tuple(length for length in self.shape if length != 1)

    def read(self, *index: slice) -> np.ndarray:
        """Read a region of the array.

        Args:
            *index: A slice for each leading axis. The remaining axes are read in full.

        Returns:
            The values, with every axis kept. They may be a view, and must not be modified.

        Raises:
            InputError: The file is unreadable, or the read would exceed the memory limit.
        """
        index += (slice(None),) * (len(self.shape) - len(index))
        with report_read_errors(self.path):
            region_shape = (
                len(range(n)[axis_slice]) for n, axis_slice in zip(self.shape, index, strict=True)
            )
            element_count = math.prod(region_shape if self.supports_partial_reads else self.shape)
            limits.IN_MEMORY_BYTES.check(element_count * self.dtype.itemsize, self.path)
            return np.asanyarray(self.reader(index))

    def read_string(self) -> str:
        """Read all values as one string, separated by spaces."""
        return " ".join(map(str, self.read().ravel())).strip()

    def reorder_axes(self, names: Sequence[str], order: Sequence[str]) -> LazyArray:
        """Return a lazy view with its axes in another order.

        Args:
            names: A name for each axis of `shape`, or else of `squeezed_shape`.
            order: The axis names of the result. Those that are not in `names` get length 1.
        """
        skips_singletons = len(names) != len(self.shape)
        remaining_names = iter(names)
        stored_names = [
            None if skips_singletons and length == 1 else next(remaining_names)
            for length in self.shape
        ]
        missing_names = [name for name in order if name not in names]
        permutation = [[*missing_names, *names].index(name) for name in order]

        def read_region(index: Index) -> np.ndarray:
            region = self.reader(
                tuple(index[order.index(n)] if n else slice(None) for n in stored_names)
            )
            region = region[
                (
                    *[np.newaxis] * len(missing_names),
                    *[slice(None) if n else 0 for n in stored_names],
                )
            ]
            return region.transpose(permutation)

        shape = tuple(
            self.shape[stored_names.index(name)] if name in stored_names else 1 for name in order
        )
        return replace(self, shape=shape, reader=read_region)


def wrap_array(path: Path, name: str, array: np.ndarray) -> LazyArray:
    """Wrap an array that is already in memory as a `LazyArray`.

    Args:
        path: The file that it was read from.
        name: Its name in that file.
        array: The values, which are not copied.
    """
    return LazyArray(path, name, array.shape, array.dtype, array.__getitem__)


def parse_axis_names(
    array: LazyArray, axes: str, aliases: Mapping[str, str], usage: str
) -> list[str]:
    """Parse the value of `--axes`.

    Args:
        array: The array whose axes are named, with or without those of length 1.
        axes: Names separated by commas or colons.
        aliases: The canonical name for each accepted lower-case name. The first two distinct
            canonical names are required, and the others are optional.
        usage: A description of the valid names, for the error message.

    Returns:
        The canonical name of each axis.

    Raises:
        InputError: A name is unknown, repeated or missing, or their number does not match `array`.
    """
    names = [aliases.get(word.strip().lower(), "") for word in re.split("[,:]", axes)]
    required_names = list(dict.fromkeys(aliases.values()))[:2]
    if "" in names or len(set(names)) < len(names) or not set(required_names) <= set(names):
        raise InputError(f"{array.path}: --axes {axes} is not understood; name {usage}.")
    if len(names) not in (len(array.shape), len(array.squeezed_shape)):
        raise InputError(
            f"{array.path} has shape {array.shape} but --axes names {len(names)} axes; "
            "name each one."
        )
    return names
