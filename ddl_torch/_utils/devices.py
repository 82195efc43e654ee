"""Device-dependent helpers: Triton availability, non-blocking copies and autocast control."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor


@cache
def has_triton(device: torch.device) -> bool:
    """Return whether Triton kernels can run on a device.

    Args:
        device: Any device. Only CUDA qualifies, and torch installs Triton on Linux only.
    """
    return device.type == "cuda" and find_spec("triton") is not None


def copy_to_device(values: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Copy a small tensor to the device of another, without synchronising a GPU.

    Args:
        values: The tensor to copy, of any shape.
        like: A tensor on the target device.
        dtype: The dtype of the result. By default that of `like`.

    Returns:
        The copy, or `values` itself if its device and dtype already match.
    """
    return values.to(like.device, dtype or like.dtype, non_blocking=values.is_cpu and like.is_cuda)


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context manager that disables autocast.

    16 bits suffice for a network's features, but not for an image or an adjoint.

    Args:
        device: The device on whose type autocast is disabled.
    """
    is_autocast_enabled = torch.amp.is_autocast_available(
        device.type
    ) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_autocast_enabled else nullcontext()
