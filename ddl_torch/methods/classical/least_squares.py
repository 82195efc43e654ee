"""Landweber, steepest descent and CG on least squares, and Newton's method on smoothed TV."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch._utils.tensors import sum_per_item
from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method
from ddl_torch.methods.classical.tv import compute_default_weight
from ddl_torch.methods.defaults import DISCREPANCIES
from ddl_torch.solvers import conjugate_least_squares, gradient_descent, landweber, newton
from ddl_torch.tasks import Measurement

# The curvature of the penalty on negative values, against a data term of norm 1.
_BARRIER_WEIGHT = 1.0


@dataclass(frozen=True)
class DescentSettings:
    """The settings of `landweber` and `gradient_descent`.

    Attributes:
        steps: The maximum number of iterations.
        discrepancy: An item stops once its residual is this multiple of the noise. 0 disables early
            stopping, and None takes the family's default.
    """

    steps: int = 200
    discrepancy: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "steps")
        if not (self.discrepancy or 0) >= 0:
            raise InputError(f"discrepancy={self.discrepancy} must not be negative.")


@dataclass(frozen=True)
class CgSettings(DescentSettings):
    """The settings of `cg`: those of `DescentSettings`, with fewer steps."""

    steps: int = 30


class _EarlyStoppedDescent(Method):
    """Least squares, regularised only by early stopping (the discrepancy principle)."""

    Settings: ClassVar[type[Any]] = DescentSettings

    def reconstruct(self, measurement: Measurement) -> Tensor:
        discrepancy = self.settings.discrepancy
        if discrepancy is None:
            discrepancy = DISCREPANCIES[measurement.family]
        # Samples that were not measured are zeros.
        tolerance = discrepancy * measurement.noise * sum_per_item(measurement.data != 0).sqrt()
        if measurement.family == "ct":  # FBP has already amplified the noise
            initial_value = measurement.data.new_zeros(
                len(tolerance), *measurement.operator.domain_shape
            )
        else:
            initial_value = measurement.reconstruct_direct()
        image = self._run_descent(
            measurement, initial_value, steps=self.settings.steps, tolerance=tolerance
        )
        return image.clamp(min=0) if measurement.non_negative else image

    def _run_descent(
        self, measurement: Measurement, initial_value: Tensor, **stopping_criteria: Any
    ) -> Tensor:
        raise NotImplementedError

    def search_space(self) -> dict[str, list[Any]]:
        default_steps = self.Settings().steps
        return {
            "discrepancy": [0.7, 0.85, 1.0],
            "steps": [default_steps // 3, default_steps, 3 * default_steps],
        }


class Landweber(_EarlyStoppedDescent):
    """Gradient steps of a fixed size on least squares, non-negative for CT."""

    name = "landweber"

    def _run_descent(
        self, measurement: Measurement, initial_value: Tensor, **stopping_criteria: Any
    ) -> Tensor:
        return landweber(
            measurement.operator,
            measurement.data,
            initial_value,
            step_size=1.5 * measurement.data_term.gain,
            non_negative=measurement.non_negative,
            **stopping_criteria,
        )


class GradientDescent(_EarlyStoppedDescent):
    """Steepest descent on least squares, with an exact line search."""

    name = "gradient_descent"

    def _run_descent(
        self, measurement: Measurement, initial_value: Tensor, **stopping_criteria: Any
    ) -> Tensor:
        return gradient_descent(
            measurement.operator, measurement.data, initial_value, **stopping_criteria
        )


class ConjugateGradient(_EarlyStoppedDescent):
    """Conjugate gradients on least squares, stopped at the noise."""

    name = "cg"
    Settings = CgSettings

    def _run_descent(
        self, measurement: Measurement, initial_value: Tensor, **stopping_criteria: Any
    ) -> Tensor:
        return conjugate_least_squares(
            measurement.operator, measurement.data, initial_value, **stopping_criteria
        )


@dataclass(frozen=True)
class NewtonSettings:
    """The settings of `newton`.

    Attributes:
        weight: As for `tv`.
        smoothing: Differences below this fraction of the image's range are penalised quadratically.
        steps: The number of Newton steps.
        cg_steps: The number of CG iterations per Newton step.
    """

    weight: float | None = None
    smoothing: float = 0.003
    steps: int = 10
    cg_steps: int = 20

    def __post_init__(self) -> None:
        require_positive(self, "weight", "smoothing", "steps", "cg_steps")


class Newton(Method):
    """Matrix-free Newton steps on least squares with smoothed total variation."""

    name = "newton"
    Settings = NewtonSettings

    def reconstruct(self, measurement: Measurement) -> Tensor:
        settings = self.settings
        image = newton(
            measurement.data_term,
            measurement.reconstruct_direct(),
            (settings.weight or compute_default_weight(measurement)) * measurement.effective_sigma,
            smoothing=settings.smoothing,
            steps=settings.steps,
            cg_steps=settings.cg_steps,
            barrier=_BARRIER_WEIGHT * measurement.non_negative,
        )
        return image.clamp(min=0) if measurement.non_negative else image

    def search_space(self) -> dict[str, list[Any]]:
        return {"weight": [0.088, 0.177, 0.354], "smoothing": [0.001, 0.003, 0.01]}
