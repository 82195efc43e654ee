"""Joseph's method for a cone in plain torch, for any device.

Each image row is a (slices, columns) plane, in which `grid_sample` takes every ray's sample.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ddl_torch.operators._kernels.cone_rays import Sheets, iterate_sheets
from ddl_torch.operators._kernels.joseph_rays import ONE_PIXEL
from ddl_torch.operators.geometry import ConeBeam, FloatArray

SAMPLE_CHUNK_SIZE = 1 << 25
_BILINEAR = _ZERO_PADDING = 0


def _convert_to_tensor(array: FloatArray, like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.dtype).to(like.device, non_blocking=True)


def _view_as_planes(sheets: Sheets, volumes: Tensor) -> Tensor:
    """Return a (rows, batch, slices, columns) view of the volumes."""
    return volumes.movedim(3 if sheets.rays.transposed else 2, 0)


def _iterate_grids(
    geometry: ConeBeam, sheets: Sheets, planes: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield sinogram entries, (rows, sheets, detector_rows, 2) grids and (sheets, 1) lengths."""
    rows, batch, slices, columns = planes.shape
    rays = sheets.rays
    # A grid runs from -1 to 1 between the planes' outer edges.
    table = np.stack(
        [
            (2 * rays.start / ONE_PIXEL + 1) / columns - 1,
            2 * rays.step / ONE_PIXEL / columns,
            2 * sheets.rise / slices,
            2 * sheets.rise_step / slices,
            rays.length_mm,
        ]
    )
    entries = torch.from_numpy(rays.entry).to(planes.device, non_blocking=True)
    row = torch.arange(rows, dtype=planes.dtype, device=planes.device)[:, None]
    heights = _convert_to_tensor(geometry.compute_row_positions(), planes)
    chunk_size = max(1, SAMPLE_CHUNK_SIZE // (max(batch, 1) * rows * len(heights)))
    for entry, table_chunk in zip(
        entries.split(chunk_size),
        _convert_to_tensor(table, planes).split(chunk_size, 1),
        strict=True,
    ):
        start, step, rise, rise_step, length = table_chunk
        grid = planes.new_empty(rows, len(entry), len(heights), 2)
        grid[..., 0] = (start + row * step)[..., None]
        torch.mul((rise + row * rise_step)[..., None], heights, out=grid[..., 1])
        yield entry, grid, length[:, None]


def project(geometry: ConeBeam, volumes: Tensor) -> Tensor:
    """Compute cone-beam line integrals.

    Args:
        geometry: The scan geometry.
        volumes: Attenuation per mm, (batch, slices, rows, columns).

    Returns:
        Projections, (batch, views, detector_rows, bins).
    """
    views, detector_rows, bins = geometry.data_shape
    sums = volumes.new_zeros(len(volumes), views * bins, detector_rows)
    for sheets in iterate_sheets(geometry):
        planes = _view_as_planes(sheets, volumes).contiguous()
        for entry, grid, length in _iterate_grids(geometry, sheets, planes):
            sums[:, entry] = grid_sample(planes, grid, align_corners=False).sum(0) * length
    return sums.unflatten(1, (views, bins)).mT.contiguous() * _convert_to_tensor(
        geometry.compute_obliquity(), sums
    )


def back_project(geometry: ConeBeam, data: Tensor) -> Tensor:
    """Apply the adjoint of `project`.

    Args:
        geometry: The scan geometry.
        data: Projections, (batch, views, detector_rows, bins).

    Returns:
        Volumes, (batch, slices, rows, columns).
    """
    values = (data * _convert_to_tensor(geometry.compute_obliquity(), data)).mT.flatten(1, 2)
    volumes = data.new_zeros(len(data), *geometry.image_shape)
    for sheets in iterate_sheets(geometry):
        planes = _view_as_planes(sheets, volumes)
        for entry, grid, length in _iterate_grids(geometry, sheets, planes):
            expanded_values = (values[:, entry] * length).expand(len(planes), -1, -1, -1)
            # Called by name, because autograd is not available in inference mode.
            planes += torch.ops.aten.grid_sampler_2d_backward(
                expanded_values, planes, grid, _BILINEAR, _ZERO_PADDING, False, (True, False)
            )[0]
    return volumes
