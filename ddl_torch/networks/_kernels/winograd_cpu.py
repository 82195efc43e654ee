"""Winograd's convolution as a Numba kernel, on flat (batch, rows, columns, channels) arrays.

A block of tiles is transformed, multiplied and transformed back while it is in the cache. Its
transformed values, the "spectra", have shape (channel groups, 36 points, tiles, WIDTH).
"""

from typing import Any

import numpy as np

from ddl_torch._jit.simd import add, inlined_kernel, inner_kernel, select_greater, store
from ddl_torch.networks._kernels.winograd_simd import (
    ACCUMULATOR_COUNT,
    WIDTH,
    add_products,
    add_sums,
    create_accumulators,
    create_zero_vector,
    load_channels,
    prefetch,
    store_sums,
    transform_input_tile,
    transform_output_adjoint,
    transform_to_output_tile,
)

_TILES_PER_BLOCK = 16
_POINT_STRIDE = (_TILES_PER_BLOCK + 1) * WIDTH  # padded to avoid cache set conflicts
_GROUP_STRIDE = 36 * _POINT_STRIDE
# The scratch array holds one tile, the spectra of two groups of outputs, and those of all inputs.
_OUTPUT_OFFSET = 36 * WIDTH
_INPUT_OFFSET = _OUTPUT_OFFSET + 2 * _GROUP_STRIDE
_SCRATCH_TILE_LAYOUT = 0, 6 * WIDTH, WIDTH


