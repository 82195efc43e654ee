"""3 x 3 convolutions on the CPU by Winograd's F(4 x 4, 3 x 3), after Lavin and Gray 2016.

A 4 x 4 tile of outputs is Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A: 36 products, where the direct sum has 144.
"""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.functional import pad
from torch.nn.grad import conv2d_input, conv2d_weight

# The filter transform for the interpolation points 0, 1, -1, 2, -2 and infinity.
_G = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_FILTER_TRANSFORM = torch.from_numpy(np.kron(_G, _G)).float()
_MIN_PIXELS_PER_CHANNEL = 16  # with fewer, transforming the weights costs more than it saves


def can_use_winograd(images: Tensor, weight: Tensor, skip: Tensor | None = None) -> bool:
    """Test whether the Winograd kernel is valid for a convolution, and large enough to be faster.

    The kernel does no bounds checks, so every shape must match exactly.

    Args:
        images: Input, which must be (batch, in_channels, H, W).
        weight: Filters, which must be (out_channels, in_channels, 3, 3).
        skip: None, or a tensor to add, which must be (batch, out_channels, H, W).

    Returns:
        True if all are float32 CPU tensors of these shapes, outside any tracing, functorch
        transform or autocast, and the batch has enough pixels.
    """
    if not all(
        _is_eager_cpu_float32(tensor) for tensor in (images, weight, skip) if tensor is not None
    ):
        return False
    if images.ndim != 4 or weight.shape[1:] != (images.shape[1], 3, 3):
        return False
    batch, _, rows, columns = images.shape
    is_large_enough = batch * rows * columns >= _MIN_PIXELS_PER_CHANNEL * max(*weight.shape[:2], 32)
    return is_large_enough and (skip is None or skip.shape == (batch, len(weight), rows, columns))


def _is_eager_cpu_float32(tensor: Tensor) -> bool:
    """Test for a plain float32 CPU tensor that no tracer, transform or autocast intercepts."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not (torch.jit.is_tracing() or torch._C._are_functorch_transforms_active())
        and not torch._C._functorch.is_legacy_batchedtensor(tensor)
        and forward_ad.unpack_dual(tensor).tangent is None
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
    )


class Winograd(torch.autograd.Function):
    """Autograd function for a fused 3 x 3 convolution. Check `can_use_winograd` before use."""

    @staticmethod
    def forward(
        context: Any,
        images: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        skip: Tensor | None,
        rectify: bool,
    ) -> Tensor:
        """Compute conv(relu(images) if rectify else images, weight) + bias + skip.

        Args:
            context: Autograd context.
            images: Input, (batch, in_channels, H, W).
            weight: Filters, (out_channels, in_channels, 3, 3).
            bias: None, or (out_channels,).
            skip: None, or a tensor to add, (batch, out_channels, H, W).
            rectify: Whether to apply a ReLU to `images` first.

        Returns:
            Output in channels-last format, (batch, out_channels, H, W).
        """
        context.save_for_backward(images, weight)
        context.rectify = rectify
        return _convolve(images, weight, bias=bias, skip=skip, rectify=rectify)[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Backpropagate through the convolution.

        Args:
            context: Autograd context from `forward`.
            gradient: Gradient with respect to the output, (batch, out_channels, H, W).

        Returns:
            Gradients with respect to the images, weight, bias and skip, and None for `rectify`.
            Those of the weight, bias and skip are None unless they are required.
        """
        images, weight = context.saved_tensors
        _, needs_weight_gradient, needs_bias_gradient, needs_skip_gradient, _ = (
            context.needs_input_grad
        )
        if torch.is_grad_enabled() or not _is_eager_cpu_float32(
            gradient
        ):  # as for a second derivative
            activations = images.relu() if context.rectify else images
            input_gradient = conv2d_input(images.shape, weight, gradient, padding=1)
            input_gradient = input_gradient * (images > 0) if context.rectify else input_gradient
            weight_gradient = (
                conv2d_weight(activations, weight.shape, gradient, padding=1)
                if needs_weight_gradient
                else None
            )
        else:
            input_gradient, weight_gradient = _convolve(
                gradient,
                weight.transpose(0, 1).flip(2, 3),
                gate=images if context.rectify else None,
                forward_input=images if needs_weight_gradient else None,
            )
            weight_gradient = (
                weight_gradient
                if weight_gradient is None
                else weight_gradient.transpose(0, 1).flip(2, 3)
            )
        bias_gradient = gradient.sum((0, 2, 3)) if needs_bias_gradient else None
        return (
            input_gradient,
            weight_gradient,
            bias_gradient,
            gradient if needs_skip_gradient else None,
            None,
        )


def _flatten_channels_last(images: Tensor | None) -> np.ndarray:
    if images is None:
        return np.empty(0, np.float32)
    return images.detach().movedim(1, -1).contiguous().view(-1).numpy()


def _convolve(
    images: Tensor,
    weight: Tensor,
    *,
    rectify: bool = False,
    bias: Tensor | None = None,
    skip: Tensor | None = None,
    gate: Tensor | None = None,
    forward_input: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Convolve, and zero the result where `gate` is not positive.

    With `forward_input`, also return the gradient, with respect to `weight`, of the result's inner
    product with `forward_input`.
    """
    from ddl_torch._jit.compilation import (
        run_in_parallel,  # deferred, because importing Numba is slow
    )
    from ddl_torch.networks._kernels import winograd_cpu as cpu

    (batch, in_channels, rows, columns), out_channels = images.shape, len(weight)
    channel_padding = -in_channels % cpu.WIDTH, -out_channels % cpu.WIDTH
    padded = pad(weight.detach().flatten(2), (0, 0, 0, channel_padding[0], 0, channel_padding[1]))
    taps = padded.unflatten(0, (-1, cpu.WIDTH)).permute(3, 0, 2, 1)
    filters = _FILTER_TRANSFORM @ taps.reshape(9, -1)  # (36, output groups, inputs, WIDTH)
    padded_bias = pad(
        weight.new_zeros(out_channels) if bias is None else bias.detach(), (0, channel_padding[1])
    )
    output_shape = batch, out_channels, rows, columns
    out = torch.empty(
        output_shape, dtype=torch.float32, device="cpu", memory_format=torch.channels_last
    )
    arrays = (
        *map(_flatten_channels_last, (images, out, skip, gate, forward_input)),
        filters.numpy(),
        padded_bias.numpy(),
    )
    shape, partial_gradients = (batch, rows, columns, in_channels, out_channels), {}

    def convolve_range(start: int, stop: int) -> None:
        scratch = filters.new_empty(cpu.compute_scratch_size(in_channels))
        partial_gradients[start] = torch.empty_like(filters[: 0 if forward_input is None else None])
        partial_gradients[start].numpy().fill(0)  # torch would start OpenMP threads per worker
        cpu.convolve(
            *arrays, partial_gradients[start].numpy(), scratch.numpy(), shape, rectify, start, stop
        )

    run_in_parallel(convolve_range, cpu.count_blocks(batch, rows, columns))
    if forward_input is None:
        return out, None
    tap_gradient = _FILTER_TRANSFORM.T @ reduce(
        torch.add, (partial_gradients[start] for start in sorted(partial_gradients))
    )
    weight_gradient = tap_gradient.view(taps.shape).permute(1, 3, 2, 0).flatten(0, 1)
    return out, weight_gradient[:out_channels, :in_channels].unflatten(2, (3, 3))
