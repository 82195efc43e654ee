"""Gradient methods on ||Ax - y||², which regularise only by stopping early.

Each item stops once its ||Ax - y|| is down to its `tolerance` (Morozov's discrepancy principle).
"""

import torch
from torch import Tensor

from ddl_torch._utils.tensors import can_stop_early, compute_inner_product, compute_norm
from ddl_torch.operators import Operator
from ddl_torch.solvers.cg import compute_rounding_floor


@torch.no_grad()
def landweber(
    operator: Operator,
    data: Tensor,
    initial_value: Tensor,
    *,
    steps: int,
    step_size: float | Tensor | None = None,
    tolerance: float | Tensor = 0.0,
    non_negative: bool = False,
) -> Tensor:
    """Minimise ||Ax - y||² by gradient steps of a fixed size.

    Args:
        operator: The forward operator A.
        data: The measurements y, (batch, *range_shape).
        initial_value: The first iterate, (batch, *domain_shape).
        steps: The maximum number of iterations.
        step_size: One number or one per item, below 2 / ||A||². By default 1 / ||A||².
        tolerance: The residual norm at which an item stops, in the units of `data`.
        non_negative: Whether to project each iterate onto x >= 0.

    Returns:
        The last iterate, (batch, *domain_shape).
    """
    step_size = operator.norm() ** -2 if step_size is None else step_size
    step_size = (
        _reshape_per_item(initial_value, step_size) if isinstance(step_size, Tensor) else step_size
    )
    image = initial_value.clamp(min=0) if non_negative else initial_value
    negative_gradient, excess = _compute_gradient_and_excess(operator, data, image, tolerance)
    for _ in range(steps):
        if can_stop_early(~(is_active := excess > 0)):
            break
        update = is_active * step_size * negative_gradient
        update = torch.maximum(update, -image) if non_negative else update
        normal_product = operator.normal(update)
        excess = excess + compute_inner_product(update, normal_product - 2 * negative_gradient)
        image, negative_gradient = image + update, negative_gradient - normal_product
    return image


def gradient_descent(
    operator: Operator,
    data: Tensor,
    initial_value: Tensor,
    *,
    steps: int,
    tolerance: float | Tensor = 0.0,
) -> Tensor:
    """Minimise ||Ax - y||² by steepest descent with an exact line search.

    Args:
        operator: The forward operator A.
        data: The measurements y, (batch, *range_shape).
        initial_value: The first iterate, (batch, *domain_shape).
        steps: The maximum number of iterations.
        tolerance: The residual norm at which an item stops, in the units of `data`.

    Returns:
        The last iterate, (batch, *domain_shape).
    """
    return _descend_with_line_search(
        operator, data, initial_value, steps, tolerance, conjugate=False
    )


def conjugate_least_squares(
    operator: Operator,
    data: Tensor,
    initial_value: Tensor,
    *,
    steps: int,
    tolerance: float | Tensor = 0.0,
) -> Tensor:
    """Minimise ||Ax - y||² by conjugate gradients on the normal equations.

    Args:
        operator: The forward operator A.
        data: The measurements y, (batch, *range_shape).
        initial_value: The first iterate, (batch, *domain_shape).
        steps: The maximum number of iterations.
        tolerance: The residual norm at which an item stops, in the units of `data`.

    Returns:
        The last iterate, (batch, *domain_shape).
    """
    return _descend_with_line_search(
        operator, data, initial_value, steps, tolerance, conjugate=True
    )


@torch.no_grad()
def _descend_with_line_search(
    operator: Operator,
    data: Tensor,
    image: Tensor,
    steps: int,
    tolerance: float | Tensor,
    conjugate: bool,
) -> Tensor:
    negative_gradient, excess = _compute_gradient_and_excess(operator, data, image, tolerance)
    direction, squared_gradient_norm = (
        negative_gradient,
        compute_inner_product(negative_gradient, negative_gradient),
    )
    floor = compute_rounding_floor(
        torch.maximum(squared_gradient_norm, compute_norm(operator.adjoint(data)).square())
    )
    for _ in range(steps):
        if can_stop_early(~(is_active := (squared_gradient_norm > floor) & (excess > 0))):
            break
        normal_product = operator.normal(direction)
        step_size = torch.where(
            is_active, squared_gradient_norm / compute_inner_product(direction, normal_product), 0
        )
        image, negative_gradient = (
            image + step_size * direction,
            negative_gradient - step_size * normal_product,
        )
        excess = excess - step_size * squared_gradient_norm
        previous_squared_norm, squared_gradient_norm = (
            squared_gradient_norm,
            compute_inner_product(negative_gradient, negative_gradient),
        )
        direction = (
            negative_gradient
            + torch.where(is_active & conjugate, squared_gradient_norm / previous_squared_norm, 0)
            * direction
        )
    return image


def _compute_gradient_and_excess(
    operator: Operator, data: Tensor, image: Tensor, tolerance: float | Tensor
) -> tuple[Tensor, Tensor]:
    """Return the negative gradient Aᴴ(y - Ax) and the excess ||y - Ax||² - tolerance².

    Iterations update both through AᴴA alone, which for MRI costs a fraction of A and Aᴴ.
    """
    residual = data - operator(image)
    squared_residual_norm = compute_inner_product(residual, residual)
    # With tolerance=0, rounding errors in the updates of `excess` must not stop an item.
    never_stops = (squared_residual_norm > 0) & (tolerance == 0)
    excess = torch.where(never_stops, torch.inf, squared_residual_norm - tolerance**2)
    return operator.adjoint(residual), _reshape_per_item(image, excess)


def _reshape_per_item(batch: Tensor, values: Tensor) -> Tensor:
    """Reshape one value per item so that it broadcasts over `batch`."""
    return values.reshape(-1, *[1] * (batch.ndim - 1))
