"""MAP reconstruction with any data term and any prior."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method
from ddl_torch.methods.classical.noise_models import NoiseModel, build_data_term
from ddl_torch.methods.classical.tv import compute_default_weight
from ddl_torch.methods.defaults import MAP_PRIOR_FACTORS, select_row
from ddl_torch.operators.filter_bank import (
    FilterBank,
    create_cosine_filters,
    create_wavelet_filters,
)
from ddl_torch.solvers import regularisers, solve_pdhg
from ddl_torch.solvers.pdhg import Prior
from ddl_torch.tasks import Measurement

PriorName = Literal["tikhonov", "tv", "tgv", "wavelet", "dictionary"]
# The typical height of an edge, as a fraction of the image's range.
_TYPICAL_EDGE_HEIGHT = 0.1


@dataclass(frozen=True)
class MapSettings:
    """The settings of `map`.

    Attributes:
        data: The noise model. None is `weighted` for CT with a photon count, else `gaussian`.
        prior: The regulariser.
        strength: The prior's weight, as a multiple of the default for this prior and measurement.
        steps: The number of PDHG iterations.
        ratio: TGV's second-order weight divided by its first-order weight.
        wavelet: The filters of the `wavelet` prior.
        levels: The number of decomposition levels of the `wavelet` prior.
        patch: The side in pixels of the cosine atoms of the `dictionary` prior.
    """

    data: NoiseModel | None = None
    prior: PriorName = "tv"
    strength: float = 1.0
    steps: int = 150
    ratio: float = 1.0
    wavelet: Literal["haar", "db2"] = "db2"
    levels: int = 2
    patch: int = 3

    def __post_init__(self) -> None:
        require_positive(self, "strength", "steps", "ratio")
        if not 1 <= self.levels <= 6:
            raise InputError(f"levels={self.levels} must be from 1 to 6.")
        if not 2 <= self.patch <= 8:
            raise InputError(f"patch={self.patch} must be from 2 to 8.")


class MaximumAPosteriori(Method):
    """Any data term (Gaussian, l1, Poisson) with any prior (Tikhonov, TV, TGV, sparsity)."""

    name = "map"
    Settings: ClassVar[type[Any]] = MapSettings

    def reconstruct(self, measurement: Measurement) -> Tensor:
        settings = self.settings
        term = build_data_term(measurement, settings.data)
        factor = select_row(MAP_PRIOR_FACTORS, measurement.family)[settings.prior]
        weight = (
            settings.strength
            * factor
            * compute_default_weight(measurement)
            * measurement.effective_sigma
        )
        return solve_pdhg(
            term,
            self._build_prior(weight, measurement.operator.domain_shape),
            measurement.reconstruct_direct(),
            steps=settings.steps,
            non_negative=measurement.non_negative,
        )

    def search_space(self) -> dict[str, list[Any]]:
        return {"strength": [0.707, 1.0, 1.41], "steps": [150, 400]}

    def _build_prior(self, weight: Tensor, shape: tuple[int, ...]) -> Prior:
        settings = self.settings
        if settings.prior == "tikhonov":
            return regularisers.Tikhonov(weight, _TYPICAL_EDGE_HEIGHT)
        if settings.prior == "tv":
            return regularisers.TotalVariation(weight)
        if settings.prior == "tgv":
            return regularisers.GeneralisedVariation(weight, settings.ratio)
        if settings.prior == "wavelet":
            bank = FilterBank(shape, create_wavelet_filters(settings.wavelet), settings.levels)
        else:
            bank = FilterBank(shape, create_cosine_filters(settings.patch))
        return regularisers.Sparsity(weight, bank, 0.25**bank.band_levels)


@dataclass(frozen=True)
class TgvSettings(MapSettings):
    """The settings of `tgv`: those of `map`, with the prior fixed."""

    prior: Literal["tgv"] = "tgv"


class GeneralisedVariation(MaximumAPosteriori):
    """Second-order total generalised variation, which keeps ramps where TV makes steps."""

    name = "tgv"
    Settings = TgvSettings
