"""GRAPPA (Griswold et al. 2002)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.methods.classical.mri import kspace_interpolation as kernels
from ddl_torch.methods.classical.mri.coil_by_coil import CoilByCoil
from ddl_torch.operators import centred_ifft


@dataclass(frozen=True)
class GrappaSettings:
    """The settings of `grappa`.

    Attributes:
        kernel: The minimum side of the window. It grows to span wider gaps between lines.
        weight: The Tikhonov weight on the kernels, as a multiple of the noise variance.
        balance: 0 is plain least squares; at 1, all calibration windows have equal weight.
    """

    kernel: int = 5
    weight: float = 150.0
    balance: float = 0.75

    def __post_init__(self) -> None:
        require_positive(self, "weight")
        kernels.require_odd_kernel(self.kernel)


class Grappa(CoilByCoil):
    """GRAPPA: each coil's missing samples from their neighbours in all coils."""

    name = "grappa"
    Settings = GrappaSettings

    def reconstruct_coil_images(
        self, kspace: Tensor, sampled: Tensor, calibration: Tensor, variance: float
    ) -> Tensor:
        settings = self.settings
        window = kernels.select_window(kspace, (settings.kernel, settings.kernel), calibration)
        damping = settings.weight * variance
        filled = kernels.interpolate_kspace(
            kspace, sampled, calibration, window, damping=damping, balance=settings.balance
        )
        return centred_ifft(filled)

    def search_space(self) -> dict[str, list[Any]]:
        return {"weight": [50.0, 150.0, 450.0], "kernel": [5, 7]}