def count_blocks(batch: int, rows: int, columns: int) -> int:
    """Count the blocks of 4 x 4 tiles that cover a batch of images.

    Args:
        batch: Number of images.
        rows: Image height in pixels.
        columns: Image width in pixels.

    Returns:
        The number of blocks, which are the work items of `convolve`.
    """
    return -(-batch * -(-rows // 4) * -(-columns // 4) // _TILES_PER_BLOCK)


def compute_scratch_size(in_channels: int) -> int:
    """Compute the size of the scratch array that `convolve` needs.

    Args:
        in_channels: Number of input channels.

    Returns:
        The number of float32 elements.
    """
    return _INPUT_OFFSET + -(-in_channels // WIDTH) * _GROUP_STRIDE


@inner_kernel
def _locate_tile(shape: Any, tile: int) -> tuple[int, int, int]:
    """Return the image index, top row and left column of a tile."""
    global_tile_row, tile_column = divmod(tile, (shape[2] + 3) // 4)
    image, tile_row = divmod(global_tile_row, (shape[1] + 3) // 4)
    return image, 4 * tile_row, 4 * tile_column


@inner_kernel
def _locate_next_tile(shape: Any, image: int, top: int, left: int) -> tuple[int, int, int]:
    if left + 4 < shape[2]:
        return image, top, left + 4
    return (image, top + 4, 0) if top + 4 < shape[1] else (image + 1, 0, 0)


@inner_kernel
def _transform_block(
    source: Any,
    scratch: Any,
    shape: Any,
    channel_count: int,
    first_channel: int,
    corner: Any,
    halo: int,
    lower_bound: Any,
    target_offset: int,
) -> None:
    """Write the spectra of `WIDTH` channels of a block's zero-padded tiles to `scratch`."""
    (batch, rows, columns, _, _), (image, top, left), side = shape, corner, 4 + 2 * halo
    for tile in range(_TILES_PER_BLOCK):
        y, x = top - halo, left - halo
        offset = ((image * rows + y) * columns + x) * channel_count + first_channel
        layout = offset, columns * channel_count, channel_count
        # Lanes past the last channel are never used, and so may hold the next pixel's.
        in_bounds = min(y, x) >= 0 and y + side <= rows and x + side <= columns
        array = source
        if not (
            in_bounds and offset + (side - 1) * (columns + 1) * channel_count + WIDTH <= source.size
        ):
            array, layout = scratch, _SCRATCH_TILE_LAYOUT
            for row in range(side):
                for column in range(side):
                    source_offset, scratch_offset = (
                        offset + (row * columns + column) * channel_count,
                        (6 * row + column) * WIDTH,
                    )
                    if not (image < batch and 0 <= y + row < rows and 0 <= x + column < columns):
                        store(scratch, scratch_offset, create_zero_vector())
                    elif source_offset + WIDTH <= source.size:
                        store(scratch, scratch_offset, load_channels(source, source_offset))
                    else:
                        for lane in range(source.size - source_offset):
                            scratch[scratch_offset + lane] = source[source_offset + lane]
        spectrum = target_offset + tile * WIDTH, 6 * _POINT_STRIDE, _POINT_STRIDE
        if halo:
            transform_input_tile(array, layout, scratch, spectrum, lower_bound)
        else:
            transform_output_adjoint(array, layout, scratch, spectrum, lower_bound)
        image, top, left = _locate_next_tile(shape, image, top, left)


@inlined_kernel
def _prefetch_block(
    array: Any, shape: Any, channel_count: int, corner: Any, halo: int, point: int
) -> None:
    """Prefetch one of 36 parts of a block's pixels, to overlap loading with multiplication."""
    (image, top, left), rows, columns = corner, shape[1], shape[2]
    part_size = (
        ((4 * _TILES_PER_BLOCK + 2 * halo) * channel_count + 36 * WIDTH - 1) // (36 * WIDTH) * WIDTH
    )
    for row in range(top - halo, top + 4 + halo):
        start = ((image * rows + row) * columns + left - halo) * channel_count + point * part_size
        for line in range(start, start + part_size, WIDTH):
            prefetch(array, line)


@inner_kernel
def _multiply_spectra(
    filters: Any, scratch: Any, in_channels: int, point: int, filter_offset: int, group_offsets: Any
) -> None:
    """Compute one point of the spectra of one or two output groups, which share input loads.

    `group_offsets` holds the groups' offsets in `filters`, then their offsets in `scratch`.
    """
    for tile in range(0, _TILES_PER_BLOCK, ACCUMULATOR_COUNT // len(group_offsets[0])):
        sums, offset = create_accumulators(), point * _POINT_STRIDE + tile * WIDTH
        for first_channel in range(0, in_channels, WIDTH):
            spectra_offset = _INPUT_OFFSET + first_channel // WIDTH * _GROUP_STRIDE + offset
            for lane in range(min(WIDTH, in_channels - first_channel)):
                weight_offset = filter_offset + (first_channel + lane) * WIDTH
                sums = add_products(
                    sums,
                    scratch,
                    spectra_offset + lane,
                    WIDTH,
                    filters,
                    weight_offset,
                    group_offsets[0],
                )
        store_sums(scratch, _OUTPUT_OFFSET + offset, group_offsets[1], sums)


@inner_kernel
def _accumulate_weight_gradient(
    weight_gradient: Any,
    scratch: Any,
    in_channels: int,
    point: int,
    filter_offset: int,
    group_offsets: Any,
) -> None:
    """Add the products of the inputs' and the outputs' spectra at one point, over the tiles."""
    for first_channel in range(0, in_channels, ACCUMULATOR_COUNT // len(group_offsets[0])):
        sums = create_accumulators()
        spectra_offset = (
            _INPUT_OFFSET + first_channel // WIDTH * _GROUP_STRIDE + first_channel % WIDTH
        )
        for offset in range(
            point * _POINT_STRIDE, point * _POINT_STRIDE + _TILES_PER_BLOCK * WIDTH, WIDTH
        ):
            sums = add_products(
                sums,
                scratch,
                spectra_offset + offset,
                1,
                scratch,
                _OUTPUT_OFFSET + offset,
                group_offsets[1],
            )
        add_sums(weight_gradient, filter_offset + first_channel * WIDTH, group_offsets[0], sums)


@inner_kernel
def _write_output_block(
    out: Any,
    skip: Any,
    gate: Any,
    bias: Any,
    scratch: Any,
    shape: Any,
    first_channel: int,
    corner: Any,
) -> None:
    (batch, rows, columns, _, out_channels), (image, top, left) = shape, corner
    bias_vector, zero = load_channels(bias, first_channel), create_zero_vector()
    for tile in range(_TILES_PER_BLOCK):
        if image == batch:
            return
        spectrum = (
            _OUTPUT_OFFSET + first_channel // WIDTH % 2 * _GROUP_STRIDE + tile * WIDTH,
            6 * _POINT_STRIDE,
            _POINT_STRIDE,
        )
        transform_to_output_tile(scratch, spectrum, scratch, _SCRATCH_TILE_LAYOUT, None)
        for row in range(min(4, rows - top)):
            for column in range(min(4, columns - left)):
                scratch_offset = (6 * row + column) * WIDTH
                offset = (
                    (image * rows + top + row) * columns + left + column
                ) * out_channels + first_channel
                if first_channel + WIDTH <= out_channels:
                    pixel = add(load_channels(scratch, scratch_offset), bias_vector)
                    pixel = add(pixel, load_channels(skip, offset)) if skip.size else pixel
                    if gate.size:
                        pixel = select_greater(load_channels(gate, offset), zero, pixel, zero)
                    store(out, offset, pixel)
                    continue
                for lane in range(out_channels - first_channel):
                    value = scratch[scratch_offset + lane] + bias[first_channel + lane]
                    value = value + skip[offset + lane] if skip.size else value
                    out[offset + lane] = value if not gate.size or gate[offset + lane] > 0 else 0
        image, top, left = _locate_next_tile(shape, image, top, left)


@inner_kernel
def convolve(
    images: Any,
    out: Any,
    skip: Any,
    gate: Any,
    forward_input: Any,
    filters: Any,
    bias: Any,
    weight_gradient: Any,
    scratch: Any,
    shape: Any,
    rectify: bool,
    start: int,
    stop: int,
) -> None:
    """Convolve a range of blocks. All arrays are float32, and an empty one disables its feature.

    Args:
        images: Flat input, (batch, rows, columns, in_channels).
        out: Flat output, (batch, rows, columns, out_channels).
        skip: Flat array like `out` that is added to the result, or empty.
        gate: Flat array like `out`, or empty. The result is zero where it is not positive.
        forward_input: Flat array like `out` that is correlated with `images` to give the weight
            gradient, or empty. It is rectified if `gate` is given.
        filters: Transformed filters, (36, output groups · padded in_channels · WIDTH).
        bias: Bias per output channel, padded to a multiple of `WIDTH`.
        weight_gradient: Accumulator like `filters`, used only with `forward_input`.
        scratch: Buffer of `compute_scratch_size(in_channels)` elements.
        shape: The tuple (batch, rows, columns, in_channels, out_channels).
        rectify: Whether to apply a ReLU to `images` first.
        start: Index of the first block.
        stop: Index after the last block.
    """
    in_channels, out_channels = shape[3], shape[4]
    lower_bound = np.float32(0 if rectify else -np.inf)
    forward_input_bound = np.float32(0 if gate.size else -np.inf)
    filter_group_stride = (in_channels + -in_channels % WIDTH) * WIDTH
    one_group, two_groups = ((0,), (0,)), ((0, filter_group_stride), (0, _GROUP_STRIDE))
    for block in range(start, stop):
        corner, next_corner = (
            _locate_tile(shape, block * _TILES_PER_BLOCK),
            _locate_tile(shape, (block + 1) * _TILES_PER_BLOCK),
        )
        for first_channel in range(0, in_channels, WIDTH):
            target_offset = _INPUT_OFFSET + first_channel // WIDTH * _GROUP_STRIDE
            _transform_block(
                images,
                scratch,
                shape,
                in_channels,
                first_channel,
                corner,
                np.intp(1),
                lower_bound,
                target_offset,
            )
        for first_channel in range(0, out_channels, 2 * WIDTH):
            group_starts = range(first_channel, min(first_channel + 2 * WIDTH, out_channels), WIDTH)
            for point in range(36):
                filter_offset = (
                    point * filters.shape[1] + first_channel // WIDTH * filter_group_stride
                )
                if first_channel == 0:
                    _prefetch_block(images, shape, in_channels, next_corner, 1, point)
                    for array in (out, skip, gate, forward_input):
                        if array.size:
                            _prefetch_block(array, shape, out_channels, corner, 0, point)
                if len(group_starts) == 2:
                    _multiply_spectra(
                        filters, scratch, in_channels, point, filter_offset, two_groups
                    )
                else:
                    _multiply_spectra(
                        filters, scratch, in_channels, point, filter_offset, one_group
                    )
            for group_start in group_starts:
                _write_output_block(out, skip, gate, bias, scratch, shape, group_start, corner)
            if not forward_input.size:
                continue
            for group_start in group_starts:
                halo, target_offset = (
                    np.intp(0),
                    _OUTPUT_OFFSET + group_start // WIDTH % 2 * _GROUP_STRIDE,
                )
                _transform_block(
                    forward_input,
                    scratch,
                    shape,
                    out_channels,
                    group_start,
                    corner,
                    halo,
                    forward_input_bound,
                    target_offset,
                )
            for point in range(36):
                filter_offset = (
                    point * filters.shape[1] + first_channel // WIDTH * filter_group_stride
                )
                if len(group_starts) == 2:
                    _accumulate_weight_gradient(
                        weight_gradient, scratch, in_channels, point, filter_offset, two_groups
                    )
                else:
                    _accumulate_weight_gradient(
                        weight_gradient, scratch, in_channels, point, filter_offset, one_group
                    )
