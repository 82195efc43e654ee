"""The iteratively regularised Gauss-Newton method (Bakushinskii 1992)."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ddl_torch.operators import LinearMap
from ddl_torch.solvers.cg import conjugate_gradient

# x -> JᴴJ and Jᴴ(y - F(x)), where J is the derivative of F at x.
Linearisation = Callable[[Tensor], tuple[LinearMap, Tensor]]


@torch.no_grad()
def gauss_newton(
    linearise: Linearisation, initial_value: Tensor, weights: Iterable[float], *, cg_steps: int
) -> Tensor:
    """Take one Gauss-Newton step on ‖F(x) - y‖² + α‖x - √α initial_value‖² for each weight α.

    Regularising towards zero from the first step can collapse a bilinear F, whose derivative
    vanishes there, and regularising towards `initial_value` throughout biases the result. So the
    centre of the penalty decays with √α.

    Args:
        linearise: Maps x to the function JᴴJ and the tensor Jᴴ(y - F(x)), for the Jacobian J at x.
        initial_value: The first iterate, (batch, ...).
        weights: The weights α, decreasing from about 1.
        cg_steps: The number of CG iterations in each step.

    Returns:
        The last iterate, in the shape of `initial_value`.
    """

    def compute_step(x: Tensor, weight: float) -> Tensor:
        normal, negative_gradient = linearise(x)
        negative_gradient = negative_gradient - weight * (x - weight**0.5 * initial_value)
        return conjugate_gradient(
            lambda v: normal(v).add(v, alpha=weight), negative_gradient, max_iterations=cg_steps
        )

    x = initial_value
    for weight in weights:
        x = x + compute_step(x, weight)
    return x
