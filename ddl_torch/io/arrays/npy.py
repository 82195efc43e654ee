"""NumPy arrays as scans."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import NotAScanError, Source, read_raw_planes, stream_slices
from ddl_torch.io.scan import NO_SPACING_NOTE, Scan


def parse_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parse a .npy header.

    Args:
        file: The binary file, at its start. It is left at the first value.

    Returns:
        The shape, whether the values are in Fortran order, and the dtype.
    """
    is_version_1 = npy.read_magic(file) == (1, 0)
    parse = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    return parse(file)


def read_header(source: Source, file: IO[bytes]) -> Scan:
    """Read the header of a real (y, x), (slice, y, x) or (volume, slice, y, x) array.

    Args:
        source: The .npy file or zip member.
        file: Its open binary file, at its start.

    Returns:
        The scan, with unknown geometry.

    Raises:
        NotAScanError: The array has another dtype or shape.
    """
    stored_shape, is_fortran_order, dtype = parse_header(file)
    if dtype.kind == "c":
        raise NotAScanError("a complex array is k-space, not an image; reconstruct it first")
    if dtype.kind not in "biuf" or len(stored_shape) not in (2, 3, 4) or min(stored_shape) < 1:
        raise NotAScanError(
            f"{dtype} {stored_shape} is not a (y, x), (slice, y, x) or (volume, slice, y, x) "
            "array of numbers"
        )
    if len(stored_shape) > 2 and stored_shape[-1] <= 4 and min(stored_shape[-3:-1]) >= 16:
        raise NotAScanError(
            f"shape {stored_shape} has channels or slices last; "
            "save it as (slice, y, x), or as PNG or TIFF"
        )
    shape = (math.prod(stored_shape[:-2]), stored_shape[-2], stored_shape[-1])
    notes = [NO_SPACING_NOTE]
    if len(stored_shape) > 2:
        notes.append(f"the axes are taken as ({'volume, ' * (len(stored_shape) == 4)}slice, y, x)")
    if is_fortran_order:
        if source.member:
            limits.IN_MEMORY_BYTES.check(math.prod(shape) * dtype.itemsize, source.path)
        decode = partial(_decode_fortran_planes, source)
    else:
        decode = partial(_decode_planes, file.tell(), shape, dtype)
    return Scan(
        path=source.path,
        shape=shape,
        format="npy",
        dtype=dtype.newbyteorder("="),
        notes=tuple(notes),
        volumes=math.prod(stored_shape[:-3]),
        spacing_known=False,
        orientation_known=False,
        position_known=False,
        files=(source.file,),
        reader=partial(stream_slices, [(source, decode)]),
    )


def _decode_planes(
    offset: int, shape: tuple[int, int, int], dtype: np.dtype, file: IO[bytes]
) -> Iterator[np.ndarray]:
    file.seek(offset)
    yield from read_raw_planes(file, shape, dtype)


def _decode_fortran_planes(source: Source, file: IO[bytes]) -> Iterator[np.ndarray]:
    # Each slice is spread over the whole file, and a member of a zip cannot be mapped.
    array = npy.read_array(file) if source.member else npy.open_memmap(source.file, "r")
    yield from (array[index] for index in np.ndindex(array.shape[:-2]))


def write(
    path: Path, shape: tuple[int, ...], dtype: np.dtype, blocks: Iterable[np.ndarray]
) -> None:
    """Stream an array to a .npy file.

    Args:
        path: The output file.
        shape: The array's shape. Its first axis is dropped if its length is 1.
        dtype: The stored type.
        blocks: Consecutive parts of the array, in C order.
    """
    shape = tuple(map(int, shape[1:] if shape[0] == 1 else shape))
    with path.open("wb") as file:
        header = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
        npy.write_array_header_1_0(file, header)
        file.writelines(block.astype(dtype, copy=False).tobytes() for block in blocks)
