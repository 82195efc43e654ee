"""Joseph's method for a cone beam on the CPU, one sheet of rays at a time.

All sheets traverse a band of rows while it is in cache. Threads never share an output, so results
do not depend on the thread count.
"""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ddl_torch._jit.compilation import run_in_parallel
from ddl_torch._jit.simd import (
    LANES,
    absolute,
    add,
    inlined_kernel,
    inner_kernel,
    load,
    maximum,
    multiply,
    multiply_add,
    splat,
    store,
    subtract,
)
from ddl_torch._jit.simd_gather import GATHER_PADDING, gather_table, round_down
from ddl_torch.operators._kernels.cone_layout_cpu import (
    LINE_BLOCK_SIZE,
    Array,
    accumulate_resampled_lines,
    allocate_line_buffer,
    blend_lines,
    clamp_vector,
    copy_transposed,
    round_up_to_lanes,
)
from ddl_torch.operators._kernels.cone_rays import Sheets, iterate_sheets
from ddl_torch.operators._kernels.joseph_rays import FRACTION_BITS, ONE_PIXEL
from ddl_torch.operators.geometry import ConeBeam


class _Layout(NamedTuple):
    """The padded volume in one traversal direction, and the heights of slices and detector rows.

    Strides are in elements. `slice_heights` is in slices and `row_heights` in mm, and both are
    padded to a multiple of `LANES`.
    """

    rows: int
    columns: int
    row_stride: int
    column_stride: int
    slices: int
    slice_heights: Array
    detector_rows: int
    row_heights: Array
    row_mm: float


@inlined_kernel
def _intersect_row(
    sheets: Sheets, sheet: int, row: int, layout: _Layout
) -> tuple[int, float, float]:
    """Return the left voxel line's offset (-1 if outside), the right line's weight and the rise."""
    position = sheets.rays.start[sheet] + row * sheets.rays.step[sheet] + ONE_PIXEL
    column = position >> FRACTION_BITS
    left = (row + 1) * layout.row_stride + column * layout.column_stride
    right_weight = (position & (ONE_PIXEL - 1)) * (1 / ONE_PIXEL)
    # The rise can be negative only in the padding, when the source nearly touches the volume.
    rise = max(sheets.rise[sheet] + row * sheets.rise_step[sheet], 1e-9)
    return left if 0 <= column <= layout.columns else -1, right_weight, rise


@inner_kernel
def _projection_kernel(
    volume: Array,
    sums: Array,
    sheets: Sheets,
    layout: _Layout,
    lines: Array,
    rises: Array,
    first: int,
    stop: int,
) -> None:
    central_slice = (layout.slices - 1) / 2
    for first_row in range(0, layout.rows, LINE_BLOCK_SIZE):
        for sheet in range(first, stop):
            line_count, length = 0, sheets.rays.length_mm[sheet]
            for row in range(first_row, min(first_row + LINE_BLOCK_SIZE, layout.rows)):
                left, right_weight, rise = _intersect_row(sheets, sheet, row, layout)
                if left >= 0:
                    right, right_length = left + layout.column_stride, length * right_weight
                    blend_lines(
                        volume, left, right, length - right_length, right_length, lines, line_count
                    )
                    rises[line_count] = rise
                    line_count += 1
            if line_count == 0:
                continue
            max_height_mm = (central_slice + 1) / min(rises[0], rises[line_count - 1])
            start = sheets.rays.entry[sheet] * sums.shape[1]
            for k in range(0, layout.detector_rows, LANES):
                if (
                    layout.row_heights[k] < max_height_mm
                    and layout.row_heights[k + LANES - 1] > -max_height_mm
                ):
                    heights, bounds = load(layout.row_heights, k), (-1, layout.slices)
                    total = load(sums, start + k)
                    total = accumulate_resampled_lines(
                        lines,
                        rises[:line_count],
                        heights,
                        layout.row_mm,
                        central_slice,
                        bounds,
                        total,
                    )
                    store(sums, start + k, total)


