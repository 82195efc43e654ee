"""Total-variation reconstruction."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.methods.base import Method
from ddl_torch.methods.defaults import TV_WEIGHTS
from ddl_torch.solvers.total_variation import denoise_total_variation, minimise_total_variation
from ddl_torch.tasks import Measurement

# Below this effective sigma, a growing fraction of the estimate is image detail and not noise.
_NOISY_SIGMA = 0.028


def compute_density_factor(measurement: Measurement) -> Tensor:
    """Compute the factor on a prior's default weight that accounts for the sampling density.

    Args:
        measurement: Data at unit scale.

    Returns:
        (batch, 1, 1, 1): `prior_scale` for noisy data, tending to 1 as the noise vanishes.
    """
    return measurement.prior_scale ** (measurement.effective_sigma / _NOISY_SIGMA).clamp(max=1)


def compute_default_weight(measurement: Measurement) -> Tensor:
    """Compute TV's default weight, (batch, 1, 1, 1), as a multiple of the effective sigma.

    Args:
        measurement: Data at unit scale.
    """
    return TV_WEIGHTS[measurement.family] * compute_density_factor(measurement)


@dataclass(frozen=True)
class TvSettings:
    """The settings of `tv`.

    Attributes:
        weight: The regularisation weight, as a multiple of the measurement's effective sigma. None
            takes `compute_default_weight`.
        steps: The number of iterations.
    """

    weight: float | None = None
    steps: int = 150

    def __post_init__(self) -> None:
        require_positive(self, "weight", "steps")


class TotalVariation(Method):
    """Least squares with isotropic total variation, non-negative for CT."""

    name = "tv"
    Settings = TvSettings

    def reconstruct(self, measurement: Measurement) -> Tensor:
        weight = (
            self.settings.weight or compute_default_weight(measurement)
        ) * measurement.effective_sigma
        if measurement.family == "denoise":
            return denoise_total_variation(measurement.data, weight, steps=self.settings.steps)
        return minimise_total_variation(
            measurement.data_term,
            measurement.reconstruct_direct(),
            weight,
            steps=self.settings.steps,
            non_negative=measurement.non_negative,
        )

    def search_space(self) -> dict[str, list[Any]]:
        return {"weight": [0.088, 0.125, 0.177, 0.25], "steps": [40, 150, 400]}
