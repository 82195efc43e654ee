"""Validation of the coil maps and the noise statistics that a caller supplies with k-space."""

import math
from collections.abc import Sequence
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from ddl_torch.errors import InputError

# Of the largest entry. It allows for a covariance that was computed in single precision.
_COVARIANCE_TOLERANCE = 1e-3


def convert_sensitivity_maps(
    maps: Tensor | np.ndarray, kspace_shape: Sequence[int], device: torch.device
) -> Tensor:
    """Validate `sensitivity_maps`, and divide them by their peak so that squares stay in range.

    Args:
        maps: Real or complex maps, (coils, H, W) or (batch, coils, H, W), at any scale.
        kspace_shape: (batch, coils, H, W).
        device: The device of k-space. A tensor must be on it, and an array is copied to it.

    Returns:
        Complex64 maps of `kspace_shape`.
    """
    if isinstance(maps, Tensor) and maps.device != device:
        raise InputError(f"sensitivity_maps must be on {device}, as k-space is, got {maps.device}.")
    maps, shape = _convert_to_tensor(maps, "sensitivity_maps"), tuple(kspace_shape)
    if maps.shape not in (shape, shape[1:], (1, *shape[1:])):
        per_slice = f", or {shape} for each slice" * (shape[0] > 1)
        raise InputError(
            f"sensitivity_maps must have the (coils, y, x) shape of k-space, {shape[1:]}"
            f"{per_slice}, got {tuple(maps.shape)}."
        )
    if not maps.any():
        raise InputError("sensitivity_maps must be non-zero in the object, got only zeros.")
    return (maps / maps.abs().max()).to(device, torch.complex64).expand(shape)


def convert_noise_covariance(covariance: Tensor | np.ndarray, coil_count: int) -> Tensor:
    """Validate `noise_covariance`.

    Args:
        covariance: E[n nᴴ], (coils, coils), at any scale and on any device.
        coil_count: The number of coils in k-space.

    Returns:
        The matrix in complex128, on the CPU.
    """
    covariance = _convert_to_tensor(covariance, "noise_covariance").to("cpu", torch.complex128)
    if covariance.shape != (coil_count, coil_count):
        raise InputError(
            f"noise_covariance must have shape {(coil_count, coil_count)} for {coil_count} coils, "
            f"got {tuple(covariance.shape)}."
        )
    tolerance = _COVARIANCE_TOLERANCE * covariance.abs().max()
    if (asymmetry := (covariance - covariance.mH).abs().max()) > tolerance:
        raise InputError(f"noise_covariance must be Hermitian, got |C - Cᴴ| up to {asymmetry:.3g}.")
    lowest, highest = torch.linalg.eigvalsh(covariance).aminmax()
    if lowest < -tolerance or highest <= 0:
        raise InputError(
            "noise_covariance must be positive semi-definite and not zero, got eigenvalues from "
            f"{lowest:.3g} to {highest:.3g}."
        )
    return covariance


def convert_noise_sigma(noise_sigma: object) -> float:
    """Validate `noise_sigma`, and return it as a float.

    Args:
        noise_sigma: One non-negative number, which may be in an array or a tensor.
    """
    if isinstance(noise_sigma, Tensor | np.ndarray):
        if math.prod(shape := tuple(noise_sigma.shape)) != 1:
            raise InputError(f"noise_sigma must be one non-negative number, got shape {shape}.")
        noise_sigma = noise_sigma.item()
    if not (isinstance(noise_sigma, Real) and 0 <= float(noise_sigma) < math.inf):
        raise InputError(f"noise_sigma must be one non-negative number, got {noise_sigma!r}.")
    return float(noise_sigma)


def _convert_to_tensor(values: Tensor | np.ndarray, name: str) -> Tensor:
    """Return finite real or complex `values` as a tensor. `name` is the argument's."""
    if not isinstance(values, Tensor):
        if (array := np.asarray(values)).dtype.kind not in "biufc":
            raise InputError(f"{name} must be a numeric array, got dtype {array.dtype}.")
        values = torch.from_numpy(np.array(array, np.complex128, order="C"))
    values = values.to(torch.promote_types(values.dtype, torch.complex64))
    if count := int((~values.isfinite()).sum()):
        raise InputError(f"{name} must be finite, got {count} NaN or infinite values.")
    return values
