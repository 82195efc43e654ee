"""The base class of parallel-imaging methods that need no sensitivity maps."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ddl_torch.methods.base import Method
from ddl_torch.operators import centred_ifft
from ddl_torch.tasks import Measurement, MriMeasurement

_MAX_ACS_LENGTH = 64  # Beyond this side length, the signal is too weak to improve a fit.


class CoilByCoil(Method):
    """A method that reconstructs the image of each coil, slice by slice, and combines them."""

    families = ("mri",)
    needs_coil_maps = False

    @torch.no_grad()
    def reconstruct(self, measurement: Measurement) -> Tensor:
        assert isinstance(measurement, MriMeasurement)
        kspace = measurement.data
        masks = measurement.operator.mask.bool().expand_as(kspace)[:, 0]
        variances = measurement.effective_sigma.square().flatten().tolist()
        images = torch.zeros_like(kspace)
        for image, coil_kspace, sampled, variance, calibration in zip(
            images, kspace, masks, variances, self.extract_acs_regions(measurement), strict=True
        ):
            if sampled.all() or not coil_kspace.any():
                image.copy_(centred_ifft(coil_kspace))
            else:
                image.copy_(
                    self.reconstruct_coil_images(coil_kspace, sampled, calibration, variance)
                )
        return measurement.combine_coil_images(images)

    def extract_acs_regions(self, measurement: MriMeasurement) -> Iterable[Tensor]:
        """Extract each item's autocalibration (ACS) region, (coils, h, w).

        Args:
            measurement: K-space at unit scale.
        """
        return measurement.extract_acs_regions(_MAX_ACS_LENGTH)

    def reconstruct_coil_images(
        self, kspace: Tensor, sampled: Tensor, calibration: Tensor, variance: float
    ) -> Tensor:
        """Reconstruct the coil images of one slice.

        Args:
            kspace: Zero-filled k-space, (coils, H, W).
            sampled: The boolean sampling mask, (H, W).
            calibration: The ACS region, (coils, h, w).
            variance: The squared effective sigma. It scales Tikhonov terms, as in a Wiener filter.

        Returns:
            Complex images, (coils, H, W).
        """
        raise NotImplementedError
