"""Cartesian multi-coil MRI."""

from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from ddl_torch.operators.algebra import LinearMap
from ddl_torch.operators.base import Operator
from ddl_torch.operators.fourier import centred_fft, centred_ifft


class Sense(Operator):
    """y = mask · Fourier · Σ_sets maps · x, with a centred orthonormal transform.

    Images are (batch, sets, H, W) and k-space is (batch, coils, H, W).

    Args:
        maps: Coil sensitivity maps, (batch or 1, [sets,] coils, H, W).
        mask: The sampling mask, boolean or 0/1, broadcastable to (batch, 1, H, W).
    """

    def __init__(self, maps: Tensor, mask: Tensor) -> None:
        if maps.ndim not in (4, 5):
            raise ValueError(f"maps must be (batch, [sets,] coils, H, W), got {tuple(maps.shape)}")
        self.maps = maps if maps.ndim == 5 else maps[:, None]
        self.mask = mask[(None,) * (4 - mask.ndim)].to(maps.device)
        batch_size, set_count, coil_count, *size = self.maps.shape
        self._batch_size = batch_size if batch_size > 1 else len(self.mask)
        full_shape = (self._batch_size, 1, *size)
        if mask.ndim > 4 or any(
            length not in (1, full_length)
            for length, full_length in zip(self.mask.shape, full_shape, strict=True)
        ):
            raise ValueError(
                f"mask of shape {tuple(mask.shape)} does not broadcast to {full_shape}"
            )
        self._sampled = self.mask != 0
        if mask.dtype != torch.bool and (self.mask != self._sampled).any():
            raise ValueError("mask must hold only zeros and ones")
        self.domain_shape = (set_count, *size)
        self.range_shape = (coil_count, *size)

    def expand_coils(self, x: Tensor) -> Tensor:
        """Multiply images by the sensitivity maps, and sum over the sets of maps.

        Args:
            x: One image per set, (batch, sets, H, W), or for the first set only, (batch, 1, H, W).

        Returns:
            Complex coil images, (batch, coils, H, W).
        """
        return (self._cast_maps(x)[:, : x.shape[1]] * x[:, :, None]).sum(1)

    def combine_coils(self, coil_images: Tensor) -> Tensor:
        """Combine coil images with the conjugate maps, which is the adjoint of `expand_coils`.

        Args:
            coil_images: Images, (batch, coils, H, W).

        Returns:
            Complex images, (batch, sets, H, W).
        """
        return (self._cast_maps(coil_images).conj() * coil_images[:, None]).sum(2)

    def _forward(self, x: Tensor) -> Tensor:
        return centred_fft(self.expand_coils(x)) * self._sampled.to(x.device)

    def _adjoint(self, y: Tensor) -> Tensor:
        return self.combine_coils(centred_ifft(y * self._sampled.to(y.device)))

    def _normal(self, x: Tensor) -> Tensor:
        if (
            not x.is_cpu
            or self.is_trainable()
            or any(map(_has_large_prime_factor, self.domain_shape[1:]))
        ):
            return super()._normal(x)
        (batch_size,) = np.broadcast_shapes(len(x), self._batch_size)  # torch's own imports SymPy
        x = x.to(_get_complex_dtype(x)).expand(batch_size, *self.domain_shape)
        return self._cpu_normal(x)

    @cached_property
    def _cpu_normal(self) -> LinearMap:
        """The CPU kernel for AᴴA, created on first use to keep construction cheap."""
        from ddl_torch.operators._kernels.sense_cpu import CpuNormal

        return CpuNormal(self.maps.cpu(), self._sampled[:, 0].cpu())

    def is_trainable(self) -> bool:
        return self.maps.requires_grad

    def _create_initial_value(self) -> Tensor:
        initial_value = super()._create_initial_value().to(self.maps.dtype)
        return initial_value.expand(self._batch_size, *self.domain_shape)

    def _cast_maps(self, x: Tensor) -> Tensor:
        return self.maps.to(x.device, _get_complex_dtype(x))


@cache
def _has_large_prime_factor(length: int) -> bool:
    """Return whether a prime factor exceeds 400, where torch's FFT beats the kernel's DFT."""
    for factor in range(2, 400):
        while length % factor == 0:
            length //= factor
    return length > 1


def _get_complex_dtype(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.complex64)
