"""Convolution with a point-spread function, over mirrored borders."""

import math
from itertools import count

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch._utils.devices import copy_to_device
from ddl_torch.operators.base import Operator
from ddl_torch.operators.resize import reflect_indices


def gaussian_psf(deviation: float) -> Tensor:
    """Create a square Gaussian point-spread function, truncated at four standard deviations.

    Args:
        deviation: The standard deviation, in pixels.

    Returns:
        Float64 weights of unit sum, (n, n) with n = 2 ceil(4 deviation) + 1.
    """
    radius = math.ceil(4 * deviation)
    profile = torch.exp(-0.5 * (torch.arange(-radius, radius + 1).double() / deviation) ** 2)
    return torch.outer(profile, profile) / profile.sum() ** 2


class Blur(Operator):
    """Convolution of (batch, channels, H, W) images with a point-spread function.

    Borders are extended symmetrically (c b a | a b c), so nothing wraps around.

    Args:
        size: The image size (H, W).
        psf: A real 2D kernel, whose centre is at index n // 2 of each axis.
        channels: The number of channels, which are convolved independently.
    """

    is_real_only = True

    def __init__(self, size: tuple[int, ...], psf: Tensor, channels: int = 1) -> None:
        if len(size) != 2 or psf.ndim != 2:
            raise ValueError(
                f"size={tuple(size)} and psf.shape={tuple(psf.shape)} must both be 2D."
            )
        self.domain_shape = self.range_shape = (channels, *size)
        self.psf = psf.detach().to("cpu", torch.float64)
        # The FFT is periodic, so both mirrored margins are appended to the image: first the
        # trailing margin, then the leading one, which wraps around to index 0.
        self._fft_shape, self._margin_indices = [], []
        for length, tap_count in zip(size, psf.shape, strict=True):
            fft_length, leading_count = (
                _find_fast_length(length + tap_count - 1),
                (tap_count - 1) // 2,
            )
            indices = torch.cat(
                [torch.arange(length, fft_length - leading_count), torch.arange(-leading_count, 0)]
            )
            self._fft_shape.append(fft_length)
            self._margin_indices.append(reflect_indices(indices, length))
        self._response_cache: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def compute_norm_bound(self) -> float:
        """Compute an upper bound on ||A|| by Schur's test.

        Returns:
            The bound, which is exact for a non-negative PSF with mirror symmetry.
        """
        size, weights = self.domain_shape[1:], self.psf.abs()
        # The matrix's column sums vary only near the borders, so a small image suffices.
        size = tuple(
            min(n, 2 * tap_count + 1) for n, tap_count in zip(size, weights.shape, strict=True)
        )
        column_sums = Blur(size, weights).adjoint(weights.new_ones(1, 1, *size))
        return math.sqrt(float(column_sums.max() * weights.sum()))

    def _forward(self, x: Tensor) -> Tensor:
        for axis, margin in enumerate(self._margin_indices, start=2):
            x = torch.cat([x, x.index_select(axis, copy_to_device(margin, x, torch.long))], axis)
        _, rows, columns = self.range_shape
        return self._apply_response(x, self._get_frequency_response(x))[
            ..., :rows, :columns
        ].contiguous()

    def _adjoint(self, y: Tensor) -> Tensor:
        y = self._apply_response(y, self._get_frequency_response(y).conj())
        for axis, margin in enumerate(self._margin_indices, start=2):
            image, margin_values = y.tensor_split([self.domain_shape[axis - 1]], axis)
            y = image.index_add(axis, copy_to_device(margin, y, torch.long), margin_values)
        return y

    def _apply_response(self, x: Tensor, response: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(x, self._fft_shape).mul_(response), self._fft_shape)

    def _get_frequency_response(self, like: Tensor) -> Tensor:
        key = like.dtype, like.device
        if key not in self._response_cache:
            (height, width), (rows, columns) = self.psf.shape, self._fft_shape
            kernel = functional.pad(self.psf.to(like), (0, columns - width, 0, rows - height))
            centred = kernel.roll((-(height // 2), -(width // 2)), (0, 1))
            self._response_cache[key] = torch.fft.rfft2(centred)
        return self._response_cache[key]


def _find_fast_length(min_length: int) -> int:
    """Return the smallest even length from `min_length` with no prime factor above 5."""
    return next(n for n in count(min_length + min_length % 2, 2) if 30**32 % n == 0)
