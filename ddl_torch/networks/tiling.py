"""Tiled evaluation of a local function on large images."""

from collections.abc import Callable

import torch
from torch import Tensor


def apply_tiled(
    local_map: Callable[[Tensor], Tensor],
    images: Tensor,
    *,
    receptive_radius: int,
    tile_size: int,
    shift_period: int = 1,
) -> Tensor:
    """Compute `local_map(images)` tile by tile, to bound peak memory.

    The result is exact if `local_map` satisfies `receptive_radius` and `shift_period`.

    Args:
        local_map: Function that preserves the height and width of its input.
        images: Images, (batch, ..., H, W).
        receptive_radius: Maximum distance in pixels at which an input affects an output.
        tile_size: Side of a tile in pixels, without its halo. It is rounded up to a multiple of
            `shift_period`.
        shift_period: `local_map` must commute with shifts by this many pixels.

    Returns:
        The assembled output, (batch, ..., H, W).
    """
    halo, tile_size = (
        -(-length // shift_period) * shift_period for length in (receptive_radius, tile_size)
    )

    def compute_tile_slices(length: int) -> list[tuple[slice, slice]]:
        if length <= tile_size + 2 * halo:
            return [(slice(None), slice(None))]
        starts_and_margins = [(start, min(start, halo)) for start in range(0, length, tile_size)]
        return [
            (
                slice(tile_start - margin, tile_start + tile_size + halo),
                slice(margin, margin + tile_size),
            )
            for tile_start, margin in starts_and_margins
        ]

    tile_rows = []
    for read_y, crop_y in compute_tile_slices(images.shape[-2]):
        tiles = [
            local_map(images[..., read_y, read_x])[..., crop_y, crop_x]
            for read_x, crop_x in compute_tile_slices(images.shape[-1])
        ]
        tile_rows.append(torch.cat(tiles, -1))
    return torch.cat(tile_rows, -2)
