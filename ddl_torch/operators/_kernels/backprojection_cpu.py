"""Pixel-driven back-projection on the CPU, vectorised across slices or, if few, along rows."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ddl_torch._jit.compilation import run_in_parallel
from ddl_torch._jit.simd import (
    LANES,
    add,
    divide,
    inlined_kernel,
    inner_kernel,
    load,
    multiply,
    multiply_add,
    splat,
    store,
    subtract,
)
from ddl_torch._jit.simd_gather import GATHER_PADDING, round_down
from ddl_torch.operators._kernels.cone_layout_cpu import (
    LINE_BLOCK_SIZE,
    Array,
    accumulate_resampled_lines,
    allocate_line_buffer,
    blend_lines,
    clamp_vector,
    copy_transposed,
    interpolate_table,
    round_up_to_lanes,
)
from ddl_torch.operators.geometry import ConeBeam, FanBeam, Geometry, ViewChunks

# Vertical voxel lines are processed in strips this wide, whose detector footprints stay in cache.
_STRIP_WIDTH = 4
# From this many slices on, a vector across them is faster, even if it is partly empty.
_MIN_STACK_SIZE = 10


class _ViewTables(NamedTuple):
    """Per-view coefficients of the projection of a pixel onto the detector.

    A pixel projects to bin `numerator` / `distance`, where `distance` is 1 at the rotation axis.
    Both are affine in the pixel's position. Their (3, views) tables hold the value at the image
    centre, the increment per row and the increment per column, padded to a multiple of `LANES`.
    """

    numerator: Array
    distance: Array
    view_count: int
    bins: int


class _VerticalGeometry(NamedTuple):
    """The projection of slices onto detector rows.

    A slice projects to row `centre_row` + `heights` / distance. The heights are `spacing` apart.
    """

    heights: Array
    spacing: float
    centre_row: float
    detector_rows: int


def _build_view_tables(geometry: Geometry, views: slice, dtype: Any) -> _ViewTables:
    angles = np.asarray(geometry.angles[views])
    padded = np.resize(angles, round_up_to_lanes(len(angles)))
    cos, sin = geometry.pixel_mm * np.cos(padded), geometry.pixel_mm * np.sin(padded)
    inverse_source_distance = 1 / geometry.source_to_axis_mm if isinstance(geometry, FanBeam) else 0
    distance = np.stack(
        [np.ones_like(cos), -inverse_source_distance * cos, -inverse_source_distance * sin]
    )
    numerator = np.stack([0 * cos, -sin, cos]) * geometry.axis_magnification / geometry.detector_mm
    numerator += geometry.axis_bin * distance
    return _ViewTables(
        numerator.astype(dtype), distance.astype(dtype), len(angles), geometry.detectors
    )


@inlined_kernel
def _add_view(
    images: Array,
    line: int,
    column_offsets: Array,
    profiles: Array,
    profile: int,
    bins: int,
    numerator: Any,
    distance: Any,
    is_fan_beam: bool,
) -> None:
    """Add a view to one image row. `numerator` and `distance` are (centre value, slope) pairs."""
    float_type = images.dtype.type
    min_distance = distance[0] - abs(distance[1] * column_offsets[0])
    max_step = (numerator[1] * distance[0] - numerator[0] * distance[1]) / (
        min_distance * min_distance
    )
    for column in range(0, len(column_offsets), LANES):
        offset, x = line * len(column_offsets) + column, load(column_offsets, column)
        bin_position, weight = (
            multiply_add(x, splat(numerator[1]), splat(numerator[0])),
            splat(float_type(1)),
        )
        if is_fan_beam:
            inverse_distance = divide(
                weight, multiply_add(x, splat(distance[1]), splat(distance[0]))
            )
            bin_position, weight = (
                multiply(bin_position, inverse_distance),
                multiply(inverse_distance, inverse_distance),
            )
        values = interpolate_table(
            profiles,
            profile,
            clamp_vector(bin_position, float_type(0), float_type(bins - 1)),
            max_step,
            is_fan_beam,
        )
        store(images, offset, multiply_add(values, weight, load(images, offset)))


@inner_kernel
def _row_kernel(
    images: Array, profiles: Array, views: _ViewTables, column_offsets: Array, first: int, stop: int
) -> None:
    float_type, rows = images.dtype.type, images.shape[1]
    for line in range(first, stop):
        item, row = divmod(line, rows)
        row_offset = float_type(row - (rows - 1) / 2)
        for view in range(views.view_count):
            numerator = (
                views.numerator[0, view] + row_offset * views.numerator[1, view],
                views.numerator[2, view],
            )
            distance = (
                views.distance[0, view] + row_offset * views.distance[1, view],
                views.distance[2, view],
            )
            profile = (item * views.view_count + view) * profiles.shape[2] + GATHER_PADDING
            # A constant flag lets the compiler drop the division from one of the two loops.
            if distance[0] == 1 and distance[1] == 0:
                _add_view(
                    images,
                    line,
                    column_offsets,
                    profiles,
                    profile,
                    views.bins,
                    numerator,
                    distance,
                    False,
                )
            else:
                _add_view(
                    images,
                    line,
                    column_offsets,
                    profiles,
                    profile,
                    views.bins,
                    numerator,
                    distance,
                    True,
                )


@inlined_kernel
def _evaluate_affine(table: Array, view: int, row_offset: float, column_offset: float) -> Any:
    float_type, pitch = table.dtype.type, table.shape[1]
    row_value = multiply_add(
        load(table, view + pitch), splat(float_type(row_offset)), load(table, view)
    )
    return multiply_add(load(table, view + 2 * pitch), splat(float_type(column_offset)), row_value)


@inlined_kernel
def _compute_footprints(
    views: _ViewTables, view: int, row_offset: float, column_offset: float, footprints: Array
) -> None:
    """Store a pixel's bin, both interpolation weights and 1 / distance, for a vector of views."""
    float_type = footprints.dtype.type
    inverse_distance = divide(
        splat(float_type(1)), _evaluate_affine(views.distance, view, row_offset, column_offset)
    )
    bin_position = multiply(
        _evaluate_affine(views.numerator, view, row_offset, column_offset), inverse_distance
    )
    bin_position, weight = (
        clamp_vector(bin_position, float_type(0), float_type(views.bins - 1)),
        multiply(inverse_distance, inverse_distance),
    )
    right_weight = multiply(subtract(bin_position, round_down(bin_position)), weight)
    store(footprints, 0, bin_position)
    store(footprints, LANES, subtract(weight, right_weight))
    store(footprints, 2 * LANES, right_weight)
    store(footprints, 3 * LANES, inverse_distance)


