"""l1-ESPIRiT (Uecker et al. 2014)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method
from ddl_torch.solvers.wavelet_shrinkage import minimise_wavelet_norm
from ddl_torch.tasks import Measurement, MriMeasurement

_KSPACE_MARGIN = 6
_ALIASING_SIGMA = 0.008  # Below this effective sigma, aliasing determines the threshold.


@dataclass(frozen=True)
class L1EspiritSettings:
    """The settings of `l1_espirit`.

    Attributes:
        weight: The shrinkage threshold, as a multiple of the squared effective sigma.
        steps: The number of iterations.
        levels: The number of wavelet decomposition levels.
    """

    weight: float = 12.0
    steps: int = 60
    levels: int = 3

    def __post_init__(self) -> None:
        require_positive(self, "weight", "steps")
        if not 1 <= self.levels <= 6:
            raise InputError(f"levels={self.levels} must be from 1 to 6.")


class L1Espirit(Method):
    """ESPIRiT maps with l1-wavelet regularisation and cycle spinning."""

    name = "l1_espirit"
    families = ("mri",)
    Settings = L1EspiritSettings

    def reconstruct(self, measurement: Measurement) -> Tensor:
        assert isinstance(measurement, MriMeasurement)
        settings, padded = self.settings, measurement.pad_kspace(_KSPACE_MARGIN)
        image = minimise_wavelet_norm(
            padded.data_term,
            padded.reconstruct_direct(),
            settings.weight
            * padded.effective_sigma
            * padded.effective_sigma.clamp(min=_ALIASING_SIGMA),
            levels=settings.levels,
            steps=settings.steps,
        )
        return measurement.crop_solution(image, padded)

    def search_space(self) -> dict[str, list[Any]]:
        return {"weight": [8.5, 12.0, 17.0], "steps": [60, 150]}
