"""Convex priors for `solve_pdhg`, on real or complex images of any number of axes.

Each implements `Term.update_dual`, which documents that method's arguments.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ddl_torch._utils.devices import copy_to_device
from ddl_torch._utils.tensors import square_magnitude
from ddl_torch.operators import Gradient, Operator

# TGV's vector field v is far smaller than the image, so its step is this fraction of the image's.
_FIELD_STEP_FRACTION = 0.05


@dataclass(frozen=True)
class Tikhonov:
    """The quadratic smoothness prior ½ weight ||∇x||² / edge.

    Attributes:
        weight: Positive: one number, or one per item.
        edge: The pixel difference at which the derivative equals that of total variation.
    """

    weight: Tensor
    edge: float = 1.0

    def update_dual(
        self, dual: Tensor | None, image: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor]:
        gradient = _create_gradient(image)
        step = step / (_get_squared_norm_bound(gradient) * self.weight)
        dual_increment = gradient(step * image)
        dual = (dual_increment if dual is None else dual + dual_increment) / (
            1 + self.edge * _broadcast_over_bands(step, image)
        )
        return dual, self.weight * gradient.adjoint(dual)


@dataclass(frozen=True)
class TotalVariation:
    """Isotropic total variation, weight Σ|∇x|, summed over the pixels.

    Attributes:
        weight: Positive: one number, or one per item.
    """

    weight: Tensor

    def update_dual(
        self, dual: Tensor | None, image: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor]:
        gradient = _create_gradient(image)
        step = step / (_get_squared_norm_bound(gradient) * self.weight)
        dual = image.new_zeros(len(image), *gradient.range_shape) if dual is None else dual
        if can_use_cpu_kernels(image, step):
            from ddl_torch.solvers._kernels import tv_cpu  # Importing Numba is slow.

            return dual, tv_cpu.update_dual(dual, image, step, self.weight)
        dual = project_to_unit_ball(dual + gradient(step * image), 1)
        return dual, self.weight * gradient.adjoint(dual)


@dataclass(frozen=True)
class GeneralisedVariation:
    """Second-order TGV (Bredies et al. 2010), weight min_v Σ|∇x - v| + ratio Σ|½(∇v + ∇vᵀ)|.

    Attributes:
        weight: Positive: one number, or one per item.
        ratio: The weight of the second-order term relative to the first-order term.
    """

    weight: Tensor
    ratio: float

    def update_dual(
        self, state: tuple[Tensor, ...] | None, image: Tensor, step: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        gradient, (batch, channels, *space) = _create_gradient(image), image.shape
        axis_count, bound = len(space), _get_squared_norm_bound(gradient)
        field_gradient = Gradient((axis_count * channels, *space))
        if state is None:
            field = image.new_zeros(batch, *gradient.range_shape)
            # The last difference along each axis is padding, so it is masked out.
            ramp = torch.arange(image[0].numel(), device=image.device).view_as(image[:1])
            state = field, field, field, field[:, None], gradient(ramp) != 0
        field, extrapolated, first_dual, second_dual, is_valid = state

        # These step sizes for x, v and both duals together meet PDHG's convergence bound.
        step = _broadcast_over_bands(step / self.weight, image)
        first_step, field_step = (
            step / (bound + 2 * _FIELD_STEP_FRACTION),
            0.5 * _FIELD_STEP_FRACTION / step,
        )
        second_step = 0.25 / (field_step * bound * self.ratio)
        first_dual = project_to_unit_ball(
            first_dual + first_step * (gradient(image) - is_valid * extrapolated), 1
        )
        jacobian = field_gradient((second_step * extrapolated).flatten(1, 2)).unflatten(
            2, (axis_count, channels)
        )
        second_dual = project_to_unit_ball(
            second_dual + jacobian + jacobian.transpose(1, 2), (1, 2)
        )
        adjoint_second_dual = field_gradient.adjoint(second_dual.flatten(2, 3)).view_as(field)
        field_update = field_step * (first_dual - self.ratio * adjoint_second_dual)
        state = field + field_update, field + 2 * field_update, first_dual, second_dual, is_valid
        return state, self.weight * gradient.adjoint(first_dual)


@dataclass(frozen=True)
class Sparsity:
    """The analysis sparsity prior weight Σ gain |Wx|.

    Attributes:
        weight: Positive: one number, or one per item.
        transform: The operator W, such as a wavelet frame or a dictionary's atoms. Its norm is at
            most 1, and it adds an axis of bands after the batch axis.
        gains: The relative weight of each band, (bands,).
    """

    weight: Tensor
    transform: Operator
    gains: Tensor

    def update_dual(
        self, dual: Tensor | None, image: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor]:
        next_dual = self.transform(step / self.weight * image)
        if dual is not None:
            next_dual += dual
        gains = copy_to_device(self.gains, self.weight).view(-1, *[1] * (image.ndim - 1))
        if next_dual.is_complex():
            next_dual *= square_magnitude(next_dual).div_(gains.square()).clamp_(min=1).rsqrt_()
        else:
            next_dual.clamp_(-gains, gains)
        return next_dual, self.weight * self.transform.adjoint(next_dual)


def can_use_cpu_kernels(image: Tensor, step: Tensor) -> bool:
    """Return whether the fused kernels apply: real 2D images on the CPU, one step size per item.

    Args:
        image: Images, (batch, channels, *space). The kernels need one channel of 32 or 64 bits.
        step: Step sizes, broadcastable to `image`.
    """
    is_2d = image.ndim == 4 and image.shape[1] == 1 and step.shape[1:].numel() == 1
    is_real = image.dtype in (torch.float32, torch.float64)
    return is_2d and is_real and (step.ndim != 1 or len(step) == 1) and image.device.type == "cpu"


def _create_gradient(image: Tensor) -> Gradient:
    return Gradient(tuple(image.shape[1:]))


def _get_squared_norm_bound(gradient: Gradient) -> int:
    """Return an upper bound on ||∇||²."""
    return 4 * gradient.range_shape[0]


def _broadcast_over_bands(values: Tensor, image: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * image.ndim)


def project_to_unit_ball(vectors: Tensor, axes: int | tuple[int, ...]) -> Tensor:
    """Project each vector onto the Euclidean unit ball.

    Args:
        vectors: A real or complex vector field of any shape.
        axes: The axes that hold the components of one vector.

    Returns:
        The field with every norm at most 1, in the same shape.
    """
    return vectors * square_magnitude(vectors).sum(axes, keepdim=True).clamp_(min=1).rsqrt_()
