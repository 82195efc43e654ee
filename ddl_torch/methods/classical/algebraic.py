"""ART and SART, alone or alternating with descent on total variation."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch._utils.tensors import compute_norm
from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method
from ddl_torch.solvers.algebraic import RowActionUpdate
from ddl_torch.solvers.total_variation import descend_total_variation
from ddl_torch.tasks import CtMeasurement, Measurement


@dataclass(frozen=True)
class AlgebraicSettings:
    """The settings of `art` and `sart`.

    Attributes:
        steps: The number of passes over the data.
        relaxation: The fraction of each correction that is applied. None lowers it as the noise
            grows. With a photon count, it is divided by each ray's relative variance above 1.
    """

    steps: int = 15
    relaxation: float | None = None

    def __post_init__(self) -> None:
        require_positive(self, "steps", "relaxation")
        if (self.relaxation or 0) >= 2:
            raise InputError(f"relaxation={self.relaxation} must be below 2, or passes diverge.")


@dataclass(frozen=True)
class AlgebraicTvSettings(AlgebraicSettings):
    """The settings of `art_tv` and `sart_tv`.

    Attributes:
        tv_steps: The number of TV descent steps after each pass.
        tv_step: Their length, as a fraction of the norm of the pass's update.
        smoothing: Differences below this fraction of the image's range are penalised quadratically.
        momentum: The fraction of each iteration's change that is extrapolated before the next.
    """

    steps: int = 50
    tv_steps: int = 20
    tv_step: float = 0.055
    smoothing: float = 0.003
    momentum: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "tv_steps", "tv_step", "smoothing")
        if not 0 <= self.momentum < 1:
            raise InputError(f"momentum={self.momentum} must be in [0, 1).")


class Sart(Method):
    """Simultaneous algebraic reconstruction, view by view."""

    name = "sart"
    families = ("ct",)
    Settings: ClassVar[type[Any]] = AlgebraicSettings
    simultaneous: ClassVar[bool] = True
    # The sigma² · views / size up to which a relaxation of 1 does best on validation subjects.
    noise_tolerance: ClassVar[float] = 2e-4

    def reconstruct(self, measurement: Measurement) -> Tensor:
        data, shape = measurement.data, measurement.operator.domain_shape
        return self.refine_image(measurement, data.new_zeros(len(data), *shape))

    @torch.no_grad()
    def refine_image(self, measurement: Measurement, image: Tensor) -> Tensor:
        """Run `settings.steps` passes from an initial image, and return the result.

        Args:
            measurement: A `CtMeasurement` at unit scale.
            image: The initial value, (batch, *operator.domain_shape). It is not modified.
        """
        assert isinstance(measurement, CtMeasurement)
        relaxation = self.settings.relaxation or self._compute_default_relaxation(measurement)
        relaxation = relaxation / measurement.variance.clamp(min=1)
        operator, data = measurement.operator, measurement.data
        return self._run_passes(
            RowActionUpdate(operator, data, relaxation, simultaneous=self.simultaneous), image
        )

    def search_space(self) -> dict[str, list[Any]]:
        return {"relaxation": [None, 0.03, 0.1, 0.3, 1.0, 1.7], "steps": [3, 7, 15, 30, 60]}

    def _run_passes(self, update: RowActionUpdate, image: Tensor) -> Tensor:
        for _ in range(self.settings.steps):
            image = update(image)
        return image

    def _compute_default_relaxation(self, measurement: CtMeasurement) -> Tensor:
        geometry = measurement.operator.geometry
        noise_power = (
            measurement.effective_sigma.square() * len(geometry.angles) / max(geometry.size)
        )
        return (self.noise_tolerance / noise_power).clamp(max=1.5 if self.simultaneous else 1.0)


class SartTv(Sart):
    """SART with descent on total variation after each pass."""

    name = "sart_tv"
    Settings = AlgebraicTvSettings
    noise_tolerance = 5e-4

    def search_space(self) -> dict[str, list[Any]]:
        # The result is most sensitive where the TV steps sum to the norm of the pass's update.
        balanced_step = 1 / self.settings.tv_steps
        return super().search_space() | {
            "tv_step": [round(balanced_step * x, 4) for x in (0.9, 1.0, 1.1, 1.4)],
            "steps": [50, 150],
            "momentum": [0, 0.5, 0.8],
        }

    def _run_passes(self, update: RowActionUpdate, image: Tensor) -> Tensor:
        settings, previous = self.settings, image
        for _ in range(settings.steps):
            extrapolated = torch.lerp(previous, image, 1 + settings.momentum)
            previous, updated = image, update(extrapolated)
            step_size = settings.tv_step * compute_norm(updated - extrapolated)
            image = descend_total_variation(
                updated, step_size, steps=settings.tv_steps, smoothing=settings.smoothing
            )
        return image.clamp(min=0)


class Art(Sart):
    """Algebraic reconstruction, ray by ray."""

    name = "art"
    simultaneous = False


class ArtTv(SartTv):
    """ART with descent on total variation after each pass."""

    name = "art_tv"
    simultaneous = False
