"""A matrix-free Newton method for smoothed total variation."""

from functools import partial

import torch
from torch import Tensor

from ddl_torch._utils.tensors import (
    can_stop_early,
    compute_inner_product,
    square_magnitude,
    sum_per_item,
)
from ddl_torch.operators import Gradient
from ddl_torch.solvers.cg import conjugate_gradient
from ddl_torch.solvers.data_terms import LeastSquares
from ddl_torch.solvers.regularisers import project_to_unit_ball

_MAX_BACKTRACKING_STEPS, _SUFFICIENT_DECREASE = 8, 1e-4


@torch.no_grad()
def newton(
    data_term: LeastSquares,
    initial_value: Tensor,
    weight: Tensor,
    *,
    smoothing: float,
    steps: int,
    cg_steps: int,
    barrier: float = 0.0,
) -> Tensor:
    """Minimise data_term(x) + weight Σ√(|∇x|² + smoothing²) + ½ barrier ||min(x, 0)||².

    Each step finds its direction by CG and halves it until the objective decreases. The Hessian
    takes the edge directions from a dual variable that is updated alongside (Chan, Golub and Mulet
    1999). It converges to the true Hessian, and avoids the very short steps that the true one needs
    at first.

    Args:
        data_term: The least-squares term.
        initial_value: The first iterate, (batch, channels, *space).
        weight: The weight of total variation, as a scalar tensor.
        smoothing: The gradient magnitude below which the penalty is quadratic, in image units.
        steps: The number of Newton steps.
        cg_steps: The number of CG iterations in each step.
        barrier: The weight of the penalty on negative pixels. It must be 0 for complex images.

    Returns:
        The last iterate, in the shape of `initial_value`.
    """
    operator, precision = data_term.operator, data_term.precision
    gradient = Gradient(tuple(initial_value.shape[1:]))

    def compute_barrier_weights(image: Tensor) -> Tensor:
        return barrier * (image < 0) if barrier else weight.new_zeros(())

    def compute_magnitudes(differences: Tensor) -> Tensor:
        return (square_magnitude(differences).sum(1, keepdim=True) + smoothing**2).sqrt()

    def compute_objective_terms(image: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        prior = (
            weight * compute_magnitudes(gradient(image))[:, 0]
            + compute_barrier_weights(image) * square_magnitude(image) / 2
        )
        return prior, precision * square_magnitude(residual) / 2

    def apply_hessian(
        x: Tensor, *, directions: Tensor, dual: Tensor, magnitudes: Tensor, barrier_weights: Tensor
    ) -> Tensor:
        differences = gradient(x)
        correction = dual * _compute_pixelwise_product(
            directions, differences
        ) + directions * _compute_pixelwise_product(dual, differences)
        weighted_differences = (differences - correction / 2) / magnitudes
        return (
            data_term.apply_hessian(x)
            + weight * gradient.adjoint(weighted_differences)
            + barrier_weights * x
        )

    image, dual = initial_value, initial_value.new_zeros(len(initial_value), *gradient.range_shape)
    for _ in range(steps):
        residual, image_differences = operator(image) - data_term.data, gradient(image)
        edge_magnitudes, active_barrier = (
            compute_magnitudes(image_differences),
            compute_barrier_weights(image),
        )
        edge_directions = image_differences / edge_magnitudes
        objective_gradient = (
            operator.adjoint(precision * residual)
            + weight * gradient.adjoint(edge_directions)
            + active_barrier * image
        )
        system = partial(
            apply_hessian,
            directions=edge_directions,
            dual=dual,
            magnitudes=edge_magnitudes,
            barrier_weights=active_barrier,
        )
        update = conjugate_gradient(system, -objective_gradient, max_iterations=cg_steps)

        residual_update, current_terms = operator(update), compute_objective_terms(image, residual)
        required_change = _SUFFICIENT_DECREASE * compute_inner_product(objective_gradient, update)
        step_size = torch.ones_like(required_change)
        for _ in range(_MAX_BACKTRACKING_STEPS):
            trial_terms = compute_objective_terms(
                image + step_size * update, residual + step_size * residual_update
            )
            # Subtracting before summing keeps a small decrease from being lost to rounding.
            prior_change = sum_per_item(trial_terms[0] - current_terms[0])
            objective_change = prior_change + sum_per_item(trial_terms[1] - current_terms[1])
            if can_stop_early(is_accepted := objective_change <= step_size * required_change):
                break
            step_size = torch.where(is_accepted, step_size, step_size / 2)
        update = is_accepted * step_size * update
        image, difference_update = image + update, gradient(update)
        dual = project_to_unit_ball(
            edge_directions
            + (
                difference_update
                - dual * _compute_pixelwise_product(edge_directions, difference_update)
            )
            / edge_magnitudes,
            1,
        )
    return image


def _compute_pixelwise_product(a: Tensor, b: Tensor) -> Tensor:
    """Compute each pixel's real inner product over the components of two gradient fields."""
    return (a.conj() * b).real.sum(1, keepdim=True)
