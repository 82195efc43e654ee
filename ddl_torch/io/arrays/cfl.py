"""BART's pair of files: column-major complex64 in .cfl, and its dimensions in .hdr."""

import math
from collections.abc import Iterable
from itertools import batched
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.arrays.bart_layout import Layout
from ddl_torch.io.arrays.lazy_array import Index, LazyArray
from ddl_torch.io.files.atomic import write_atomically
from ddl_torch.io.files.opening import read_text, report_read_errors
from ddl_torch.io.scan import Scan

COIL_DIM, SET_DIM, ECHO_DIM, TIME_DIM, TIME2_DIM, SLICE_DIM, DIM_COUNT = 3, 4, 5, 10, 11, 13, 16


def choose_layout(header: Scan) -> Layout:
    """Choose the BART dimensions for the slices of a scan.

    Args:
        header: The scan to write.

    Returns:
        The layout of its source array, if it has one. Otherwise slices are on `SLICE_DIM`, and
        volumes on `ECHO_DIM` if their echo numbers differ, or else on `TIME_DIM`.
    """
    echo_numbers = {volume.echo_number for volume in header.volume_metadata}
    volume_dim = ECHO_DIM if len(echo_numbers) == header.volumes else TIME_DIM
    outer_axes = (volume_dim, header.volumes), (SLICE_DIM, header.slices_per_volume)
    return header.bart_layout or Layout(outer_axes)


def open_cfl_pair(path: Path) -> LazyArray:
    """Open a BART array lazily.

    Args:
        path: Either the .cfl or the .hdr file.

    Returns:
        A complex64 array with at least BART's 16 axes.

    Raises:
        InputError: One file is missing, or the size of the data differs from the header's.
    """
    path, header = path.with_suffix(".cfl"), path.with_suffix(".hdr")
    if not path.is_file():
        raise InputError(f"{header} lacks its data; put {path.name} beside it.")
    if not header.is_file():
        raise InputError(f"{path} lacks its dimensions; put {header.name} beside it.")
    with report_read_errors(header):
        lines = [line.strip() for line in read_text(header).splitlines()]
        dims = [int(size) for size in lines[lines.index("# Dimensions") + 1].split()]
    with report_read_errors(path):
        if min(dims) < 0 or path.stat().st_size != 8 * math.prod(dims):
            raise ValueError(f"its size does not match the dimensions in {header.name}")
    shape = (*dims, *[1] * (DIM_COUNT - len(dims)))

    def read_region(index: Index) -> np.ndarray:  # Mapping per call frees the pages.
        return np.memmap(path, "<c8", mode="r", shape=shape, order="F")[index]

    return LazyArray(path, "", shape, np.dtype(np.complex64), read_region, files=(path, header))


def write(
    path: Path,
    shape: tuple[int, ...],
    slices: Iterable[np.ndarray],
    *,
    layout: Layout | None = None,
    sources: tuple[Path, ...] = (),
) -> None:
    """Stream slices to a .cfl file and its .hdr, atomically.

    Args:
        path: The .cfl file.
        shape: (slice, [set,] coil, y, x). `shape[0]` counts the slices of all volumes.
        slices: Arrays of `shape[1:]`, or (y, x) for one coil, one volume after another.
        layout: By default y and x are on dimensions 0 and 1, and the slices on `SLICE_DIM`.
        sources: The files that the output is made from. Its permissions are no wider.
    """
    slice_count, *sets, coil_count, rows, columns = shape
    layout = layout or Layout(((SLICE_DIM, slice_count),))
    z_dim, y_dim, x_dim = layout.spatial_dims
    block_dims = [z_dim, SET_DIM, COIL_DIM, y_dim, x_dim]
    block_shape = layout.depth, math.prod(sets), coil_count, rows, columns
    dims = [1] * DIM_COUNT
    for dim, length in (*layout.outer_axes, *zip(block_dims, block_shape, strict=True)):
        dims[dim] = length
    # The file is column-major, so each block is contiguous, but the blocks are in another order.
    strides = [8 * math.prod(dims[:dim]) for dim, _ in layout.outer_axes]
    indices = np.ndindex(*(length for _, length in layout.outer_axes))
    with (
        write_atomically(path, sources) as data,
        write_atomically(path.with_suffix(".hdr")) as header,
    ):
        with data.open("wb") as file:
            for block_slices, index in zip(
                batched(slices, layout.depth, strict=True), indices, strict=True
            ):
                block = np.array(block_slices, "<c8").reshape(block_shape)
                file.seek(int(np.dot(index, strides)))
                file.write(block.transpose(np.argsort(block_dims)).tobytes(order="F"))
        header.write_text(f"# Dimensions\n{' '.join(map(str, dims))}\n")
