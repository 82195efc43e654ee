"""Patch grids over padded images, in which border pixels lie in as many patches as inner ones."""

from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch.operators import Patches

_MIN_CELL_SIZE = 4


class PaddedPatchGrid:
    """A grid of patches over images that are padded by replicating their borders.

    Args:
        shape: The images' shape, (batch, channels, *size).
        patch: The patch length along each axis of `size`.
        stride: The distance between patches along each axis.
    """

    def __init__(self, shape: torch.Size, patch: tuple[int, ...], stride: tuple[int, ...]) -> None:
        self._padding: list[int] = []
        self._crop_slices = [slice(None)] * 2
        padded = []
        for length, side, step in zip(shape[2:], patch, stride, strict=True):
            leading_padding = side - step
            padded.append((leading_padding + length - 1) // step * step + side)
            self._padding = [leading_padding, padded[-1] - leading_padding - length, *self._padding]
            self._crop_slices.append(slice(leading_padding, leading_padding + length))
        self.grid = Patches((shape[1], *padded), patch, stride)

    def __call__(self, images: Tensor) -> Tensor:
        """Extract the patches of `images`, as (batch, patches, channels * pixels)."""
        return self.grid(functional.pad(images, self._padding, "replicate"))

    def average(self, patches: Tensor) -> Tensor:
        """Average overlapping patches into images, (batch, channels, *size).

        Args:
            patches: (batch, patches, channels * pixels).
        """
        return self.grid.average(patches)[tuple(self._crop_slices)]


def map_patches_linearly(images: Tensor, matrix: Tensor, patch: int, stride: int) -> Tensor:
    """Compute `grid.average(grid(images) @ matrix)` as one strided convolution.

    Args:
        images: (batch, channels, H, W).
        matrix: The map of each patch, (n, n), where n = channels * patch².
        patch: The side of the square patches of the `PaddedPatchGrid`.
        stride: The distance between patches in pixels.
    """
    height, width = images.shape[2:]
    kernel = _build_cell_kernel(matrix, images.shape[1], patch, stride)
    leading_padding, side = kernel.shape[-1] - stride, kernel.shape[-1]
    # Merging cells gives the convolution enough output channels to fill its SIMD registers.
    cell_size = -(-_MIN_CELL_SIZE // stride) * stride
    extra = cell_size - stride
    shifted_kernels = [
        functional.pad(
            kernel, (column_offset, extra - column_offset, row_offset, extra - row_offset)
        )
        for row_offset, column_offset in product(range(0, cell_size, stride), repeat=2)
    ]
    kernel = torch.stack(shifted_kernels).unflatten(0, (cell_size // stride, -1))
    kernel = kernel.permute(2, 0, 3, 1, 4, 5, 6, 7).flatten(0, 4)

    padded = functional.pad(images, (leading_padding, side + extra) * 2, "replicate")
    result = functional.pixel_shuffle(
        functional.conv2d(padded, kernel, stride=cell_size), cell_size
    )
    shift = patch - stride  # The offset of the image within the grid of cells.
    return result[..., shift : shift + height, shift : shift + width]


def _build_cell_kernel(matrix: Tensor, channels: int, patch: int, stride: int) -> Tensor:
    """Build one filter per pixel of a cell, (channels, stride, stride, channels, side, side).

    A pixel is the mean of the outputs of the patches that cover its cell, and each of those patches
    reads a different window of the filter.
    """
    cells_per_side = -(-patch // stride)
    extra, side = cells_per_side * stride - patch, patch + (cells_per_side - 1) * stride
    outputs = functional.pad(matrix.unflatten(1, (channels, patch, patch)), (0, extra, 0, extra))
    outputs = outputs.reshape(
        len(matrix), channels, cells_per_side, stride, cells_per_side, stride
    ).flip(2, 4)
    windows = outputs.permute(1, 3, 5, 2, 4, 0).reshape(-1, cells_per_side**2, len(matrix))
    sums = Patches((channels, side, side), patch, stride).adjoint(windows)
    coverage = (patch - 1 - torch.arange(stride, device=matrix.device)) // stride + 1
    counts = torch.outer(coverage, coverage)[..., None, None, None]
    return sums.unflatten(0, (channels, stride, stride)) / counts
