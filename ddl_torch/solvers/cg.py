"""Batched conjugate gradients with implicit differentiation."""

from typing import Any

import torch
from torch import Tensor

from ddl_torch._utils.tensors import compute_inner_product
from ddl_torch.operators import LinearMap


def conjugate_gradient(
    operator: LinearMap,
    right_hand_side: Tensor,
    *,
    max_iterations: int,
    initial_value: Tensor | None = None,
    gradient_initialiser: LinearMap | None = None,
) -> Tensor:
    """Solve Mx = b independently for each item of a batch.

    Gradients reach b and any tensor inside `operator` through one more solve, Mv = g. No iterate is
    stored, and the gradients are exact once both solves converge.

    Args:
        operator: A function that applies M, which must be Hermitian and positive semidefinite.
        right_hand_side: The vectors b, (batch, ...).
        max_iterations: The number of iterations. An item stops changing once it has converged.
        initial_value: The first iterate, in the shape of b. By default zero.
        gradient_initialiser: Maps g to the first iterate of the backward solve. By default zero.

    Returns:
        The solutions x, in the shape of b.
    """
    solution = _run_iterations(operator, right_hand_side, initial_value, max_iterations)
    if not torch.is_grad_enabled():
        return solution

    def solve_for_gradient(gradient: Tensor) -> Tensor:
        return _run_iterations(
            operator,
            gradient,
            gradient_initialiser and gradient_initialiser(gradient),
            max_iterations,
        )

    # Differentiating b - Mx = 0 gives dx = M⁻¹ d(b - Mx), with x held fixed.
    return _ImplicitGradient.apply(
        right_hand_side - operator(solution), solution, solve_for_gradient
    )


class _ImplicitGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, solution: Tensor, solve: LinearMap) -> Tensor:
        ctx.solve = solve
        return solution.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.solve(gradient), None, None


def compute_rounding_floor(squared_norm: Tensor) -> Tensor:
    """Compute the squared residual norm below which only rounding error remains.

    An item must stop there, because further steps diverge when the system is singular.

    Args:
        squared_norm: The squared norm that sets each item's scale, of any shape.

    Returns:
        The threshold, in the same shape.
    """
    return (8 * torch.finfo(squared_norm.dtype).eps) ** 2 * squared_norm


@torch.no_grad()
def _run_iterations(
    operator: LinearMap, right_hand_side: Tensor, initial_value: Tensor | None, max_iterations: int
) -> Tensor:
    solution = torch.zeros_like(right_hand_side) if initial_value is None else initial_value.clone()
    residual = (
        right_hand_side if initial_value is None else right_hand_side - operator(initial_value)
    )
    direction, squared_residual_norm = residual, compute_inner_product(residual, residual)
    floor = compute_rounding_floor(
        torch.maximum(
            squared_residual_norm, compute_inner_product(right_hand_side, right_hand_side)
        )
    )
    for _ in range(max_iterations):
        product = operator(direction)
        curvature = compute_inner_product(direction, product)
        is_active = (squared_residual_norm > floor) & (curvature > 0)
        step_size = torch.where(is_active, squared_residual_norm / curvature, 0)
        solution = solution + step_size * direction
        residual = residual - step_size * product
        previous_squared_norm, squared_residual_norm = (
            squared_residual_norm,
            compute_inner_product(residual, residual),
        )
        direction = (
            residual
            + torch.where(is_active, squared_residual_norm / previous_squared_norm, 0) * direction
        )
    return solution