@inlined_kernel
def _gather_rays(line: Array, ray_count: int, heights: Any, ray_spacing: float) -> Any:
    """Sum the values that voxels receive from rays `ray_spacing` slices apart, from height 0 up.

    A scatter would not vectorise, so each voxel gathers the rays that pass within one slice of it.
    """
    float_type, rays_per_slice = line.dtype.type, abs(1 / ray_spacing)
    zero, one, step = splat(float_type(0)), splat(float_type(1)), splat(float_type(ray_spacing))
    first_ray = multiply_add(
        heights, splat(float_type(rays_per_slice)), splat(float_type(1 - rays_per_slice))
    )
    first_ray = clamp_vector(first_ray, float_type(0), float_type(ray_count))
    total, distance = zero, subtract(multiply(round_down(first_ray), step), heights)
    for tap in range(min(math.ceil(2 * rays_per_slice), ray_count)):
        weight = maximum(subtract(one, absolute(distance)), zero)
        total = multiply_add(
            gather_table(line, (tap,), first_ray, rays_per_slice, False)[0], weight, total
        )
        distance = add(distance, step)
    return total


@inlined_kernel
def _add_weighted(volume: Array, offset: int, values: Any, weight: float) -> None:
    weights = splat(volume.dtype.type(weight))
    store(volume, offset, multiply_add(values, weights, load(volume, offset)))


@inner_kernel
def _back_projection_kernel(
    volume: Array,
    values: Array,
    sheets: Sheets,
    layout: _Layout,
    line: Array,
    first: int,
    stop: int,
) -> None:
    min_height_mm, max_height_mm = (
        layout.row_heights[0],
        layout.row_heights[layout.detector_rows - 1],
    )
    for first_row in range(first, stop, LINE_BLOCK_SIZE):
        for sheet in range(len(sheets.rise)):
            length, is_copied = sheets.rays.length_mm[sheet], False
            for row in range(first_row, min(first_row + LINE_BLOCK_SIZE, stop)):
                left, right_weight, rise = _intersect_row(sheets, sheet, row, layout)
                if left < 0:
                    continue
                if not is_copied:
                    is_copied, start = True, sheets.rays.entry[sheet] * values.shape[1]
                    for k in range(0, values.shape[1], LANES):
                        store(line, k, load(values, start + k))
                bottom = volume.dtype.type(rise * min_height_mm)
                for z in range(0, layout.slices, LANES):
                    lower, upper = (
                        layout.slice_heights[z] - 1,
                        layout.slice_heights[z + LANES - 1] + 1,
                    )
                    if upper > bottom and lower < rise * max_height_mm:
                        heights = subtract(load(layout.slice_heights, z), splat(bottom))
                        total = _gather_rays(
                            line, layout.detector_rows, heights, rise * layout.row_mm
                        )
                        _add_weighted(volume, left + z, total, length * (1 - right_weight))
                        _add_weighted(
                            volume, left + layout.column_stride + z, total, length * right_weight
                        )


def _build_layout(geometry: ConeBeam, padded_volume: Tensor, transposed: bool) -> _Layout:
    order, dtype = -1 if transposed else 1, padded_volume.numpy().dtype
    slice_heights = np.arange(padded_volume.shape[2]) - (geometry.slices - 1) / 2
    steps = np.arange(round_up_to_lanes(geometry.detector_rows))
    row_heights = geometry.compute_row_positions()[0] + steps * geometry.row_mm
    rows, columns = geometry.size[::order]
    row_stride, column_stride = padded_volume.stride()[:2][::order]
    return _Layout(
        rows,
        columns,
        row_stride,
        column_stride,
        geometry.slices,
        slice_heights.astype(dtype),
        geometry.detector_rows,
        row_heights.astype(dtype),
        geometry.row_mm,
    )


_Tables = tuple[list[tuple[Sheets, _Layout]], Tensor]
_table_cache: WeakKeyDictionary[ConeBeam, dict[torch.dtype, _Tables]] = WeakKeyDictionary()


