"""Joseph's method in plain torch, for any device."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from ddl_torch.operators._kernels.joseph_rays import FRACTION_BITS, ONE_PIXEL, Rays

SAMPLE_CHUNK_SIZE = 1 << 22
# Two zero columns on each side, so that a clamped sample reads only zeros.
MARGIN = 2


def _iterate_samples(rays: Rays, images: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Yield sinogram indices, and (rays, rows) tables of left pixel indices and both weights."""
    batch, rows, columns = images.shape
    row = torch.arange(rows, device=images.device)
    row_origin = row * (columns + 2 * MARGIN) + MARGIN
    integer_tables = (
        torch.from_numpy(table).to(images.device) for table in (rays.entry, rays.start, rays.step)
    )
    lengths = torch.from_numpy(rays.length_mm).to(images.dtype).to(images.device)
    chunk_size = max(1, SAMPLE_CHUNK_SIZE // (max(batch, 1) * rows))
    chunks = (table.split(chunk_size) for table in (*integer_tables, lengths[:, None]))
    for entry, start, step, length in zip(*chunks, strict=True):
        position = start[:, None] + step[:, None] * row
        pixel = (position >> FRACTION_BITS).clamp_(-MARGIN, columns) + row_origin
        right_weight = (position & (ONE_PIXEL - 1)).to(images.dtype) * (length / ONE_PIXEL)
        yield entry, pixel, length - right_weight, right_weight


def project(rays: Rays, images: Tensor, sinograms: Tensor) -> None:
    """Write the line integrals along rays into the sinograms.

    Args:
        rays: The rays of one traversal direction.
        images: Attenuation per mm, (batch, rows, columns).
        sinograms: Flattened sinograms, (batch, views * bins), overwritten at `rays.entry`.
    """
    images = images.mT if rays.transposed else images
    padded = pad(images, (MARGIN, MARGIN)).flatten(1)
    for entry, pixel, left_weight, right_weight in _iterate_samples(rays, images):
        sinograms[:, entry] = (
            padded[:, pixel] * left_weight + padded[:, pixel + 1] * right_weight
        ).sum(-1)


def back_project(rays: Rays, images: Tensor, sinograms: Tensor) -> None:
    """Add the adjoint of `project` to the images.

    Args:
        rays: The rays of one traversal direction.
        images: The accumulator, (batch, rows, columns), modified in place.
        sinograms: Flattened sinograms, (batch, views * bins).
    """
    images = images.mT if rays.transposed else images
    batch, rows, columns = images.shape
    padded = images.new_zeros(batch, rows, columns + 2 * MARGIN)
    for entry, pixel, left_weight, right_weight in _iterate_samples(rays, images):
        values = sinograms[:, entry, None]
        padded.flatten(1).index_add_(1, pixel.flatten(), (values * left_weight).flatten(1))
        padded.flatten(1).index_add_(1, pixel.flatten() + 1, (values * right_weight).flatten(1))
    images += padded[..., MARGIN:-MARGIN]
