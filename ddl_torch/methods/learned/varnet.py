"""The end-to-end variational network (Sriram et al. 2020)."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ddl_torch._utils.settings import require_positive
from ddl_torch._utils.tensors import square_magnitude
from ddl_torch.methods.base import Method
from ddl_torch.methods.layout import channels_to_complex, complex_to_channels
from ddl_torch.networks import UNet
from ddl_torch.networks.denoisers import check_widths
from ddl_torch.operators import Sense, centred_fft, centred_ifft, resize_periodic
from ddl_torch.tasks import Measurement, MriMeasurement, Task
from ddl_torch.tasks.measurement import replace_zeros_with_one
from ddl_torch.tasks.mri.calibration import compute_low_resolution_images
from ddl_torch.tasks.mri.coils import normalise_sensitivity_maps

_MAP_SIGMA = 0.05  # The sigma passed to the map network, which scales its corrections.
_MAX_MAP_LENGTH = 64


@dataclass(frozen=True)
class VarnetSettings:
    """The settings of `varnet`.

    Attributes:
        cascades: The number of unrolled iterations, each with a separate U-Net.
        widths: The channel count of each level of a cascade's U-Net.
        map_widths: The same for the U-Net that estimates the sensitivity maps.
        error: The expected size of a cascade's correction, as a multiple of the effective sigma.
    """

    cascades: int = 8
    widths: list[int] = field(default_factory=lambda: [18, 36, 72])
    map_widths: list[int] = field(default_factory=lambda: [8, 16])
    error: float = 2.0

    def __post_init__(self) -> None:
        require_positive(self, "cascades", "error")
        check_widths(self.widths)
        check_widths(self.map_widths)


class Varnet(Method):
    """Cascades of a gradient step on the data and a U-Net, with coil maps from another U-Net."""

    name = "varnet"
    kind = "learned"
    families = ("mri",)
    Settings = VarnetSettings
    constructor_settings = ("cascades", "widths", "map_widths")
    recipe = "varnet"
    needs_coil_maps = False

    def __init__(
        self, settings: VarnetSettings | None = None, task: Task | None = None, **values: Any
    ) -> None:
        super().__init__(settings, task, **values)
        settings = self.settings
        self.map_network = UNet(2, settings.map_widths)
        self.cascades = nn.ModuleList(UNet(2, settings.widths) for _ in range(settings.cascades))
        self.log_steps = nn.Parameter(torch.zeros(settings.cascades))

    def reconstruct(self, measurement: Measurement) -> Tensor:
        assert isinstance(measurement, MriMeasurement)
        mask, sigma = measurement.operator.mask, self.settings.error * measurement.effective_sigma
        sense, kspace = Sense(self._estimate_maps(measurement), mask), measurement.data
        for network, log_step in zip(self.cascades, self.log_steps, strict=True):
            image = sense.combine_coils(centred_ifft(kspace))
            correction = (
                channels_to_complex(network(complex_to_channels(image), sigma), image) - image
            )
            kspace = kspace + centred_fft(sense.expand_coils(correction))
            kspace = kspace - log_step.exp() * mask * (kspace - measurement.data)
        coil_images = centred_ifft(kspace)
        explained = sense.expand_coils(sense.combine_coils(coil_images))
        # The component outside the maps is mostly noise, but also holds any aliased signal.
        unexplained = coil_images - explained
        noise_power = (
            2
            * (unexplained.shape[1] - 1)
            * measurement.sampled_fraction
            * measurement.noise.square()
        )
        signal_fraction = 1 - noise_power / replace_zeros_with_one(
            square_magnitude(unexplained).sum(1, keepdim=True).detach()
        )
        return measurement.combine_coil_images(
            explained + signal_fraction.clamp(min=0).sqrt() * unexplained
        )

    def _estimate_maps(self, measurement: MriMeasurement) -> Tensor:
        size = tuple(measurement.data.shape[2:])
        map_size = tuple(min(_MAX_MAP_LENGTH, length) for length in size)
        blurred = [
            compute_low_resolution_images(acs_region, map_size)
            for acs_region in measurement.extract_acs_regions()
        ]
        initial_maps = normalise_sensitivity_maps(torch.stack(blurred)).flatten(0, 1)[:, None]
        planes = self.map_network(
            complex_to_channels(initial_maps), initial_maps.real.new_tensor(_MAP_SIGMA)
        )
        maps = channels_to_complex(planes, initial_maps).view(len(blurred), -1, *map_size)
        return normalise_sensitivity_maps(resize_periodic(maps, size))
