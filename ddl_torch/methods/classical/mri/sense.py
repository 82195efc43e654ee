"""CG-SENSE (Pruessmann et al. 2001)."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.methods.base import Method
from ddl_torch.tasks import Measurement


@dataclass(frozen=True)
class SenseSettings:
    """The settings of `sense`.

    Attributes:
        weight: The Tikhonov weight, as a multiple of the effective sigma.
        steps: The number of CG iterations.
    """

    weight: float = 0.25
    steps: int = 30

    def __post_init__(self) -> None:
        require_positive(self, "weight", "steps")


class CgSense(Method):
    """CG-SENSE with a Tikhonov term that follows the noise."""

    name = "sense"
    families = ("mri",)
    Settings = SenseSettings

    def reconstruct(self, measurement: Measurement) -> Tensor:
        data_term = measurement.data_term
        zero = torch.zeros_like(data_term.back_projection)
        weight = self.settings.weight * measurement.effective_sigma
        return data_term.apply_prox(zero, weight, steps=self.settings.steps)

    def search_space(self) -> dict[str, list[Any]]:
        return {"weight": [0.125, 0.25, 0.5]}
