"""MAP estimates by the primal-dual hybrid gradient method (Chambolle and Pock 2011)."""

from typing import Any, Protocol

import torch
from torch import Tensor

# The primal step is this distance divided by the prior's weight: images of unit range start about
# this far from the solution, and the prior's dual variable starts within `weight` of its optimum.
_INITIAL_DISTANCE = 0.01


class Term(Protocol):
    """A convex function of Kx, for a linear map K."""

    def update_dual(self, state: Any, image: Tensor, step: Tensor) -> tuple[Any, Tensor]:
        """Take one dual step of size `step` / ||K||².

        The primal step size is 0.5 / `step`, so two terms together reach PDHG's convergence bound.

        Args:
            state: The state that the previous call returned, or None in the first iteration.
            image: The extrapolated primal iterate, (batch, channels, *space).
            step: The dual step size, one number or one per item.

        Returns:
            The state for the next call, and Kᴴ dual in the shape of `image`.
        """


class Prior(Term, Protocol):
    """A regularisation term, whose `weight` sets the step sizes."""

    @property
    def weight(self) -> Tensor: ...


@torch.no_grad()
def solve_pdhg(
    data_term: Term, prior: Prior, initial_value: Tensor, *, steps: int, non_negative: bool
) -> Tensor:
    """Minimise data_term(x) + prior(x) by the primal-dual hybrid gradient method.

    Args:
        data_term: The data term.
        prior: The regulariser.
        initial_value: The first iterate, (batch, channels, *space), real or complex, of about unit
            range.
        steps: The number of iterations.
        non_negative: Whether to project each iterate onto x >= 0.

    Returns:
        The last iterate, in the shape of `initial_value`.
    """
    primal_step = (_INITIAL_DISTANCE / prior.weight).clamp(0.2, 100)
    dual_step = 0.5 / primal_step
    image = extrapolated = initial_value
    data_state = prior_state = None
    for _ in range(steps):
        data_state, data_adjoint_dual = data_term.update_dual(data_state, extrapolated, dual_step)
        prior_state, prior_adjoint_dual = prior.update_dual(prior_state, extrapolated, dual_step)
        previous, image = (
            image,
            torch.addcmul(image, primal_step, data_adjoint_dual + prior_adjoint_dual, value=-1),
        )
        if non_negative:
            image.clamp_(min=0)
        extrapolated = torch.lerp(previous, image, 2)
    return image
