"""Total variation: regularised reconstruction, denoising and gradient descent."""

import torch
from torch import Tensor

from ddl_torch._utils.tensors import compute_norm
from ddl_torch.operators import Gradient
from ddl_torch.solvers.pdhg import Term, solve_pdhg
from ddl_torch.solvers.regularisers import TotalVariation, can_use_cpu_kernels

_INITIAL_STEP_SIZE = 0.7


def minimise_total_variation(
    data_term: Term, initial_value: Tensor, weight: Tensor, *, steps: int, non_negative: bool
) -> Tensor:
    """Minimise data_term(x) + weight Σ|∇x| by PDHG, where the sum is over the pixels.

    Args:
        data_term: The data term.
        initial_value: The first iterate, (batch, channels, *space), real or complex, of about unit
            range.
        weight: Positive: one number, or one per item that broadcasts over `initial_value`.
        steps: The number of iterations.
        non_negative: Whether to project each iterate onto x >= 0.

    Returns:
        The last iterate, in the shape of `initial_value`.
    """
    prior = TotalVariation(weight)
    return solve_pdhg(data_term, prior, initial_value, steps=steps, non_negative=non_negative)


@torch.no_grad()
def denoise_total_variation(noisy: Tensor, weight: Tensor, *, steps: int) -> Tensor:
    """Minimise ½||x - noisy||² + weight Σ|∇x| by Chambolle and Pock's accelerated algorithm 2.

    Its data step is exact, and costs half as much as that of `minimise_total_variation`.

    Args:
        noisy: Real or complex images, (batch, channels, *space).
        weight: Positive: one number, or one per item that broadcasts over `noisy`.
        steps: The number of iterations.

    Returns:
        The denoised images, in the shape of `noisy`.
    """
    prior, step, ones = TotalVariation(weight), _INITIAL_STEP_SIZE, torch.ones_like(weight)
    image, extrapolated, dual = noisy, noisy, None
    for _ in range(steps):
        dual, adjoint_dual = prior.update_dual(dual, extrapolated, ones / step)
        previous, image = image, torch.lerp(image, noisy - adjoint_dual, step / (1 + step))
        step_decay = (1 + step) ** -0.5
        step, extrapolated = step * step_decay, torch.lerp(previous, image, 1 + step_decay)
    return image


@torch.no_grad()
def descend_total_variation(image: Tensor, step: Tensor, *, steps: int, smoothing: float) -> Tensor:
    """Take normalised gradient steps on Σ√(|∇x|² + smoothing²).

    This is the TV stage of ASD-POCS (Sidky and Pan 2008).

    Args:
        image: Real images, (batch, channels, *space).
        step: The Euclidean length of each item's steps, (batch, 1, ..., 1).
        steps: The number of steps.
        smoothing: The gradient magnitude below which the penalty is quadratic, in image units.

    Returns:
        The last iterate, in the shape of `image`.
    """
    if can_use_cpu_kernels(image, step):
        from ddl_torch.solvers._kernels import tv_cpu  # Importing Numba is slow.

        return tv_cpu.descend_total_variation(image, step, steps, smoothing)
    gradient = Gradient(tuple(image.shape[1:]))
    for _ in range(steps):
        differences = gradient(image)
        tv_gradient = gradient.adjoint(
            differences * (differences.square().sum(1, True) + smoothing**2).rsqrt_()
        )
        gradient_norm = compute_norm(tv_gradient)
        image = image - torch.where(gradient_norm > 0, step / gradient_norm, 0) * tv_gradient
    return image
