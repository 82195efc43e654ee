"""One pass of ART or SART in a single CPU kernel.

Up to eight images stay interleaved and padded throughout, like the bands of `joseph_cpu`. They are
transposed only when the traversal direction changes between subsets.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from ddl_torch._jit.compilation import kernel, run_in_parallel
from ddl_torch._jit.simd import inlined_kernel, inner_kernel, intrinsic
from ddl_torch.operators._kernels.joseph_cpu import (
    MARGIN,
    Array,
    Lanes,
    iterate_lane_groups,
    locate_ray_in_band,
)
from ddl_torch.operators._kernels.joseph_simd import BAND_HEIGHT, gather_ray, scatter_ray
from ddl_torch.solvers.ray_subsets import RaySubsets

_TILE_SIZE, _PIXEL_BLOCK_SIZE = 16, 8


@kernel()
def _allocate_padded(rows: int, columns: int, lanes: Lanes, like: Array) -> Array:
    return np.zeros(
        (-(-rows // BAND_HEIGHT) * BAND_HEIGHT, columns + 2 * MARGIN, len(lanes)), like.dtype
    )


@inlined_kernel
def _count_columns(padded: Array) -> int:
    return padded.shape[1] - 2 * MARGIN


@kernel()
def _transpose_padded(source: Array, target: Array, lanes: Lanes) -> None:
    rows, columns = _count_columns(target), _count_columns(source)
    flat_source, flat_target = source.reshape(-1), target.reshape(-1)
    # Unsigned indices avoid the check for negative ones, so the lanes are copied as one vector.
    row_stride, lane_count = np.uint64(source.shape[1] * len(lanes)), np.uint64(len(lanes))
    for first_row in range(0, rows, _TILE_SIZE):
        for column in range(columns):
            read_offset = np.uint64((first_row * source.shape[1] + MARGIN + column) * len(lanes))
            write_offset = np.uint64((column * target.shape[1] + MARGIN + first_row) * len(lanes))
            for row in range(np.uint64(min(_TILE_SIZE, rows - first_row))):
                for lane in range(lane_count):
                    flat_target[write_offset + row * lane_count + lane] = flat_source[
                        read_offset + row * row_stride + lane
                    ]


@inner_kernel
def _project_rays(
    image: Array, rows: int, start: Array, step: Array, sums: Array, lanes: Lanes
) -> None:
    for first_row in range(0, rows, BAND_HEIGHT):
        band = image[first_row:]
        for ray in range(len(start)):
            intersects, position, stride = locate_ray_in_band(
                start[ray], step[ray], first_row, _count_columns(image)
            )
            if intersects:
                gather_ray(band, sums, ray, position, stride, lanes)


@inner_kernel
def _back_project_band(
    band: Array, first_row: int, start: Array, step: Array, values: Array, lanes: Lanes
) -> None:
    for ray in range(len(start)):
        intersects, position, stride = locate_ray_in_band(
            start[ray], step[ray], first_row, _count_columns(band)
        )
        if intersects:
            scatter_ray(band, values, ray, position, stride, lanes)


@intrinsic
def _update_pixel_block(
    _: Any, band: Any, update: Any, sums: Any, first_pixel: Any, lanes: Any
) -> Any:
    """Set band = max(band + update / sums, 0) and then update = 0, for `_PIXEL_BLOCK_SIZE` pixels.

    `sums` has a single lane, which LLVM does not broadcast over the lanes of the others by itself.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        float_type, width = context.get_value_type(band.dtype), _PIXEL_BLOCK_SIZE * len(lanes)

        def get_pointer(index: int, count: int) -> ir.Value:
            data = context.make_array(signature.args[index])(
                context, builder, arguments[index]
            ).data
            first = builder.gep(data, [builder.mul(arguments[3], arguments[3].type(count))])
            return builder.bitcast(
                first, ir.VectorType(float_type, _PIXEL_BLOCK_SIZE * count).as_pointer()
            )

        def clamp_min(vector: ir.Value, floor: float) -> ir.Value:
            floors = vector.type([floor] * vector.type.count)
            return builder.select(builder.fcmp_ordered("<", vector, floors), floors, vector)

        pixels, updates = get_pointer(0, len(lanes)), get_pointer(1, len(lanes))
        divisors = clamp_min(builder.load(get_pointer(2, 1), align=4), 2.0**-60)
        reciprocals = builder.fdiv(divisors.type([1.0] * _PIXEL_BLOCK_SIZE), divisors)
        shuffle_mask = ir.VectorType(ir.IntType(32), width)(
            [element // len(lanes) for element in range(width)]
        )
        reciprocals = builder.shuffle_vector(reciprocals, reciprocals, shuffle_mask)
        step = builder.fmul(builder.load(updates, align=4), reciprocals)
        builder.store(clamp_min(builder.fadd(builder.load(pixels, align=4), step), 0.0), pixels, 4)
        builder.store(step.type(None), updates, 4)

    return types.void(band, update, sums, types.intp, lanes), emit


@inner_kernel
def _fill_range(array: Array, first: int, count: int, value: float) -> None:
    # Many times faster than Numba's own fill and slice assignment.
    flat_array = array.flat
    for index in range(np.uint64(first), np.uint64(first + count)):
        flat_array[index] = value


@inner_kernel
def _apply_update(band: Array, rows: int, update: Array, sums: Array, lanes: Lanes) -> None:
    """Apply and clear `update`. The margins and the rows from index `rows` on stay zero."""
    for first_pixel in range(0, sums.size, _PIXEL_BLOCK_SIZE):
        _update_pixel_block(band, update, sums, first_pixel, lanes)
    row_size, margin = band[0].size, MARGIN * len(lanes)
    for row in range(BAND_HEIGHT):
        _fill_range(band, row * row_size, margin if row < rows else row_size, 0)
        _fill_range(band, (row + 1) * row_size - margin, margin, 0)


@kernel()
def _row_action_kernel(
    images: Array,
    sinograms: Array,
    weights: Array,
    subsets: RaySubsets,
    average: bool,
    lanes: Lanes,
) -> None:
    height, width = images.shape[1:]
    layouts = (
        _allocate_padded(height, width, lanes, images),
        _allocate_padded(width, height, lanes, images),
    )
    updates = _allocate_padded(1, width, lanes, images), _allocate_padded(1, height, lanes, images)
    all_sums = _allocate_padded(1, width, (0,), images), _allocate_padded(1, height, (0,), images)
    for sums in all_sums:
        _fill_range(sums, 0, sums.size, 1)
    for lane in range(len(lanes)):
        for row in range(height):
            for column in range(width):
                layouts[0][row, MARGIN + column, lane] = images[lanes[lane], row, column]
    orientation = 0
    for subset in range(len(subsets.bounds) - 1):
        first, stop = subsets.bounds[subset], subsets.bounds[subset + 1]
        if subsets.transposed[first] != orientation:
            _transpose_padded(layouts[orientation], layouts[1 - orientation], lanes)
            orientation = 1 - orientation
        image, update, sums = layouts[orientation], updates[orientation], all_sums[orientation]
        rows = width if orientation else height
        start, step = subsets.start[first:stop], subsets.step[first:stop]
        lengths = subsets.length_mm[first:stop].astype(images.dtype).reshape(-1, 1)

        values = np.zeros((len(start), len(lanes)), images.dtype)
        _project_rays(image, rows, start, step, values, lanes)
        for ray in range(len(start)):
            entry, length = subsets.entry[first + ray], lengths[ray, 0]
            for lane in range(len(lanes)):
                residual = sinograms[lanes[lane], entry] - length * values[ray, lane]
                values[ray, lane] = residual * weights[lanes[lane], entry] * length

        for first_row in range(0, rows, BAND_HEIGHT):
            _back_project_band(update, first_row, start, step, values, lanes)
            if average:
                _fill_range(sums, 0, sums.size, 0)
                _back_project_band(sums, first_row, start, step, lengths, (0,))
            _apply_update(image[first_row:], rows - first_row, update, sums, lanes)
    if orientation:
        _transpose_padded(layouts[1], layouts[0], lanes)
    for lane in range(len(lanes)):
        for row in range(height):
            for column in range(width):
                images[lanes[lane], row, column] = layouts[0][row, MARGIN + column, lane]


def run_pass(
    images: Tensor, data: Tensor, weights: Tensor, subsets: RaySubsets, average: bool
) -> Tensor:
    """Run one pass of ART or SART.

    Args:
        images: The current estimates, (batch, 1, rows, columns).
        data: Line integrals, (batch, 1, views, bins).
        weights: The weight of each ray's residual, (batch or 1, 1, views, bins).
        subsets: The ordered subsets of rays.
        average: Whether to divide each subset's update by its Aᵀ1, as SART does.

    Returns:
        The updated estimates, (batch, 1, rows, columns).
    """
    result = images.clone(memory_format=torch.contiguous_format)
    sinograms, weights = data.flatten(1).contiguous(), weights.flatten(1).expand(len(data), -1)
    run_group = partial(
        _row_action_kernel,
        result[:, 0].numpy(),
        sinograms.numpy(),
        weights.contiguous().numpy(),
        subsets,
        average,
    )
    groups = list(iterate_lane_groups(len(images)))
    run_in_parallel(
        lambda first, stop: [run_group(lanes) for lanes in groups[first:stop]], len(groups)
    )
    return result
