"""MoDL (Aggarwal, Mani and Jacob 2019)."""

from dataclasses import dataclass, field
from typing import Any, Literal

from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method
from ddl_torch.methods.dictionary.modality_translation import BaseCt
from ddl_torch.methods.learned.postprocessing import Unet
from ddl_torch.methods.unrolled import Unrolled, UnrolledSettings
from ddl_torch.networks import PlainCnn, UNet
from ddl_torch.networks.denoisers import check_widths
from ddl_torch.tasks import Task


@dataclass(frozen=True)
class ModlSettings(UnrolledSettings):
    """The settings of `modl`.

    Attributes:
        denoiser: `unet`; the paper's `cnn`, for which all iterations share λ, as in the paper; or
            `real_unet`, which denoises the real and imaginary parts separately, and can start from
            the weights of a `unet` that was trained to denoise.
        widths: The channel count of each U-Net level, or of each layer of `cnn`.
    """

    denoiser: Literal["unet", "real_unet", "cnn"] = "unet"
    widths: list[int] = field(default_factory=lambda: [32, 48, 64])

    def __post_init__(self) -> None:
        super().__post_init__()
        check_widths(self.widths)
        if self.guided and self.denoiser != "unet":
            raise InputError("guided=true needs denoiser=unet.")


class Modl(Unrolled):
    """One denoiser, shared over rounds of conjugate-gradient data consistency."""

    name = "modl"
    kind = "learned"
    families = ("ct", "mri", "denoise", "deblur", "inpaint", "generic")
    Settings = ModlSettings
    GuideTranslator = BaseCt
    constructor_settings = (*Unrolled.constructor_settings, "denoiser", "widths")
    recipe = "modl"

    def __init__(
        self, settings: ModlSettings | None = None, task: Task | None = None, **values: Any
    ) -> None:
        super().__init__(settings, task, **values)
        assert task is not None
        architecture = (
            1 if self.settings.denoiser == "real_unet" else task.channels,
            self.settings.widths,
        )
        self.denoiser = (
            UNet(*architecture, self.guide_channels) if self.uses_sigma else PlainCnn(*architecture)
        )

    @property
    def uses_sigma(self) -> bool:
        return self.settings.denoiser != "cnn"

    def prior(self, planes: Tensor, sigma: Tensor, iteration: int) -> Tensor:
        if isinstance(self.denoiser, PlainCnn):  # Its normalisation is global, so it is not tiled.
            return self.denoiser(planes, sigma)
        if self.settings.denoiser == "real_unet":
            return self.denoiser.denoise_per_channel(planes, sigma)
        return self.denoiser.denoise_tiled(planes, sigma)

    def load_weights_from(self, source: Method) -> None:
        """Initialise the weights from another method.

        Args:
            source: A `modl` of the same architecture, or a `unet` whose network fits the denoiser.
        """
        if isinstance(source, Unet):
            self.denoiser.load_state_dict(source.network.state_dict())
        else:
            super().load_weights_from(source)
