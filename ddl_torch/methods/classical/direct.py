"""Non-iterative reconstructions."""

from dataclasses import dataclass
from typing import Any, get_args

from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.methods.base import Method
from ddl_torch.tasks import CtMeasurement, Measurement, MriMeasurement
from ddl_torch.tasks.ct.fourier_inversion import fourier_inversion
from ddl_torch.tasks.fbp import FilterWindow, filtered_back_projection


class Bicubic(Method):
    """MATLAB's bicubic enlargement."""

    name = "bicubic"
    families = ("sr",)

    def reconstruct(self, measurement: Measurement) -> Tensor:
        return measurement.reconstruct_direct()


class Unrestored(Method):
    """The image as it is, with any holes filled smoothly."""

    name = "unrestored"
    families = ("denoise", "deblur", "inpaint")

    def reconstruct(self, measurement: Measurement) -> Tensor:
        return measurement.reconstruct_direct()


@dataclass(frozen=True)
class FbpSettings:
    """The settings of `fbp` and `fourier`.

    Attributes:
        window: The apodisation window of the ramp filter.
        cutoff: The window's cut-off, as a fraction of the Nyquist frequency.
    """

    window: FilterWindow = "shepp_logan"
    cutoff: float = 1.0

    def __post_init__(self) -> None:
        require_positive(self, "cutoff")


class Fbp(Method):
    """Filtered back-projection, which for a cone beam is FDK."""

    name = "fbp"
    families = ("ct",)
    Settings = FbpSettings
    fits_data = False
    invert_sinogram = staticmethod(filtered_back_projection)

    def reconstruct(self, measurement: Measurement) -> Tensor:
        assert isinstance(measurement, CtMeasurement)
        window, cutoff = self.settings.window, self.settings.cutoff
        geometry = measurement.operator.geometry
        return self.invert_sinogram(measurement.data, geometry, window=window, cutoff=cutoff)

    def search_space(self) -> dict[str, list[Any]]:
        return {"window": list(get_args(FilterWindow)), "cutoff": [0.49, 0.7, 1.0]}


class FourierInversion(Fbp):
    """Direct Fourier inversion of parallel projections, by gridding."""

    name = "fourier"
    invert_sinogram = staticmethod(fourier_inversion)


class ZeroFilled(Method):
    """Root-sum-of-squares of the coils' inverse transforms."""

    name = "zero_filled"
    families = ("mri",)
    needs_coil_maps = False

    def reconstruct(self, measurement: Measurement) -> Tensor:
        assert isinstance(measurement, MriMeasurement)
        return measurement.compute_zero_filled_rss()
