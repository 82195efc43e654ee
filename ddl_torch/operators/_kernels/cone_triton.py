"""Joseph's method for a cone as a Triton kernel, for CUDA.

Slices are the innermost axis, so that the rays of one sheet read neighbouring memory.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ddl_torch.operators._kernels.cone_rays import iterate_sheets
from ddl_torch.operators._kernels.joseph_rays import FRACTION_BITS, Rays, get_rays
from ddl_torch.operators._kernels.joseph_triton import (
    get_device_tables,
    get_ray_tables,
    split_position,
)
from ddl_torch.operators.geometry import ConeBeam

_RAYS_PER_PROGRAM, _MAX_ROWS_PER_PROGRAM = 256, 32


@triton.jit(do_not_specialize=["sheet_count"])
def _cone_kernel(
    volume: tl.tensor,
    data: tl.tensor,
    entries: tl.tensor,
    starts: tl.tensor,
    steps: tl.tensor,
    lengths: tl.tensor,
    rises: tl.tensor,
    rise_steps: tl.tensor,
    heights: tl.tensor,
    obliquity: tl.tensor,
    sheet_count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    slices: tl.int32,
    detector_rows: tl.int32,
    bins: tl.int32,
    BITS: tl.constexpr,
    SHEETS: tl.constexpr,
    HEIGHTS: tl.constexpr,
    ADJOINT: tl.constexpr,
) -> None:
    """Project a (rows, columns, slices) volume to (views, detector_rows, bins), or the adjoint."""
    sheet = (tl.program_id(0) * SHEETS + tl.arange(0, SHEETS))[:, None]
    detector_row = (tl.program_id(1) * HEIGHTS + tl.arange(0, HEIGHTS))[None, :]
    has_sheet, has_detector_row = sheet < sheet_count, detector_row < detector_rows
    float_type = volume.dtype.element_ty
    is_valid, entry = has_sheet & has_detector_row, tl.load(entries + sheet, has_sheet, 0)
    position, step = tl.load(starts + sheet, has_sheet, 0), tl.load(steps + sheet, has_sheet, 0)
    height = tl.load(heights + detector_row, has_detector_row, 0)
    first_depth = (height * tl.load(rises + sheet, has_sheet, 0)).to(float_type)
    depth_step = (height * tl.load(rise_steps + sheet, has_sheet, 0)).to(float_type)
    pixel = detector_row * bins + entry % bins
    length = (tl.load(lengths + sheet, has_sheet, 0) * tl.load(obliquity + pixel, is_valid, 0)).to(
        float_type
    )
    data_pointer = data + entry // bins * detector_rows * bins + pixel
    value = (
        tl.load(data_pointer, is_valid, 0) * length
        if ADJOINT
        else tl.zeros((SHEETS, HEIGHTS), float_type)
    )
    for row in range(rows):
        column, right_weight = split_position(position, float_type, BITS)
        depth = first_depth + row * depth_step + (slices - 1) * 0.5
        floor = tl.floor(depth)
        lower_slice, upper_weight = floor.to(tl.int32), depth - floor
        for column_offset in tl.static_range(2):
            has_column = (
                is_valid & (column + column_offset >= 0) & (column + column_offset < columns)
            )
            column_weight = right_weight if column_offset else 1 - right_weight
            for slice_offset in tl.static_range(2):
                is_inside = (
                    has_column
                    & (lower_slice + slice_offset >= 0)
                    & (lower_slice + slice_offset < slices)
                )
                voxel = volume + ((column + column_offset) * slices + lower_slice + slice_offset)
                weight = column_weight * (upper_weight if slice_offset else 1 - upper_weight)
                if ADJOINT:
                    tl.atomic_add(voxel, value * weight, is_inside, sem="relaxed")
                else:
                    value += tl.load(voxel, is_inside, 0) * weight
        position += step
        volume += columns * slices
    if not ADJOINT:
        tl.store(data_pointer, value * length, is_valid)


def _launch_kernel(
    geometry: ConeBeam, rays: Rays, oriented_volumes: Tensor, data: Tensor, *, adjoint: bool
) -> None:
    def build_vertical_tables() -> list[Any]:
        (sheets,) = (s for s in iterate_sheets(geometry) if s.rays.transposed == rays.transposed)
        return [
            sheets.rise,
            sheets.rise_step,
            geometry.compute_row_positions(),
            geometry.compute_obliquity(),
        ]

    tables = get_ray_tables(rays, data.device) + get_device_tables(
        rays, data.device, build_vertical_tables, "cone"
    )
    rows_per_program = min(_MAX_ROWS_PER_PROGRAM, triton.next_power_of_2(geometry.detector_rows))
    sheet_count, sheets_per_program = len(rays.entry), _RAYS_PER_PROGRAM // rows_per_program
    grid = (
        triton.cdiv(sheet_count, sheets_per_program),
        triton.cdiv(geometry.detector_rows, rows_per_program),
    )
    arguments: list[Any] = [
        *tables,
        sheet_count,
        *oriented_volumes.shape[1:],
        *data.shape[2:],
        FRACTION_BITS,
    ]
    with torch.cuda.device_of(data):
        for volume, views in zip(oriented_volumes, data, strict=True):
            _cone_kernel[grid](
                volume, views, *arguments, sheets_per_program, rows_per_program, adjoint
            )


def _view_as_planes(rays: Rays, volumes: Tensor) -> Tensor:
    """Return a (batch, rows, columns, slices) view of the volumes."""
    return (volumes.mT if rays.transposed else volumes).movedim(1, -1)


def project(geometry: ConeBeam, volumes: Tensor) -> Tensor:
    """Compute cone-beam line integrals.

    Args:
        geometry: The scan geometry.
        volumes: Attenuation per mm, (batch, slices, rows, columns).

    Returns:
        Projections, (batch, views, detector_rows, bins).
    """
    data = volumes.new_zeros(len(volumes), *geometry.data_shape)
    for rays in get_rays(geometry):
        if len(rays.entry):
            _launch_kernel(
                geometry, rays, _view_as_planes(rays, volumes).contiguous(), data, adjoint=False
            )
    return data


def back_project(geometry: ConeBeam, data: Tensor) -> Tensor:
    """Apply the adjoint of `project`.

    Args:
        geometry: The scan geometry.
        data: Projections, (batch, views, detector_rows, bins).

    Returns:
        Volumes, (batch, slices, rows, columns).
    """
    volumes = data.new_zeros(len(data), *geometry.image_shape)
    for rays in get_rays(geometry):
        if len(rays.entry):
            planes = _view_as_planes(rays, volumes)
            oriented_volumes = planes.new_zeros(planes.shape)
            _launch_kernel(geometry, rays, oriented_volumes, data.contiguous(), adjoint=True)
            planes += oriented_volumes
    return volumes
