"""Orthonormal Fourier transforms and resizing that keep index n//2 central."""

from collections.abc import Sequence

import torch
from torch import Tensor


def centred_fft(x: Tensor, dims: Sequence[int] = (-2, -1)) -> Tensor:
    """Compute the unitary DFT, with the origin at index n // 2 in both domains.

    Args:
        x: Real or complex values of any shape.
        dims: The axes to transform.

    Returns:
        The complex spectrum, in the shape of `x`.
    """
    spectrum = torch.fft.fftn(torch.fft.ifftshift(x, dims), dim=dims, norm="ortho")
    return torch.fft.fftshift(spectrum, dims)


def centred_ifft(x: Tensor, dims: Sequence[int] = (-2, -1)) -> Tensor:
    """Compute the inverse of `centred_fft`, which is also its adjoint.

    Args:
        x: A spectrum of any shape, with zero frequency at index n // 2.
        dims: The axes to transform.

    Returns:
        The complex image, in the shape of `x`.
    """
    image = torch.fft.ifftn(torch.fft.ifftshift(x, dims), dim=dims, norm="ortho")
    return torch.fft.fftshift(image, dims)


def crop_or_pad(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Crop or zero-pad the last axes, so that index n // 2 stays the centre.

    Args:
        x: Values with at least `len(shape)` axes.
        shape: The new lengths of the last axes.

    Returns:
        The values, (..., *shape).
    """
    margins: list[int] = []
    for old_length, new_length in zip(x.shape[x.ndim - len(shape) :], shape, strict=True):
        leading_margin = new_length // 2 - old_length // 2
        margins[:0] = leading_margin, new_length - old_length - leading_margin
    return torch.nn.functional.pad(x, margins)
