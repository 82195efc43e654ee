"""Data terms for `solve_pdhg` that are a convex sum over the samples of Ax."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from ddl_torch._utils.tensors import square_magnitude
from ddl_torch.solvers.data_terms import FilteredLeastSquares, LeastSquares, apply_filter


class Likelihood(ABC):
    """The data term weight Σ φ(Ax, y) / norm², for a convex function φ that subclasses define.

    It is split as z = Ax, so that a filter preconditions the constraint for any φ.

    Args:
        model: The least-squares term that provides A, y, the norm and any filter.
        weight: One number, or one per item or per sample.
    """

    # The step size of z, relative to that of the image.
    relative_step = 1.0

    def __init__(self, model: LeastSquares, weight: float | Tensor) -> None:
        self.model, self.weight = model, weight

    @abstractmethod
    def apply_prox(self, values: Tensor, step: Tensor, previous: Tensor) -> Tensor:
        """Minimise step φ(z, y) + ½|z - values|² over z, sample by sample.

        Args:
            values: The point at which the proximal operator is evaluated, in the shape of y.
            step: Positive step sizes, broadcastable to `values`.
            previous: The previous z, from which to iterate if there is no closed form.

        Returns:
            The minimiser z, in the shape of `values`.
        """

    def update_dual(
        self, state: tuple[Tensor, ...] | None, image: Tensor, step: Tensor
    ) -> tuple[tuple[Tensor, ...], Tensor]:
        """Take one PDHG step in z and in the dual, as `Term.update_dual` documents."""
        model, projected = self.model, self.model.operator(image)
        z, extrapolated, dual = state or (projected, projected, 0)
        # The dual step is reduced, because z is a primal variable too.
        dual_increment = 2 * step / (2 + self.relative_step) * (projected - extrapolated)
        if isinstance(model, FilteredLeastSquares):
            dual_increment = apply_filter(dual_increment, model.power)
        dual, z_step = dual + dual_increment, 0.5 * self.relative_step / step
        next_z = self.apply_prox(z + z_step * dual, z_step * self.weight, z)
        return (next_z, 2 * next_z - z, dual), model.operator.adjoint(dual * model.norm**-2)


class AbsoluteError(Likelihood):
    """The likelihood of impulsive noise, φ = |Ax - y|."""

    def apply_prox(self, values: Tensor, step: Tensor, previous: Tensor) -> Tensor:
        error = values - self.model.data
        return values - error * (square_magnitude(error) / step.square()).clamp(min=1).rsqrt()


class SquaredError(Likelihood):
    """The Gaussian likelihood φ = ½|Ax - y|², for a weight that varies between samples."""

    def apply_prox(self, values: Tensor, step: Tensor, previous: Tensor) -> Tensor:
        return (values + step * self.model.data) / (1 + step)


class EmissionCounts(Likelihood):
    """The Poisson likelihood φ = Ax - y ln Ax, for counts y of mean Ax in any unit."""

    def apply_prox(self, values: Tensor, step: Tensor, previous: Tensor) -> Tensor:
        half_difference, product = (values - step) / 2, step * self.model.data
        root = (half_difference.square() + product).sqrt()
        # The two forms are equal, and each avoids cancellation on its side.
        return torch.where(
            half_difference < 0, product / (root - half_difference), root + half_difference
        )


class TransmissionCounts(Likelihood):
    """The Poisson likelihood of transmitted photons, φ = photons exp(-unit Ax) + counts unit Ax.

    Args:
        model: The least-squares term that provides A, the log-transformed data and the norm.
        weight: One number, or one per item or per sample.
        counts: The detected photon counts, in the shape of the data.
        photons: The incident photon count per ray.
        unit: The factor that converts the data to dimensionless line integrals.
    """

    def __init__(
        self, model: LeastSquares, weight: Tensor, counts: Tensor, photons: float, unit: Tensor
    ) -> None:
        super().__init__(model, weight)
        self.counts, self.photons, self.unit = counts, photons, unit

    def apply_prox(self, values: Tensor, step: Tensor, previous: Tensor) -> Tensor:
        target, step = self.unit * values, step * self.unit.square()
        scaled_counts, scaled_photons = step * self.counts, step * self.photons

        def take_newton_step(integral: Tensor) -> Tensor:
            expected = scaled_photons * torch.exp(-integral.clamp(min=-10))
            return integral - (integral - target + scaled_counts - expected) / (1 + expected)

        # The equation is concave, so every Newton step ends below its root. A step from the
        # measured value needs no exponential, and is used if it is closer than one from `previous`.
        data_estimate = (target + scaled_counts * self.unit * self.model.data) / (1 + scaled_counts)
        return (
            take_newton_step(take_newton_step(self.unit * previous).maximum(data_estimate))
            / self.unit
        )
