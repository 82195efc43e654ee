"""Checks that every writer makes on its destination and on the slices that it receives."""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.files.opening import get_suffix


def require_file_suffix(path: Path, suffixes: Collection[str], advice: str = "") -> None:
    """Raise `InputError` if an output has an unsupported suffix or is a directory.

    Args:
        path: The output file.
        suffixes: The supported lower-case suffixes, with their dots.
        advice: Text that follows their list in the message.
    """
    if get_suffix(path) not in suffixes:
        raise InputError(f"{path} has an unknown ending; use {', '.join(suffixes)}{advice}.")
    if path.is_dir():
        raise InputError(f"{path} is a directory; name a file.")


def validate_slices(
    slices: Iterable[np.ndarray], shape: tuple[int, ...], path: Path
) -> Iterator[np.ndarray]:
    """Yield slices after checking them against a header, which is written before its data.

    Args:
        slices: The slices to write.
        shape: The declared shape of all slices, stacked along the first axis.
        path: The output that the message names.

    Raises:
        InputError: A slice contains NaN or infinite values.
        ValueError: The shape or the number of the slices differs from `shape`.
    """
    slice_count = 0
    for slice_count, plane in enumerate(map(np.asarray, slices), 1):
        if plane.shape != tuple(shape[1:]) or slice_count > shape[0]:
            raise ValueError(f"slice {slice_count}, of shape {plane.shape}, does not fit {shape}")
        if not np.isfinite(plane).all():
            raise InputError(
                f"{path} is not written: slice {slice_count} of the result holds NaN or infinite "
                "values; check the model and its settings."
            )
        yield plane
    if slice_count < shape[0]:
        raise ValueError(f"expected {shape[0]} slices for shape {shape}, got {slice_count}")