def _get_tables(geometry: ConeBeam, padded_volume: Tensor) -> _Tables:
    """Return tables cached per geometry, since ART and SART revisit each view in every pass."""
    tables_by_dtype = _table_cache.setdefault(geometry, {})
    if padded_volume.dtype not in tables_by_dtype:
        traversals = [
            (s, _build_layout(geometry, padded_volume, s.rays.transposed))
            for s in iterate_sheets(geometry)
        ]
        tables_by_dtype[padded_volume.dtype] = (
            traversals,
            _compute_obliquity(replace(geometry, angles=[0]), padded_volume.dtype),
        )
    return tables_by_dtype[padded_volume.dtype]


@lru_cache(maxsize=2)
@torch.inference_mode(False)
def _compute_obliquity(detector: ConeBeam, dtype: torch.dtype) -> Tensor:
    """Compute the ray length factors, (bins, detector_rows), which all views share."""
    return torch.from_numpy(detector.compute_obliquity()).to(dtype).mT.contiguous()


def _allocate_buffers(geometry: ConeBeam, like: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Allocate a zero-padded volume and data with z innermost, and an unpadded view of each."""
    (slices, rows, columns), (views, height, bins) = geometry.image_shape, geometry.data_shape
    volume = like.new_zeros(rows + 2, columns + 2, round_up_to_lanes(slices))
    data = like.new_zeros(views * bins, round_up_to_lanes(height))
    return volume, data, volume[1:-1, 1:-1, :slices], data.view(views, bins, -1)[..., :height]


def _project_range(
    volume: Array, sums: Array, sheets: Sheets, layout: _Layout, *sheet_range: int
) -> None:
    scratch = (
        allocate_line_buffer(layout.slices, volume.dtype),
        np.empty(LINE_BLOCK_SIZE, volume.dtype),
    )
    _projection_kernel(volume, sums, sheets, layout, *scratch, *sheet_range)


def _back_project_range(
    volume: Array, data: Array, sheets: Sheets, layout: _Layout, *row_range: int
) -> None:
    # The zeros after a sheet's values stand for rays beyond the detector.
    line = np.zeros(2 * data.shape[1] + GATHER_PADDING, volume.dtype)
    _back_projection_kernel(volume, data, sheets, layout, line, *row_range)


def project(geometry: ConeBeam, volumes: Tensor) -> Tensor:
    """Compute cone-beam line integrals.

    Args:
        geometry: The scan geometry.
        volumes: Attenuation per mm, (batch, slices, rows, columns).

    Returns:
        Projections, (batch, views, detector_rows, bins).
    """
    results = volumes.new_empty(len(volumes), *geometry.data_shape)
    for source, result in zip(volumes, results, strict=True):
        volume, sums, voxels, pixels = _allocate_buffers(geometry, volumes)
        copy_transposed(source.transpose(0, 1), voxels)
        traversals, obliquity = _get_tables(geometry, volume)
        for sheets, layout in traversals:
            run_range = partial(_project_range, volume.numpy(), sums.numpy(), sheets, layout)
            run_in_parallel(run_range, len(sheets.rise))
        copy_transposed(pixels.mul_(obliquity), result)
    return results


def back_project(geometry: ConeBeam, data: Tensor) -> Tensor:
    """Apply the adjoint of `project`.

    Args:
        geometry: The scan geometry.
        data: Projections, (batch, views, detector_rows, bins).

    Returns:
        Volumes, (batch, slices, rows, columns).
    """
    results = data.new_empty(len(data), *geometry.image_shape)
    for source, result in zip(data, results, strict=True):
        volume, values, voxels, pixels = _allocate_buffers(geometry, data)
        copy_transposed(source, pixels)
        traversals, obliquity = _get_tables(geometry, volume)
        pixels *= obliquity
        for sheets, layout in traversals:
            run_range = partial(_back_project_range, volume.numpy(), values.numpy(), sheets, layout)
            run_in_parallel(run_range, layout.rows)
        copy_transposed(voxels, result.transpose(0, 1))
    return results
