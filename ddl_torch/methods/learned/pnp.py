"""Plug-and-play ADMM (Venkatakrishnan, Bouman and Wohlberg 2013)."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method, Solution
from ddl_torch.methods.checkpoint import (
    compute_file_digest,
    find_checkpoint_file,
    read_checkpoint,
    restore_method,
)
from ddl_torch.methods.defaults import PNP_LOOPS
from ddl_torch.methods.learned.postprocessing import Unet
from ddl_torch.methods.unrolled.assembly import build_untrained_loop, run_loop
from ddl_torch.methods.unrolled.initialisation import build_warm_start_solver
from ddl_torch.methods.unrolled.prior import PlanarPrior
from ddl_torch.methods.unrolled.settings import LoopOverrides
from ddl_torch.networks import UNet
from ddl_torch.networks.denoisers import check_widths
from ddl_torch.tasks import Measurement, Task

_DIGEST_PREFIX = "sha256:"


@dataclass(frozen=True)
class PnpSettings(LoopOverrides):
    """The settings of `pnp`.

    Attributes:
        denoiser: A checkpoint of `unet` on the task denoise. Once its weights are copied, this
            holds its digest.
        widths: The channel count of each U-Net level, copied from that checkpoint.
        strength: A factor on the sigma that is passed to the denoiser.
    """

    denoiser: str = "denoise-unet"
    widths: list[int] = field(default_factory=lambda: [32, 48, 64])
    strength: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_widths(self.widths)
        require_positive(self, "strength")


class PlugAndPlay(Method):
    """A pre-trained denoiser inside ADMM, for any operator."""

    name = "pnp"
    kind = "learned"
    Settings = PnpSettings
    constructor_settings = ("denoiser", "widths")

    def __init__(
        self, settings: PnpSettings | None = None, task: Task | None = None, **values: Any
    ) -> None:
        super().__init__(settings, task, **values)
        if self.settings.denoiser.startswith(_DIGEST_PREFIX):
            self.denoiser = UNet(1, self.settings.widths)
        else:
            self._copy_denoiser(self.settings.denoiser)
        self.requires_grad_(False)

    @torch.no_grad()
    def reconstruct(self, measurement: Measurement) -> Solution:
        settings = self.settings.build_loop_settings(PNP_LOOPS[measurement.family])
        prior = PlanarPrior(self._denoise, spin=settings.spin)
        return run_loop(build_untrained_loop(settings, prior, measurement), settings, measurement)

    def build_warm_start_method(self, family: str) -> Method | None:
        return build_warm_start_solver(self.settings.build_loop_settings(PNP_LOOPS[family]))

    def search_space(self) -> dict[str, list[Any]]:
        return {"strength": [0.707, 1.0, 1.41]}

    def _denoise(self, planes: Tensor, sigma: Tensor, iteration: int) -> Tensor:
        return self.denoiser.denoise_per_channel(planes, self.settings.strength * sigma)

    def _copy_denoiser(self, model: str) -> None:
        path, source = find_checkpoint_file(model), None
        if path and (contents := read_checkpoint(path))["method"]["name"] == Unet.name:
            source = restore_method(Unet, contents, path, {}, limit_allocation=True)
        if not (path and source and source.task and source.task.family == "denoise"):
            raise InputError(f"denoiser={model} must be a checkpoint of unet on the task denoise.")
        self.denoiser = source.network
        digest = _DIGEST_PREFIX + compute_file_digest(path)
        self.settings = replace(self.settings, denoiser=digest, widths=source.settings.widths)
        pretraining = f"a denoiser of {source.provenance.steps} steps"
        self.provenance = replace(source.provenance, steps=0, pretraining=pretraining)