@inlined_kernel
def _add_unmagnified_views(
    volume: Array,
    offset: int,
    transposed_data: Array,
    first_view: int,
    view_count: int,
    footprints: Array,
) -> None:
    """Add views to a vertical voxel line in which slice i projects to detector row i."""
    _, bins, depth = transposed_data.shape
    for z in range(0, depth, LANES):
        left, right = load(volume, offset + z), splat(volume.dtype.type(0))
        for view in range(view_count):
            start = ((first_view + view) * bins + int(footprints[0, view])) * depth + z
            left = multiply_add(load(transposed_data, start), splat(footprints[1, view]), left)
            right = multiply_add(
                load(transposed_data, start + depth), splat(footprints[2, view]), right
            )
        store(volume, offset + z, add(left, right))


@inlined_kernel
def _add_magnified_views(
    volume: Array,
    offset: int,
    transposed_data: Array,
    first_view: int,
    view_count: int,
    footprints: Array,
    vertical: _VerticalGeometry,
    lines: Array,
) -> None:
    """Add cone-beam views to a vertical voxel line."""
    _, bins, pitch = transposed_data.shape
    for first in range(0, view_count, LINE_BLOCK_SIZE):
        stop = min(first + LINE_BLOCK_SIZE, view_count)
        for view in range(first, stop):
            start = ((first_view + view) * bins + int(footprints[0, view])) * pitch
            blend_lines(
                transposed_data,
                start,
                start + pitch,
                footprints[1, view],
                footprints[2, view],
                lines,
                view - first,
            )
        inverse_distance, bounds = footprints[3, first:stop], (0, vertical.detector_rows - 1)
        for z in range(0, volume.shape[2], LANES):
            heights, total = load(vertical.heights, z), load(volume, offset + z)
            store(
                volume,
                offset + z,
                accumulate_resampled_lines(
                    lines,
                    inverse_distance,
                    heights,
                    vertical.spacing,
                    vertical.centre_row,
                    bounds,
                    total,
                ),
            )


