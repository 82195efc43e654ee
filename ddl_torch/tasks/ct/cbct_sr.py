"""Super-resolution of cone-beam CT (CBCT), and simulation of CBCT volumes from CT."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.operators import ConeBeam, Projector, crop_or_pad
from ddl_torch.tasks.base import Seed, create_generator, crop_scored_region, pad_to_square
from ddl_torch.tasks.ct.simulation import LowDoseCt, add_poisson_noise
from ddl_torch.tasks.fbp import FilterWindow, filtered_back_projection
from ddl_torch.tasks.image.sr import SuperResolution, require_scale
from ddl_torch.tasks.measurement import Example

# The height that one orbit covers, in image widths: a cone half-angle of 10°.
_MAX_ORBIT_HEIGHT = 0.7
# Rays to the end slices' corners extend this fraction of the orbit's slices beyond either end.
_OVERSCAN_FRACTION = 0.55
# In pixels. Where the image truncates the body, air padding would blur into a dark border.
_EDGE_PADDING = 8


@dataclass(frozen=True, kw_only=True)
class CbctSuperResolution(SuperResolution):
    """Restore cone-beam CT slices that were downscaled for storage.

    Attributes:
        source: The type of the scans. `cbct` is used unchanged, and `ct` becomes virtual CBCT.
        min_max: Whether each volume's minimum and maximum map to 0 and 1, instead of the default
            intensity window.
        views: The number of views in each orbit of a virtual scan.
        photons: The unattenuated count per ray.
        electronic_noise: The standard deviation of the detector's noise, in photons.
        window: The apodisation window of the FDK filter.
    """

    name = "cbct_sr"

    source: Literal["auto", "ct", "cbct"] = "auto"
    min_max: bool = True
    views: int = 360
    photons: float = 1e5
    electronic_noise: float = 10.0
    window: FilterWindow = "shepp_logan"

    def __post_init__(self) -> None:
        if self.scale != 1:  # At scale=1, `ddl simulate` writes the virtual scan itself.
            require_scale(self.scale)
        require_positive(self, "views", "photons")
        if not 0 <= self.electronic_noise < math.inf or self.photons == math.inf:
            raise InputError(
                f"photons={self.photons} must be finite, and "
                f"electronic_noise={self.electronic_noise} must be finite and at least 0."
            )
        for name in self.vary.keys() & self.get_loading_settings().keys():
            raise InputError(f"task.vary.{name} cannot vary: each volume is scanned once.")

    def get_loading_settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("scale", "vary")}

    def prepare_images(self, images: Tensor) -> Tensor:
        """Skip the crop to a multiple of the scale, as an archive does.

        Every scale then has the same target.

        Args:
            images: Clean images, (batch, 1, H, W).

        Returns:
            The scored region of `images`.
        """
        return crop_scored_region(images)

    def simulate(self, images: Tensor, field_mm: Tensor, seeds: Sequence[Seed]) -> Example:
        require_scale(self.scale)
        return super().simulate(images, field_mm, seeds)

    def simulate_cbct(
        self, volume: Tensor, pixel_mm: float, slice_mm: float, seed: object
    ) -> Tensor:
        """Simulate noisy cone-beam projections of a CT volume and reconstruct them by FDK.

        A tall volume takes several orbits. The body is extended beyond its ends by repeating the
        end slices.

        Args:
            volume: Clean slices, (slices, H, W), with air at 0 and water at 0.5.
            pixel_mm: The pixel size.
            slice_mm: The slice spacing.
            seed: A value that determines the noise.

        Returns:
            The virtual CBCT volume, with the shape and units of `volume`.
        """
        padded_volume = pad_to_square(
            functional.pad(volume[None], (_EDGE_PADDING,) * 4, "replicate")
        )[0]
        slice_count, size = padded_volume.shape[:2]
        orbit_count = min(
            slice_count, math.ceil(slice_count * slice_mm / (_MAX_ORBIT_HEIGHT * size * pixel_mm))
        )
        slabs = []
        for orbit, slice_indices in enumerate(torch.arange(slice_count).tensor_split(orbit_count)):
            orbit_slice_count = max(2, len(slice_indices))
            cone_task = LowDoseCt(
                size=size,
                views=self.views,
                slices=orbit_slice_count,
                slice_pixels=slice_mm / pixel_mm,
            )
            cone, overscan_count = (
                cone_task.create_geometry(),
                math.ceil(_OVERSCAN_FRACTION * orbit_slice_count) + 1,
            )
            assert isinstance(cone, ConeBeam)
            extended_volume = padded_volume[
                (
                    slice_indices[0]
                    + torch.arange(-overscan_count, orbit_slice_count + overscan_count)
                ).clamp(0, slice_count - 1)
            ]
            unit, generator = (
                2 * cone_task.water_per_mm * pixel_mm,
                create_generator(seed, "orbit", orbit),
            )
            rays = Projector(replace(cone, slices=len(extended_volume)))(
                extended_volume[None, None]
            )
            for view in rays[0, 0]:  # In place: all views in float64 would take gigabytes.
                view.copy_(
                    add_poisson_noise(unit * view, self.photons, generator, self.electronic_noise)
                )
            image = filtered_back_projection(rays, cone, window=self.window) / unit
            slabs.append(crop_or_pad(image[0, :, : len(slice_indices)], volume.shape[1:])[0])
        return torch.cat(slabs)
