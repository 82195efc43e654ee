"""Soft thresholding and the l1 coders built on it."""

import math
from typing import Any

import torch
from torch import Tensor

from ddl_torch.sparse.validation import cast_to_common_dtype, check_atoms, check_non_negative


class _RealSoftThreshold(torch.autograd.Function):
    """In-place real soft thresholding that saves only its output, as the next layer does anyway."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, threshold: Tensor) -> Tensor:
        clipped = torch.clamp(values, -threshold, threshold)
        result = torch.sub(values, clipped, out=clipped)
        ctx.save_for_backward(result)
        ctx.threshold_shape = threshold.shape
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        (result,) = ctx.saved_tensors
        if _can_use_cpu_kernel(result, ctx.threshold_shape):
            from ddl_torch.sparse._kernels.soft_threshold_cpu import compute_gradients_cpu

            values_gradient, column_sums = compute_gradients_cpu(gradient, result)
            return values_gradient, column_sums.view(ctx.threshold_shape)
        threshold_gradient = None
        if ctx.needs_input_grad[1]:
            threshold_gradient = -result.sign().mul_(gradient).sum_to_size(ctx.threshold_shape)
        # The gradient where the result is not zero, in one pass and without a mask.
        return torch.ops.aten.hardshrink_backward(gradient, result, 0), threshold_gradient


def _can_use_cpu_kernel(codes: Tensor, threshold_shape: torch.Size) -> bool:
    """Test for large CPU codes with one threshold per atom that need no second derivative."""
    return (
        codes.is_cpu
        and codes.dtype in (torch.float32, torch.float64)
        and codes.numel() >= 2**16
        and threshold_shape[-1:] == codes.shape[-1:] == (threshold_shape.numel(),)
        and not torch.is_grad_enabled()
    )


def soft_threshold(values: Tensor, threshold: Tensor | float) -> Tensor:
    """Compute v · max(1 - t/|v|, 0), the proximal operator of the l1 norm.

    Args:
        values: Real or complex values v.
        threshold: Non-negative threshold t, broadcastable with `values`.

    Returns:
        The shrunk values, differentiable in both arguments.
    """
    threshold = torch.as_tensor(threshold, dtype=values.dtype.to_real(), device=values.device)
    if not values.is_complex():
        return _RealSoftThreshold.apply(values, threshold)
    magnitudes = values.abs()
    above_threshold = magnitudes > threshold
    return values * torch.where(
        above_threshold, 1 - threshold / torch.where(above_threshold, magnitudes, 1), 0
    )


def ista(signals: Tensor, atoms: Tensor, weight: Tensor | float, *, steps: int) -> Tensor:
    """Minimise ½||x - zD||² + weight·||z||₁ by proximal gradient steps of size 1 / ||D||².

    Args:
        signals: Real or complex signals x, (N, n).
        atoms: Real or complex dictionary D, (K, n).
        weight: Non-negative weight of the l1 term, broadcastable to (N, K).
        steps: Number of iterations, starting from z = 0.

    Returns:
        Dense codes, (N, K), differentiable in `signals`, `atoms` and `weight`.
    """
    return _run_proximal_gradient(signals, atoms, weight, steps, accelerated=False)


def fista(signals: Tensor, atoms: Tensor, weight: Tensor | float, *, steps: int) -> Tensor:
    """Minimise ½||x - zD||² + weight·||z||₁ by the steps of `ista` with Nesterov's momentum.

    Args:
        signals: Real or complex signals x, (N, n).
        atoms: Real or complex dictionary D, (K, n).
        weight: Non-negative weight of the l1 term, broadcastable to (N, K).
        steps: Number of iterations, starting from z = 0.

    Returns:
        Dense codes, (N, K), differentiable in `signals`, `atoms` and `weight`.
    """
    return _run_proximal_gradient(signals, atoms, weight, steps, accelerated=True)


def _run_proximal_gradient(
    signals: Tensor, atoms: Tensor, weight: Tensor | float, steps: int, *, accelerated: bool
) -> Tensor:
    signals, atoms = cast_to_common_dtype(signals, atoms)
    check_atoms(atoms)
    check_non_negative("weight", weight)
    check_non_negative("steps", steps)
    shape, weight_shape = (len(signals), len(atoms)), tuple(torch.as_tensor(weight).shape)
    size_pairs = zip(weight_shape[::-1], shape[::-1], strict=False)
    if len(weight_shape) > 2 or any(size not in (1, code_size) for size, code_size in size_pairs):
        raise ValueError(f"weight must broadcast to the codes {shape}, got {weight_shape}")
    spectral_norm = torch.linalg.matrix_norm(atoms, ord=2)
    spectral_norm = torch.where(spectral_norm > 0, spectral_norm, 1)
    # Two divisions, because the squared norm can overflow or underflow.
    analysis, threshold = (
        atoms.mH / spectral_norm / spectral_norm,
        weight / spectral_norm / spectral_norm,
    )
    codes = extrapolated = signals.new_zeros(shape)
    momentum = 1.0
    for _ in range(steps):
        gradient_step = torch.addmm(extrapolated, signals - extrapolated @ atoms, analysis)
        previous, codes = codes, soft_threshold(gradient_step, threshold)
        extrapolated = codes
        if accelerated:
            previous_momentum, momentum = momentum, (1 + math.sqrt(1 + 4 * momentum**2)) / 2
            extrapolated = torch.lerp(codes, previous, (1 - previous_momentum) / momentum)
    return codes
