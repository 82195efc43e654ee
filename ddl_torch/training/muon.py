"""Muon (Jordan et al. 2024) for matrices and convolution kernels, Adam for all else.

`torch.optim.Muon` takes no kernels, and works in bfloat16, which most CPUs only emulate.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9


class Muon(torch.optim.AdamW):
    """Steps along the orthogonalised momentum, which converges in far fewer steps than Adam.

    Args:
        groups: Parameter groups, as for AdamW. The first holds the matrices, which Muon updates.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, betas=(0.9, 0.99))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the first group with Muon and the others with AdamW.

        Args:
            closure: A function that computes the loss and its gradients.

        Returns:
            The result of `closure`, or None.
        """
        loss = closure() if closure else None
        matrix_group = self.param_groups[0]
        with torch.no_grad():
            for weight in matrix_group["params"]:
                if weight.grad is None:
                    continue
                # Adam's loader expects a step count in every state.
                state = self.state[weight]
                state.setdefault("step", torch.zeros(()))
                momentum = state.setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 1 - _MOMENTUM)
                update = _orthogonalise(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
                aspect_scale = max(1.0, update.shape[0] / update.shape[1]) ** 0.5
                weight.mul_(1 - matrix_group["lr"] * matrix_group["weight_decay"])
                weight.sub_(update.reshape_as(weight), alpha=matrix_group["lr"] * aspect_scale)
                weight.grad = None  # so that Adam skips it
        super().step()
        return loss


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Push every singular value towards 1 by five quintic Newton-Schulz steps."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    # A dead layer's momentum decays until its norm underflows, while its entries do not.
    wide = wide / wide.norm().clamp(min=1e-12)
    for _ in range(5):
        gram = wide @ wide.T
        # `addmm` fuses operations, since kernel launches dominate the time on a GPU.
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        wide = torch.addmm(wide, polynomial, wide, beta=3.4445)
    return wide.T if is_tall else wide
