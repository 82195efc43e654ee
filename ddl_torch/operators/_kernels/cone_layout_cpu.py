"""Helpers for the CPU cone-beam kernels, on arrays whose vertical (z) axis is innermost.

A vertical line of voxels or detector pixels is then contiguous. Horizontal interpolation blends two
lines, and projection resamples the blended line.

Numba's disk cache does not track this file: delete the `.nbi` files after changing it.
"""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ddl_torch._jit.compilation import run_in_parallel
from ddl_torch._jit.simd import (
    LANES,
    add,
    inlined_kernel,
    inner_kernel,
    load,
    maximum,
    minimum,
    multiply,
    multiply_add,
    splat,
    store,
    subtract,
)
from ddl_torch._jit.simd_gather import GATHER_PADDING, gather_table, round_down

Array = NDArray[Any]

# The number of lines that are blended, and then resampled and summed in registers.
LINE_BLOCK_SIZE = 16
_TILE_SIZE = 16


@inner_kernel
def _transpose_kernel(source: Array, target: Array, first: int, stop: int) -> None:
    for plane in range(first, stop):
        source_plane, target_plane = source[plane], target[plane]
        rows, columns = source_plane.shape
        for top in range(0, rows, _TILE_SIZE):
            for column in range(columns):
                for row in range(top, min(top + _TILE_SIZE, rows)):
                    target_plane[np.uintp(column), np.uintp(row)] = source_plane[
                        np.uintp(row), np.uintp(column)
                    ]


def copy_transposed(source: Tensor, target: Tensor) -> None:
    """Compute `target.copy_(source.mT)` in tiles, several times faster than torch.

    Args:
        source: A CPU tensor, (planes, rows, columns).
        target: The CPU tensor to overwrite, (planes, columns, rows).
    """
    run_in_parallel(partial(_transpose_kernel, source.numpy(), target.numpy()), len(source))


def round_up_to_lanes(count: int) -> int:
    """Round the element count `count` up to a multiple of `LANES`."""
    return -(-count // LANES) * LANES


def allocate_line_buffer(height: int, dtype: Any) -> Array:
    """Allocate the buffer for `blend_lines`, with zero padding before and after each line.

    Args:
        height: The number of entries in a line.
        dtype: The NumPy dtype.

    Returns:
        Zeros, (LINE_BLOCK_SIZE, padded height).
    """
    return np.zeros((LINE_BLOCK_SIZE, round_up_to_lanes(height) + 3 * GATHER_PADDING), dtype)


@inlined_kernel
def blend_lines(
    source: Array,
    left: int,
    right: int,
    left_weight: float,
    right_weight: float,
    lines: Array,
    line: int,
) -> None:
    """Write the weighted sum of two vertical lines into one line of a buffer.

    Args:
        source: A contiguous array whose innermost axis is vertical.
        left: The flat offset of the first line in `source`.
        right: The flat offset of the second line.
        left_weight: The weight of the first line.
        right_weight: The weight of the second line.
        lines: The buffer from `allocate_line_buffer`.
        line: The index of the line to write.
    """
    float_type = source.dtype.type
    weights = splat(float_type(left_weight)), splat(float_type(right_weight))
    start = line * lines.shape[1] + GATHER_PADDING
    for z in range(0, lines.shape[1] - 3 * GATHER_PADDING, LANES):
        left_term = multiply(load(source, left + z), weights[0])
        store(lines, start + z, multiply_add(load(source, right + z), weights[1], left_term))


@inlined_kernel
def clamp_vector(positions: Any, minimum_value: Any, maximum_value: Any) -> Any:
    """Clamp each lane of `positions` between the scalars `minimum_value` and `maximum_value`."""
    return minimum(maximum(positions, splat(minimum_value)), splat(maximum_value))


@inlined_kernel
def interpolate_table(
    table: Array, offset: int, positions: Any, max_step: float, allow_jitter: bool
) -> Any:
    """Interpolate linearly between the entries of a table, under the conditions of `gather_table`.

    Args:
        table: A contiguous, padded array.
        offset: The flat offset of position 0.
        positions: A vector of non-negative positions.
        max_step: The signed bound on the change in position from one lane to the next.
        allow_jitter: Whether rounding may move a position slightly against the sign of `max_step`.

    Returns:
        The vector of interpolated values.
    """
    below, above = gather_table(table, (offset, offset + 1), positions, max_step, allow_jitter)
    return multiply_add(subtract(above, below), subtract(positions, round_down(positions)), below)


@inlined_kernel
def accumulate_resampled_lines(
    lines: Array,
    scales: Array,
    heights: Any,
    spacing: float,
    origin: float,
    bounds: Any,
    total: Any,
) -> Any:
    """Sample each line at origin + scale · heights, and accumulate the samples.

    Args:
        lines: The buffer that `blend_lines` filled.
        scales: The scale of each line in use.
        heights: A vector that increases in steps of `spacing`.
        spacing: The difference between adjacent lanes of `heights`.
        origin: The position in a line at height 0.
        bounds: The minimum and maximum position, at most one entry outside the line.
        total: The vector to add the samples to.

    Returns:
        The updated `total`.
    """
    float_type = lines.dtype.type
    shifted_origin, min_position, max_position = (
        float_type(origin - bounds[0]),
        float_type(0),
        float_type(bounds[1] - bounds[0]),
    )
    for line in range(len(scales)):
        positions = multiply_add(splat(scales[line]), heights, splat(shifted_origin))
        start = line * lines.shape[1] + GATHER_PADDING + bounds[0]
        max_step = abs(scales[line] * float_type(spacing))
        total = add(
            total,
            interpolate_table(
                lines, start, clamp_vector(positions, min_position, max_position), max_step, False
            ),
        )
    return total