@inner_kernel
def _vertical_line_kernel(
    volume: Array,
    transposed_data: Array,
    views: _ViewTables,
    vertical: _VerticalGeometry,
    lines: Array,
    footprints: Array,
    first: int,
    stop: int,
) -> None:
    rows, columns, depth = volume.shape
    for view in range(0, views.view_count, LANES):
        view_count = min(LANES, views.view_count - view)
        for left in range(0, columns, _STRIP_WIDTH):
            for row in range(first, stop):
                for column in range(left, min(left + _STRIP_WIDTH, columns)):
                    _compute_footprints(
                        views, view, row - (rows - 1) / 2, column - (columns - 1) / 2, footprints
                    )
                    offset = (row * columns + column) * depth
                    if len(vertical.heights):
                        _add_magnified_views(
                            volume,
                            offset,
                            transposed_data,
                            view,
                            view_count,
                            footprints,
                            vertical,
                            lines,
                        )
                    else:
                        _add_unmagnified_views(
                            volume, offset, transposed_data, view, view_count, footprints
                        )


def _backproject_range(
    volume: Array,
    transposed_data: Array,
    views: _ViewTables,
    vertical: _VerticalGeometry,
    *row_range: int,
) -> None:
    scratch = (
        allocate_line_buffer(vertical.detector_rows, volume.dtype),
        np.empty((4, LANES), volume.dtype),
    )
    _vertical_line_kernel(volume, transposed_data, views, vertical, *scratch, *row_range)


def _backproject_volumes(
    geometry: Geometry, chunks: ViewChunks, results: Tensor, vertical: _VerticalGeometry
) -> None:
    """Fill (batch, slices, rows, columns) results from (batch, views, detector_rows, bins)."""
    batch, slices, rows, columns = results.shape
    volumes = results.new_zeros(batch, rows, columns, round_up_to_lanes(slices))
    for views, values in chunks:
        tables = _build_view_tables(geometry, views, vertical.heights.dtype)
        transposed_data = values.new_zeros(
            tables.view_count, tables.bins + 1, round_up_to_lanes(vertical.detector_rows)
        )
        for volume, projections in zip(volumes.numpy(), values, strict=True):
            copy_transposed(projections, transposed_data[:, :-1, : vertical.detector_rows])
            run_in_parallel(
                partial(_backproject_range, volume, transposed_data.numpy(), tables, vertical), rows
            )
    for volume, result in zip(volumes, results, strict=True):
        copy_transposed(volume[..., :slices], result.transpose(0, 1))


def _backproject_images(geometry: Geometry, chunks: ViewChunks, results: Tensor) -> None:
    batch, rows, columns = results.shape
    images = results.new_zeros(batch, rows, round_up_to_lanes(columns))
    # Padding lanes repeat the last column, so that their distance from the source is never zero.
    column_offsets = (
        (torch.arange(images.shape[2]).clamp(max=columns - 1) - (columns - 1) / 2)
        .to(images)
        .numpy()
    )
    for views, values in chunks:
        profiles = pad(values[:, :, 0], (GATHER_PADDING, GATHER_PADDING + 1)).contiguous().numpy()
        tables = _build_view_tables(geometry, views, column_offsets.dtype)
        run_in_parallel(
            partial(_row_kernel, images.numpy(), profiles, tables, column_offsets), batch * rows
        )
    results.copy_(images[..., :columns])


def backproject_pixel_driven(geometry: Geometry, chunks: ViewChunks, like: Tensor) -> Tensor:
    """Back-project views pixel by pixel, without gradients.

    Args:
        geometry: The scan geometry.
        chunks: Pairs of a slice of the views and their (batch, views, detector_rows, bins) values.
        like: A CPU tensor with the batch size and dtype of the values.

    Returns:
        The weighted sum over the views, (batch, *geometry.image_shape).
    """
    results = like.new_empty(len(like), *geometry.image_shape)
    dtype = results.numpy().dtype
    if isinstance(geometry, ConeBeam):
        spacing = geometry.slice_mm * geometry.axis_magnification / geometry.row_mm
        heights = (
            np.arange(round_up_to_lanes(geometry.slices)) - (geometry.slices - 1) / 2
        ) * spacing
        centre_row = -geometry.compute_row_positions()[0] / geometry.row_mm
        vertical = _VerticalGeometry(
            heights.astype(dtype), spacing, centre_row, geometry.detector_rows
        )
        _backproject_volumes(geometry, chunks, results, vertical)
    elif len(like) >= _MIN_STACK_SIZE:
        # A stack is one volume without magnification, whose items are the detector's rows.
        stacked = ((views, values.transpose(0, 2)) for views, values in chunks)
        _backproject_volumes(
            geometry,
            stacked,
            results[None],
            _VerticalGeometry(np.empty(0, dtype), 0.0, 0.0, len(like)),
        )
    else:
        _backproject_images(geometry, chunks, results)
    return results
