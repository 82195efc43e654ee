"""Pixel-driven back-projection for analytic reconstruction, and its implementation in torch.

Each pixel interpolates every view at its projected position, weighted by the inverse square of its
distance from the source relative to that of the axis. This is smoother than the projector's
adjoint.
"""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ddl_torch.operators.geometry import ConeBeam, Geometry, ViewChunks

SAMPLE_CHUNK_SIZE = 1 << 24


def backproject_pixel_driven(geometry: Geometry, chunks: ViewChunks, like: Tensor) -> Tensor:
    """Back-project views pixel by pixel. Beyond the detector, its edge values are repeated.

    Args:
        geometry: The scan geometry.
        chunks: Pairs of a slice of the views and their (batch, views, detector_rows, bins) values.
        like: A tensor with the batch size, dtype and device of the values, which requires a
            gradient if they do.

    Returns:
        The weighted sum over the views, (batch, *geometry.image_shape).
    """
    if like.device.type != "cpu" or (like.requires_grad and torch.is_grad_enabled()):
        return _backproject_in_torch(geometry, chunks, like)
    from ddl_torch.operators._kernels import (
        backprojection_cpu,  # Deferred, because importing Numba is slow.
    )

    return backprojection_cpu.backproject_pixel_driven(geometry, chunks, like)


def _backproject_in_torch(geometry: Geometry, chunks: ViewChunks, like: Tensor) -> Tensor:
    """Compute `backproject_pixel_driven` in torch, on any device and with gradients."""

    def create_centred_axis(count: int) -> Tensor:
        return torch.arange(count, dtype=like.dtype, device=like.device) - (count - 1) / 2

    y, x = (create_centred_axis(count) * geometry.pixel_mm for count in geometry.size)
    # A grid runs from -1 to 1 between the detector's outer edges.
    heights, row_offset = like.new_zeros(1), 0.0
    if isinstance(geometry, ConeBeam):
        half_height_mm = geometry.detector_rows * geometry.row_mm / 2
        heights = create_centred_axis(geometry.slices) * (geometry.slice_mm / half_height_mm)
        row_offset = geometry.row_offset_mm / half_height_mm
    images = like.new_zeros(len(like), len(heights), len(y) * len(x))
    views_per_chunk = max(1, SAMPLE_CHUNK_SIZE // max(1, images.numel()))
    for views, values in chunks:
        for first_view, projections in zip(
            range(views.start, views.stop, views_per_chunk),
            values.split(views_per_chunk, 1),
            strict=True,
        ):
            coordinates = geometry.compute_detector_coordinates(
                x, -y[:, None], slice(first_view, first_view + projections.shape[1])
            )
            position, magnification = (table.flatten(1)[:, None] for table in coordinates)
            grid_x = (2 * position + 1) / geometry.detectors - 1
            grid_y = heights[:, None] * magnification - row_offset
            grid = torch.stack(torch.broadcast_tensors(grid_x, grid_y), -1)
            samples = grid_sample(projections.transpose(0, 1), grid, "bilinear", "border", False)
            weight = (magnification[:, None] / geometry.axis_magnification).square()
            images += (samples * weight).sum(0)
    return images.view(len(like), *geometry.image_shape)
