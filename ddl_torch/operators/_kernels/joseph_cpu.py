"""Matrix-free Joseph's method on the CPU.

A band of rows from up to eight images is copied into a small zero-padded buffer, and every ray
traverses it while it is in cache. The padding leaves one bounds check per ray and band. Threads
never share an output, so results do not depend on the thread count.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ddl_torch._jit.compilation import kernel, run_in_parallel
from ddl_torch.operators._kernels.joseph_rays import ONE_PIXEL, Rays
from ddl_torch.operators._kernels.joseph_simd import BAND_HEIGHT, gather_ray, scatter_ray

MAX_LANES = 8
# A ray that touches the image anywhere in a band stays within this many columns of it.
MARGIN = BAND_HEIGHT

Array = NDArray[Any]
# The batch items that share a vector. Numba compiles a kernel for each length of tuple.
Lanes = tuple[int, ...]


@kernel()
def _orient_image(image: Array, transposed: bool) -> Array:
    # Transposing here, not in the caller, lets one compiled kernel serve both layouts.
    return image.T if transposed else image


@kernel()
def locate_ray_in_band(
    start: int, step: int, first_row: int, columns: int
) -> tuple[bool, int, int]:
    """Locate a ray in the padded buffer of one band of rows.

    Args:
        start: The ray's fixed-point column in image row 0.
        step: Its fixed-point column increment per row.
        first_row: The first image row of the band.
        columns: The image width in pixels.

    Returns:
        Whether the ray intersects the image in this band, and its fixed-point position and step in
        the flattened buffer.
    """
    first = start + first_row * step
    last = first + (BAND_HEIGHT - 1) * step
    intersects = max(first, last) > -ONE_PIXEL and min(first, last) < columns * ONE_PIXEL
    return intersects, first + MARGIN * ONE_PIXEL, step + (columns + 2 * MARGIN) * ONE_PIXEL


@kernel()
def _projection_kernel(
    images: Array, sinograms: Array, rays: Rays, lanes: Lanes, first_ray: int, stop_ray: int
) -> None:
    rows, columns = _orient_image(images[0], rays.transposed).shape
    start, step = rays.start[first_ray:stop_ray], rays.step[first_ray:stop_ray]
    sums = np.zeros((len(start), len(lanes)), images.dtype)
    band = np.zeros((BAND_HEIGHT, columns + 2 * MARGIN, len(lanes)), images.dtype)
    for first_row in range(0, rows, BAND_HEIGHT):
        height = min(BAND_HEIGHT, rows - first_row)
        band[height:].fill(0)
        for lane in range(len(lanes)):
            source = _orient_image(images[lanes[lane]], rays.transposed)
            for row in range(height):
                for column in range(columns):
                    band[row, MARGIN + column, lane] = source[first_row + row, column]
        for ray in range(len(start)):
            intersects, position, stride = locate_ray_in_band(
                start[ray], step[ray], first_row, columns
            )
            if intersects:
                gather_ray(band, sums, ray, position, stride, lanes)
    for ray in range(first_ray, stop_ray):
        for lane in range(len(lanes)):
            sinograms[lanes[lane], rays.entry[ray]] = (
                sums[ray - first_ray, lane] * rays.length_mm[ray]
            )


@kernel()
def _back_projection_kernel(
    images: Array, sinograms: Array, rays: Rays, lanes: Lanes, first_band: int, stop_band: int
) -> None:
    rows, columns = _orient_image(images[0], rays.transposed).shape
    start, step = rays.start, rays.step
    values = np.empty((len(start), len(lanes)), images.dtype)
    for ray in range(len(start)):
        for lane in range(len(lanes)):
            values[ray, lane] = sinograms[lanes[lane], rays.entry[ray]] * rays.length_mm[ray]
    band = np.empty((BAND_HEIGHT, columns + 2 * MARGIN, len(lanes)), images.dtype)
    for first_row in range(first_band * BAND_HEIGHT, stop_band * BAND_HEIGHT, BAND_HEIGHT):
        band.fill(0)
        for ray in range(len(start)):
            intersects, position, stride = locate_ray_in_band(
                start[ray], step[ray], first_row, columns
            )
            if intersects:
                scatter_ray(band, values, ray, position, stride, lanes)
        for lane in range(len(lanes)):
            target = _orient_image(images[lanes[lane]], rays.transposed)
            for column in range(columns):
                for row in range(min(BAND_HEIGHT, rows - first_row)):
                    target[first_row + row, column] += band[row, MARGIN + column, lane]


def iterate_lane_groups(batch_size: int) -> Iterator[Lanes]:
    """Split a batch into groups whose sizes are powers of two up to `MAX_LANES`, largest first.

    Args:
        batch_size: The number of items.

    Yields:
        The item indices of each group.
    """
    first = 0
    while first < batch_size:
        group_size = min(MAX_LANES, 1 << ((batch_size - first).bit_length() - 1))
        yield tuple(range(first, first + group_size))
        first += group_size


def project(rays: Rays, images: Tensor, sinograms: Tensor) -> None:
    """Write the line integrals along rays into the sinograms.

    Args:
        rays: The rays of one traversal direction.
        images: Attenuation per mm, (batch, rows, columns).
        sinograms: Flattened sinograms, (batch, views * bins), overwritten at `rays.entry`.
    """
    for lanes in iterate_lane_groups(len(images)):
        run_range = partial(_projection_kernel, images.numpy(), sinograms.numpy(), rays, lanes)
        run_in_parallel(run_range, len(rays.entry))


def back_project(rays: Rays, images: Tensor, sinograms: Tensor) -> None:
    """Add the adjoint of `project` to the images.

    Args:
        rays: The rays of one traversal direction.
        images: The accumulator, (batch, rows, columns), modified in place.
        sinograms: Flattened sinograms, (batch, views * bins).
    """
    rows = images.shape[2 if rays.transposed else 1]
    for lanes in iterate_lane_groups(len(images)):
        run_range = partial(_back_projection_kernel, images.numpy(), sinograms.numpy(), rays, lanes)
        run_in_parallel(run_range, math.ceil(rows / BAND_HEIGHT))
