"""Data terms in units where the operator has norm 1, so that weights carry across modalities."""

from functools import cached_property

import torch
from torch import Tensor

from ddl_torch.operators import Operator
from ddl_torch.solvers.cg import conjugate_gradient


class LeastSquares:
    """The data term ½||Ax - y||² / norm².

    Args:
        operator: The forward operator A.
        data: The measurements y, (batch, *operator.range_shape).
        norm: An upper bound on ||A||: one number, or one per item that broadcasts over the batch.
    """

    def __init__(self, operator: Operator, data: Tensor, norm: float | Tensor) -> None:
        self.operator, self.data, self.norm = operator, data, norm

    @cached_property
    def gain(self) -> float | Tensor:
        """The factor that scales AᴴA to a norm of about 1."""
        return self.norm**-2

    @property
    def precision(self) -> float | Tensor:
        """The weight of each sample, such that the term is ½Σ precision |Ax - y|²."""
        return self.norm**-2

    def apply_hessian(self, image: Tensor) -> Tensor:
        """Multiply an image by the Hessian of the term.

        Args:
            image: Images, (batch, *domain_shape).

        Returns:
            The product, in the same shape.
        """
        return self.normal(image)

    def normal(self, image: Tensor) -> Tensor:
        """Apply the normal operator, scaled to a norm of about 1.

        Args:
            image: Images x, (batch, *domain_shape).

        Returns:
            gain · AᴴAx, in the same shape.
        """
        return self.operator.normal(image) * self.gain

    @cached_property
    def back_projection(self) -> Tensor:
        """The scaled adjoint of the data, gain · Aᴴy, (batch, *domain_shape)."""
        return self.operator.adjoint(self.data) * self.gain

    def apply_prox(self, prior_mean: Tensor, weight: float | Tensor, *, steps: int) -> Tensor:
        """Minimise the term plus ½ weight ||x - prior_mean||² by CG: the data-consistency step.

        Args:
            prior_mean: The point at which the proximal operator is evaluated, (batch,
                *domain_shape).
            weight: A positive number, or one per item that broadcasts over the batch.
            steps: The number of CG iterations.

        Returns:
            The minimiser x, in the shape of `prior_mean`.
        """
        return conjugate_gradient(
            lambda image: self.normal(image) + weight * image,
            self.back_projection + weight * prior_mean,
            max_iterations=steps,
            initial_value=prior_mean,
            # Exact on the null space of A, which a few steps would never reach.
            gradient_initialiser=lambda gradient: gradient / weight,
        )

    def update_dual(
        self, dual: Tensor | None, image: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Take one dual step of PDHG, as `Term.update_dual` documents."""
        # Only Aᴴp is ever used, so track that: `normal` is cheaper than forward plus adjoint.
        gradient = step * (self.normal(image) - self.back_projection)
        dual = (gradient if dual is None else dual + gradient) * (1 + step).reciprocal()
        return dual, dual


class FilteredLeastSquares(LeastSquares):
    """The data term ½Σ(Ax - y)² / (variance norm²), with a preconditioning filter F.

    F acts along the last axis of the data and does not change the solution. Where it flattens the
    spectrum of AAᴴ, it saves most iterations.

    Args:
        operator: The forward operator A.
        data: The real measurements y, (batch, *operator.range_shape).
        norm: A number whose square bounds ||AᴴFA||, from `estimate_filtered_norm`.
        power: The non-negative frequency response of F, on `rfftfreq`.
        variance: The variance of each sample relative to a typical one, broadcastable to `data`.
    """

    def __init__(
        self, operator: Operator, data: Tensor, norm: float, power: Tensor, variance: Tensor
    ) -> None:
        super().__init__(operator, data, norm)
        self.power, self.variance = power, variance

    @cached_property
    def gain(self) -> float:
        """1 / ||A||², estimated separately because `norm` includes the filter."""
        return self.operator.norm(steps=5) ** -2

    @cached_property
    def precision(self) -> Tensor:
        return self.norm**-2 / self.variance

    def apply_hessian(self, image: Tensor) -> Tensor:
        return self.operator.adjoint(self.precision * self.operator(image))

    @cached_property
    def _max_variance(self) -> Tensor:
        return self.variance.amax(-1, keepdim=True)

    def apply_prox(self, prior_mean: Tensor, weight: float | Tensor, *, steps: int) -> Tensor:
        # The correction is Aᴴu with (AAᴴ + weight variance) u = y - A prior_mean,
        # a system that F preconditions.
        sqrt_power = self.power.sqrt()

        def apply_dual_system(whitened: Tensor) -> Tensor:
            dual = apply_filter(whitened, sqrt_power)
            projected = self.operator(self.operator.adjoint(dual)) * self.norm**-2
            return apply_filter(projected + weight * self.variance * dual, sqrt_power)

        residual = apply_filter(self.data - self.operator(prior_mean), sqrt_power) * self.norm**-2
        solution = conjugate_gradient(apply_dual_system, residual, max_iterations=steps)
        return prior_mean + self.operator.adjoint(apply_filter(solution, sqrt_power))

    def update_dual(
        self, dual: Tensor | None, image: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor]:
        dual = torch.zeros_like(self.data) if dual is None else dual
        gradient = (self.operator(image) - self.data) * self.norm**-2 - self.variance * dual
        # The variance and F have no common eigenbasis, so the prox uses the largest variance.
        step = step * self.power
        dual = dual + apply_filter(gradient, step / (1 + step * self._max_variance))
        return dual, self.operator.adjoint(dual)


def apply_filter(data: Tensor, response: Tensor) -> Tensor:
    """Filter real data along the last axis by circular convolution.

    Args:
        data: Real values, (..., n).
        response: The frequency response on `rfftfreq`, broadcastable to (..., n // 2 + 1).

    Returns:
        The filtered values, (..., n).
    """
    return torch.fft.irfft(torch.fft.rfft(data) * response, data.shape[-1])


class _FilteredOperator(Operator):
    def __init__(self, operator: Operator, response: Tensor) -> None:
        self.operator, self.response = operator, response
        self.domain_shape, self.range_shape = operator.domain_shape, operator.range_shape

    def _forward(self, x: Tensor) -> Tensor:
        return apply_filter(self.operator(x), self.response)

    def _adjoint(self, y: Tensor) -> Tensor:
        return self.operator.adjoint(apply_filter(y, self.response))


def estimate_filtered_norm(operator: Operator, power: Tensor) -> float:
    """Estimate the `norm` argument of `FilteredLeastSquares`.

    Args:
        operator: The forward operator A.
        power: The non-negative frequency response of the filter F, on `rfftfreq`.

    Returns:
        √||AᴴFA||, plus a margin of 5% because power iteration underestimates it.
    """
    return 1.05 * _FilteredOperator(operator, power.sqrt()).norm(steps=15)
