"""Networks that post-process the direct image in one pass, without a data-consistency step."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.methods.base import Method
from ddl_torch.methods.layout import (
    append_guide,
    apply_per_channel,
    apply_to_slices,
    channels_to_complex,
    complex_to_channels,
)
from ddl_torch.networks import ResNet, UNet
from ddl_torch.networks.denoisers import check_widths
from ddl_torch.tasks import Measurement, Task


@dataclass(frozen=True)
class UnetSettings:
    """The settings of `unet`.

    Attributes:
        widths: The channel count of each level.
        error: The expected error of the direct image, as a multiple of the effective sigma.
    """

    widths: list[int] = field(default_factory=lambda: [32, 48, 64, 96])
    error: float = 5.0

    def __post_init__(self) -> None:
        check_widths(self.widths)
        require_positive(self, "error")


class Unet(Method):
    """One pass of a U-Net over the direct image and any guide, with no data step.

    After Jin, McCann, Froustey and Unser 2017.
    """

    name = "unet"
    kind = "learned"
    Settings: ClassVar[type[Any]] = UnetSettings
    constructor_settings: ClassVar[tuple[str, ...]] = ("widths",)
    recipe = "unet"
    fits_data = False

    def __init__(
        self, settings: UnetSettings | None = None, task: Task | None = None, **values: Any
    ) -> None:
        super().__init__(settings, task, **values)
        assert task is not None
        self.guided = task.guided
        self.network = self._build_network(task.channels, int(task.guided))

    def _build_network(self, channels: int, guide_channels: int) -> UNet:
        return UNet(channels, self.settings.widths, guide_channels)

    def reconstruct(self, measurement: Measurement) -> Tensor:
        def denoise_channel(direct: Tensor) -> Tensor:
            planes, sigma = (
                complex_to_channels(direct),
                self.settings.error * measurement.effective_sigma,
            )
            planes = append_guide(planes, measurement) if self.guided else planes
            planes = apply_to_slices(self.network.denoise_tiled, planes, sigma)
            return channels_to_complex(
                planes.clamp(min=0) if measurement.non_negative else planes, direct
            )

        return apply_per_channel(
            denoise_channel, measurement.reconstruct_direct(), first_only=self.guided
        )


@dataclass(frozen=True)
class ResnetSettings:
    """The settings of `resnet`.

    Attributes:
        width: The channel count of the hidden layers.
        blocks: The number of residual blocks, of two convolutions each.
        error: The expected error of the direct image, as a multiple of the effective sigma.
    """

    width: int = 48
    blocks: int = 8
    error: float = 5.0

    def __post_init__(self) -> None:
        require_positive(self, "width", "blocks", "error")


class Resnet(Unet):
    """One pass of residual blocks over the direct image and any guide, with no data step."""

    name = "resnet"
    Settings = ResnetSettings
    constructor_settings = ("width", "blocks")

    def _build_network(self, channels: int, guide_channels: int) -> UNet:
        return ResNet(channels, self.settings.width, self.settings.blocks, guide_channels)
