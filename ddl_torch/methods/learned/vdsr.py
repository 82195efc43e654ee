"""VDSR (Kim, Lee and Lee 2016), with a data-consistency step before and after the network."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method
from ddl_torch.networks import VdsrNet, apply_tiled
from ddl_torch.tasks import Measurement, Task

# Small enough that the data-consistency step reproduces the measured pixels almost exactly.
_PRIOR_WEIGHT = 1e-3


@dataclass(frozen=True)
class VdsrSettings:
    """The settings of `vdsr`.

    Attributes:
        depth: The number of convolutional layers.
        width: The channel count of the hidden layers.
        bias: Whether the convolutions have biases.
        detail_gain: The gain on the input's high-frequency detail; see `VdsrNet`.
        cg_steps: CG iterations that make the network's input and output consistent with the
            low-resolution image, so that it predicts only the lost frequencies. The paper has 0.
    """

    depth: int = 8
    width: int = 32
    bias: bool = False
    detail_gain: float = 30.0
    cg_steps: int = 6

    def __post_init__(self) -> None:
        if self.depth < 2 or self.width < 1 or min(self.detail_gain, self.cg_steps) < 0:
            raise InputError(
                "vdsr needs depth >= 2, width >= 1, detail_gain >= 0 and cg_steps >= 0; got "
                f"depth={self.depth}, width={self.width}, detail_gain={self.detail_gain}, "
                f"cg_steps={self.cg_steps}."
            )


class Vdsr(Method):
    """A deep residual network on the bicubic enlargement; one model serves several scales."""

    name = "vdsr"
    kind = "learned"
    families = ("sr",)
    Settings = VdsrSettings
    constructor_settings = ("depth", "width", "bias", "detail_gain")
    recipe = "vdsr"

    def __init__(
        self, settings: VdsrSettings | None = None, task: Task | None = None, **values: Any
    ) -> None:
        super().__init__(settings, task, **values)
        settings = self.settings
        self.network = VdsrNet(
            settings.depth, settings.width, bias=settings.bias, detail_gain=settings.detail_gain
        )

    def reconstruct(self, measurement: Measurement) -> Tensor:
        image = self._apply_data_consistency(measurement.reconstruct_direct(), measurement)
        image = apply_tiled(
            self.network, image, receptive_radius=self.network.receptive_radius, tile_size=256
        )
        return self._apply_data_consistency(image, measurement)

    def _apply_data_consistency(self, image: Tensor, measurement: Measurement) -> Tensor:
        if not self.settings.cg_steps:
            return image
        return measurement.data_term.apply_prox(image, _PRIOR_WEIGHT, steps=self.settings.cg_steps)
