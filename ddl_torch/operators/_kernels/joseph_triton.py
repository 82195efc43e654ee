"""Joseph's method as Triton kernels, for CUDA.

Several images are interleaved pixel by pixel, so that they share each ray's arithmetic and memory
is read in whole vectors.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from ddl_torch.operators._kernels.joseph_rays import FRACTION_BITS, Rays

_MAX_LANES, _THREAD_COUNT, _VECTOR_WIDTH = 16, 128, 4

# Keyed by the id of a ray table. An entry is removed when `RayCache` releases that table.
_table_cache: dict[tuple[int, torch.device, object], list[Tensor]] = {}


@triton.jit
def split_position(position: tl.tensor, float_type: tl.constexpr, BITS: tl.constexpr) -> Any:
    """Split a fixed-point column into the left pixel's index and the right pixel's weight.

    Args:
        position: Fixed-point columns.
        float_type: The dtype of the weights.
        BITS: The number of fractional bits.
    """
    right_weight = (position & ((1 << BITS) - 1)).to(tl.int32).to(float_type) * 0.5**BITS
    return (position >> BITS).to(tl.int32), right_weight


@triton.jit(do_not_specialize=["ray_count"])
def _joseph_kernel(
    images: tl.tensor,
    sums: tl.tensor,
    starts: tl.tensor,
    steps: tl.tensor,
    lengths: tl.tensor,
    ray_count: tl.int32,
    rows: tl.int32,
    columns: tl.int32,
    BITS: tl.constexpr,
    RAYS: tl.constexpr,
    LANES: tl.constexpr,
    ADJOINT: tl.constexpr,
) -> None:
    """Project (groups, rows, columns, LANES) to (groups, ray_count, LANES), or the adjoint."""
    block_count = tl.cdiv(ray_count, RAYS)
    group = (tl.program_id(0) // block_count).to(tl.int64)
    ray = (tl.program_id(0) % block_count * RAYS + tl.arange(0, RAYS))[:, None]
    lane, is_valid = tl.arange(0, LANES)[None, :], ray < ray_count
    float_type = images.dtype.element_ty
    position, step = tl.load(starts + ray, is_valid, 0), tl.load(steps + ray, is_valid, 0)
    length = tl.load(lengths + ray, is_valid, 0).to(float_type)
    sum_pointer = sums + (group * ray_count + ray) * LANES + lane
    value = (
        tl.load(sum_pointer, is_valid, 0) * length
        if ADJOINT
        else tl.zeros((RAYS, LANES), float_type)
    )
    row_pointer = images + group * rows * columns * LANES
    for _ in range(rows):
        column, right_weight = split_position(position, float_type, BITS)
        has_left = is_valid & (column >= 0) & (column < columns)
        has_right = is_valid & (column >= -1) & (column < columns - 1)
        left_pointer = row_pointer + (column * LANES + lane)
        if ADJOINT:
            tl.atomic_add(left_pointer, value * (1 - right_weight), has_left, sem="relaxed")
            tl.atomic_add(left_pointer + LANES, value * right_weight, has_right, sem="relaxed")
        else:
            value += tl.load(left_pointer, has_left, 0) * (1 - right_weight)
            value += tl.load(left_pointer + LANES, has_right, 0) * right_weight
        position += step
        row_pointer += columns * LANES
    if not ADJOINT:
        tl.store(sum_pointer, value * length, is_valid)


def get_device_tables(
    rays: Rays,
    device: torch.device,
    build_tables: Callable[[], Iterable[np.ndarray]],
    kind: object = None,
) -> list[Tensor]:
    """Return tables derived from the rays, copied to the device on first use.

    Args:
        rays: The rays, whose lifetime is that of the cache entry.
        device: The device of the result.
        build_tables: Computes the tables on a cache miss.
        kind: Distinguishes different tables of the same rays in the cache.
    """
    key = id(rays.entry), device, kind
    if key not in _table_cache:
        with torch.inference_mode(False):
            _table_cache[key] = [torch.tensor(table, device=device) for table in build_tables()]
        weakref.finalize(rays.entry, _table_cache.pop, key)
    return _table_cache[key]


def get_ray_tables(rays: Rays, device: torch.device) -> list[Tensor]:
    """Return the rays' `entry`, `start`, `step` and `length_mm` as cached tensors.

    Args:
        rays: The rays of one traversal direction.
        device: The device of the result.
    """
    return get_device_tables(rays, device, lambda: rays[:4])


def _interleave_batch(items: Tensor) -> Tensor:
    """Rearrange (batch, ...) as (groups, ..., lanes), padding the batch with zeros."""
    lanes = min(_MAX_LANES, triton.next_power_of_2(len(items)))
    if padding := -len(items) % lanes:
        items = pad(items, (0, 0) * (items.ndim - 1) + (0, padding))
    return items.unflatten(0, (-1, lanes)).movedim(1, -1).contiguous()


def _deinterleave_batch(groups: Tensor, batch_size: int) -> Tensor:
    return groups.movedim(-1, 1).flatten(0, 1)[:batch_size]


def _launch_kernel(tables: list[Tensor], images: Tensor, sums: Tensor, *, adjoint: bool) -> None:
    (groups, rows, columns, lanes), ray_count = images.shape, sums.shape[1]
    rays_per_program = _THREAD_COUNT // max(1, lanes // _VECTOR_WIDTH)
    arguments: list[Any] = [images, sums, *tables, ray_count, rows, columns]
    with torch.cuda.device_of(images):
        program_count = groups * triton.cdiv(ray_count, rays_per_program)
        _joseph_kernel[(program_count,)](
            *arguments, FRACTION_BITS, rays_per_program, lanes, adjoint
        )


def project(rays: Rays, images: Tensor, sinograms: Tensor) -> None:
    """Write the line integrals along rays into the sinograms.

    Args:
        rays: The rays of one traversal direction.
        images: Attenuation per mm, (batch, rows, columns).
        sinograms: Flattened sinograms, (batch, views * bins), overwritten at `rays.entry`.
    """
    if len(images) and len(rays.entry):
        entries, *tables = get_ray_tables(rays, images.device)
        interleaved_images = _interleave_batch(images.mT if rays.transposed else images)
        sums = interleaved_images.new_empty(
            len(interleaved_images), len(entries), interleaved_images.shape[-1]
        )
        _launch_kernel(tables, interleaved_images, sums, adjoint=False)
        sinograms.index_copy_(1, entries, _deinterleave_batch(sums, len(images)))


def back_project(rays: Rays, images: Tensor, sinograms: Tensor) -> None:
    """Add the adjoint of `project` to the images.

    Args:
        rays: The rays of one traversal direction.
        images: The accumulator, (batch, rows, columns), modified in place.
        sinograms: Flattened sinograms, (batch, views * bins).
    """
    if len(images) and len(rays.entry):
        entries, *tables = get_ray_tables(rays, images.device)
        images = images.mT if rays.transposed else images
        sums = _interleave_batch(sinograms.index_select(1, entries))
        interleaved_images = sums.new_zeros(len(sums), *images.shape[1:], sums.shape[-1])
        _launch_kernel(tables, interleaved_images, sums, adjoint=True)
        images += _deinterleave_batch(interleaved_images, len(images))
