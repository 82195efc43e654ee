"""MATLAB's antialiased bicubic `imresize`, as one sparse matrix for each axis."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ddl_torch.operators.base import Operator

# On a GPU, a dense product up to this size is faster than the kernel launches of a sparse one.
_MAX_DENSE_ENTRIES = 1 << 19


def _evaluate_cubic_kernel(distance: Tensor) -> Tensor:
    """Evaluate Keys' cubic kernel with a = -1/2."""
    d = distance.abs()
    inner_lobe, outer_lobe = (1.5 * d - 2.5) * d * d + 1, ((2.5 - 0.5 * d) * d - 4) * d + 2
    return torch.where(d <= 1, inner_lobe, torch.where(d < 2, outer_lobe, 0))


def reflect_indices(indices: Tensor, length: int) -> Tensor:
    """Map indices beyond the ends of an axis into it, by symmetric extension (c b a | a b c).

    Args:
        indices: Integers of any shape and sign.
        length: The length of the axis.

    Returns:
        Indices in [0, length), in the same shape.
    """
    wrapped_indices = indices % (2 * length)
    return torch.minimum(wrapped_indices, 2 * length - 1 - wrapped_indices)


@lru_cache(maxsize=256)
@torch.inference_mode(False)
def _build_axis_matrix(
    length: int,
    new_length: int,
    transposed: bool,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    factor = new_length / length
    kernel_scale = max(1.0, 1 / factor)  # widening the kernel is what prevents aliasing
    rows = torch.arange(new_length)[:, None]
    centres = (rows.double() + 0.5) / factor - 0.5
    taps = (centres - 2 * kernel_scale).floor().long() + torch.arange(
        math.ceil(4 * kernel_scale) + 2
    )
    weights = _evaluate_cubic_kernel((centres - taps) / kernel_scale)
    weights = weights / weights.sum(1, keepdim=True)
    is_nonzero = weights != 0
    indices = torch.stack(
        [rows.expand_as(taps)[is_nonzero], reflect_indices(taps, length)[is_nonzero]]
    )
    with torch.sparse.check_sparse_tensor_invariants():
        matrix = torch.sparse_coo_tensor(indices, weights[is_nonzero], (new_length, length))
    matrix = (matrix.t() if transposed else matrix).coalesce()
    if device.type != "cpu" and length * new_length <= _MAX_DENSE_ENTRIES:
        matrix = matrix.to_dense()
    return matrix.to(device, dtype)


class Resize(Operator):
    """Antialiased bicubic resampling of (batch, channels, *size) over the same extent.

    Args:
        size: The spatial size of the input, with any number of axes.
        new_size: The spatial size of the output.
        channels: The number of channels, which are resampled independently.
    """

    def __init__(self, size: tuple[int, ...], new_size: tuple[int, ...], channels: int = 1) -> None:
        if len(size) != len(new_size) or min(*size, *new_size) < 1:
            raise ValueError(
                f"size={tuple(size)} and new_size={tuple(new_size)} must have "
                "the same number of axes and positive lengths."
            )
        self.domain_shape = (channels, *size)
        self.range_shape = (channels, *new_size)

    def _forward(self, x: Tensor) -> Tensor:
        return self._apply_matrices(x, transposed=False)

    def _adjoint(self, y: Tensor) -> Tensor:
        return self._apply_matrices(y, transposed=True)

    def _apply_matrices(self, x: Tensor, transposed: bool) -> Tensor:
        for axis in range(1, len(self.domain_shape)):
            lengths = self.domain_shape[axis], self.range_shape[axis]
            matrix = _build_axis_matrix(*lengths, transposed, x.dtype, x.device)
            if not matrix.is_sparse:
                x = (x.movedim(axis + 1, -1) @ matrix.T).movedim(-1, axis + 1)
                continue
            permuted = x.movedim(axis + 1, 0)
            product = torch.sparse.mm(matrix, permuted.flatten(1).contiguous())
            x = product.unflatten(1, permuted.shape[1:]).movedim(0, axis + 1)
        return x.contiguous()


def resize(images: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resample images over the same extent, by antialiased bicubic interpolation.

    Args:
        images: Images or volumes, (batch, channels, *space).
        size: The new spatial size.

    Returns:
        Images, (batch, channels, *size), or `images` itself if it has that size.
    """
    if tuple(images.shape[2:]) == tuple(size):
        return images
    return Resize(tuple(images.shape[2:]), size, images.shape[1])(images)


def resize_periodic(fields: Tensor, size: tuple[int, ...]) -> Tensor:
    """Interpolate smooth periodic fields onto another Fourier grid, with origin at index n // 2.

    Args:
        fields: Real or complex fields, such as sensitivity maps, (..., h, w).
        size: The new size (H, W) over the same field of view.

    Returns:
        Fields, (..., H, W).
    """
    for length in size:
        fields = fields.mT @ _build_periodic_matrix(fields.shape[-2], length).to(fields)
    return fields


def _build_periodic_matrix(length: int, new_length: int) -> Tensor:
    positions = (torch.arange(new_length) - new_length // 2) * (length / new_length) + length // 2
    distances = (torch.arange(length)[:, None] - positions + length / 2) % length - length / 2
    return _evaluate_cubic_kernel(distances)
