"""Multi-coil k-space with maps, scale and noise estimated from it alone."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ddl_torch._utils.tensors import compute_norm, sum_per_item
from ddl_torch.errors import InputError
from ddl_torch.operators import Sense, centred_fft, centred_ifft, crop_or_pad, resize_periodic
from ddl_torch.solvers import LeastSquares
from ddl_torch.tasks.measurement import Measurement, cast_batch, replace_zeros_with_one
from ddl_torch.tasks.mri.calibration import DEFAULT_ACS_SIZE, MIN_ACS_SIZE, find_acs_size
from ddl_torch.tasks.mri.coil_compression import CoilCompression
from ddl_torch.tasks.mri.coils import normalise_sensitivity_maps, root_sum_of_squares
from ddl_torch.tasks.mri.espirit import compute_unit_phasor
from ddl_torch.tasks.mri.noise_estimation import estimate_kspace_noise_sigma
from ddl_torch.tasks.mri.sampling_masks import infer_sampling_mask
from ddl_torch.tasks.mri.sensitivity_maps import (
    absorb_image_phase,
    estimate_espirit_maps,
    iterate_acs_regions,
    reconstruct_low_resolution,
)
from ddl_torch.tasks.mri.validation import (
    convert_noise_covariance,
    convert_noise_sigma,
    convert_sensitivity_maps,
)

# On longer axes, too little signal is left at the edge of k-space for a margin to matter.
_MAX_PADDED_AXIS_LENGTH = 160


@dataclass(frozen=True)
class MriMeasurement(Measurement):
    """Centred k-space, (batch, coils, H, W), of complex images. Maps have at most unit power.

    Solvers work on (batch, sets, H, W), with a second set of maps where the object is folded over.

    Attributes:
        reference: A separate calibration scan, on the same grid with zeros where unsampled.
        coil_compression: The whitening and compression that gave the coils of `data`.
    """

    family = "mri"

    operator: Sense
    reference: Tensor | None = field(default=None, kw_only=True)
    coil_compression: CoilCompression = field(default_factory=CoilCompression, kw_only=True)

    @classmethod
    def from_kspace(
        cls,
        kspace: Tensor,
        mask: Tensor | None = None,
        *,
        calibrate: bool = True,
        sets: int | None = None,
        reference: Tensor | None = None,
        sensitivity_maps: Tensor | np.ndarray | None = None,
        noise_sigma: float | None = None,
        noise_covariance: Tensor | np.ndarray | None = None,
        max_coil_count: int | None = None,
    ) -> Self:
        """Whiten and compress the coils, and estimate the maps, the noise and the image's range.

        Args:
            kspace: Centred samples, (batch, coils, H, W), in any units.
            mask: True where sampled, broadcastable to (batch, 1, H, W). By default zeros in
                `kspace` are unsampled.
            calibrate: Whether to run ESPIRiT, which needs calibration lines. Otherwise the maps
                are the directions of blurred coil images, which only give an image its phase.
            sets: The number of sets of ESPIRiT maps. None takes two if the object is folded over,
                and else one.
            reference: A separate calibration scan, shaped as `kspace`, with zeros where unsampled.
            sensitivity_maps: Maps to use in place of ESPIRiT's, (coils, H, W) or
                (batch, coils, H, W), at any scale. No calibration lines are needed. They are
                normalised to unit power at each pixel, and take up the image's smooth phase.
            noise_sigma: The standard deviation of a complex sample in the units of `kspace`, as
                a root mean square over coils. By default it is estimated.
            noise_covariance: E[n nᴴ], (coils, coils), at any scale, to whiten the coils by.
            max_coil_count: The number of virtual coils to compress to. None keeps all.

        Returns:
            A measurement whose images have the shading of the virtual coils' root sum of squares.
            `compute_coil_images` gives the images of the scanner's coils.

        Raises:
            InputError: If an argument has the wrong shape, dtype or device, if k-space is not
                centred, or if ESPIRiT has too few calibration lines.

        Example:
            >>> maps = torch.stack([torch.linspace(0, 1, 32), torch.linspace(1, 0, 32)])
            >>> maps = maps[:, None].expand(2, 32, 32)
            >>> kspace = centred_fft(maps * crop_or_pad(torch.ones(20, 20), (32, 32)))[None]
            >>> kspace[..., 1::2] = 0  # every second column, and no calibration lines
            >>> measurement = MriMeasurement.from_kspace(kspace, sensitivity_maps=maps)
            >>> measurement.operator.maps.shape  # (batch, sets, coils, H, W)
            torch.Size([1, 1, 2, 32, 32])
        """
        kspace = cast_batch(kspace, torch.complex64, "batch, coils, H, W")
        size = tuple(kspace.shape[2:])
        mask = (
            infer_sampling_mask(kspace)
            if mask is None
            else mask.bool().expand(len(kspace), 1, *size)
        )
        kspace = torch.where(mask, kspace, 0)
        if sensitivity_maps is not None:
            if sets not in (None, 1):
                raise InputError(f"sets must be 1 or None with sensitivity_maps, got {sets}.")
            sensitivity_maps = convert_sensitivity_maps(
                sensitivity_maps, kspace.shape, kspace.device
            )
        if noise_covariance is not None:
            noise_covariance = convert_noise_covariance(noise_covariance, kspace.shape[1])

        compression = CoilCompression.from_kspace(kspace, noise_covariance, max_coil_count)
        kspace, reference = (
            compression(kspace),
            None if reference is None else compression(reference),
        )
        for coils in kspace:
            _require_centred(coils)
        calibration = (
            (kspace, mask) if reference is None else (reference, infer_sampling_mask(reference))
        )
        if noise_sigma is None:
            noise = estimate_kspace_noise_sigma(kspace, *calibration)
        else:
            white_sigma = compression.noise_gain * convert_noise_sigma(noise_sigma)
            noise = kspace.real.new_full((len(kspace), 1, 1, 1), white_sigma)
        if sensitivity_maps is not None:
            maps = absorb_image_phase(
                normalise_sensitivity_maps(compression(sensitivity_maps))[:, None], kspace, mask
            )
        elif not calibrate:
            maps = normalise_sensitivity_maps(reconstruct_low_resolution(kspace, mask))
        elif reference is None:
            maps = estimate_espirit_maps(kspace, mask, noise, sets)
        else:
            maps = estimate_espirit_maps(*calibration, 0 * noise, sets)
            maps = absorb_image_phase(maps, kspace, mask)
        operator = Sense(maps, mask)
        # Without calibration lines, the zero-filled image is too dark by up to the acceleration.
        needs_unfolding = sensitivity_maps is not None and any(
            min(find_acs_size(item[0])) < MIN_ACS_SIZE for item in mask
        )
        images = _solve_sense(operator, kspace) if needs_unfolding else operator.adjoint(kspace)
        scale = root_sum_of_squares(images).flatten(1).quantile(0.995, dim=1).reshape(-1, 1, 1, 1)
        return cls(
            kspace, operator, scale, noise, reference=reference, coil_compression=compression
        )

    def compute_coil_images(self, image: Tensor) -> Tensor:
        """Apply the maps, and undo whitening and compression.

        Args:
            image: A solution, (batch, sets or 1, H, W).

        Returns:
            Complex images of the scanner's coils, (batch, coils, H, W).
        """
        return self.coil_compression.apply_inverse(self.operator.expand_coils(image))

    def reconstruct_direct(self) -> Tensor:
        return self.operator.adjoint(self.data)

    def compute_zero_filled_rss(self) -> Tensor:
        """Return the root sum of squares of the zero-filled coil images, (batch, 1, H, W)."""
        return root_sum_of_squares(centred_ifft(self.data))

    def extract_acs_regions(self, max_size: int = DEFAULT_ACS_SIZE) -> Iterator[Tensor]:
        """Extract each item's fully sampled centre, from `reference` if there is one.

        Args:
            max_size: The largest number of samples along each axis.

        Returns:
            A (coils, h, w) block for each item.
        """
        kspace, mask = self.data, self.operator.mask
        if self.reference is not None:
            kspace, mask = self.reference, infer_sampling_mask(self.reference)
        return (block for block, _ in iterate_acs_regions(kspace, mask, max_size))

    def combine_coil_images(self, coil_images: Tensor) -> Tensor:
        """Combine coil images by their root sum of squares, with the phase relative to the maps.

        Args:
            coil_images: Complex images, (batch, coils, H, W).

        Returns:
            Complex images, (batch, 1, H, W).
        """
        matched = self.operator.combine_coils(coil_images)[:, :1]
        return root_sum_of_squares(coil_images) * compute_unit_phasor(matched)

    def combine_channels(self, image: Tensor) -> Tensor:
        if image.shape[1] == 1:
            return image
        return root_sum_of_squares(image) * compute_unit_phasor(image[:, :1])

    @cached_property
    def data_term(self) -> LeastSquares:
        return LeastSquares(self.operator, self.data, norm=1.0)

    @cached_property
    def sampled_fraction(self) -> Tensor:
        """The measured fraction of k-space without its zero padding, (batch, 1, 1, 1)."""
        measured = sum_per_item((self.data != 0).any(1, keepdim=True))
        return measured / (measured + sum_per_item(~self.operator.mask)).clamp(min=1)

    @property
    def log_density(self) -> Tensor:
        return (4 * self.sampled_fraction).clamp(min=0.1).log()

    def compute_residual(self, image: Tensor) -> Tensor:
        return centred_fft(self.operator.expand_coils(image)) * self.operator.mask - self.data

    def project_to_support(self, image: Tensor) -> Tensor:
        """Set the pixels outside the support of the maps to zero.

        Args:
            image: Images, (batch, sets, H, W).
        """
        return image * self._support

    @cached_property
    def _support(self) -> Tensor:
        return (self.operator.maps != 0).any(2)

    def replace_acquired_samples(self, image: Tensor, acceleration: float) -> Tensor:
        """Put the acquired samples, noise included, back into an image.

        Args:
            image: Images, (batch, sets, H, W).
            acceleration: Up to this acceleration the whole k-space residual is added. Above it, the
                fraction falls with the square of the scan's acceleration.
        """
        fraction = (acceleration * self.sampled_fraction).square().clamp(max=1)
        return image + fraction * (self.data_term.back_projection - self.operator.normal(image))

    def pad_kspace(self, margin: int) -> Self:
        """Pad each axis of up to 160 samples with unmeasured samples.

        A scanner truncates k-space, whereas a DFT wraps it around. On the padded grid the image
        need not ring, and the maps do not alias one edge of k-space onto the other.

        Args:
            margin: The number of samples to add at either end.
        """
        size = self.data.shape[2:]
        padded_size = tuple(n + 2 * margin * (n <= _MAX_PADDED_AXIS_LENGTH) for n in size)
        if padded_size == size:
            return self
        gain, maps = math.sqrt(math.prod(padded_size) / size.numel()), self.operator.maps
        support = resize_periodic(self._support[:, :, None].float(), padded_size) > 0.5
        maps = normalise_sensitivity_maps(resize_periodic(maps, padded_size)) * support
        if maps.shape[1] > 1:
            # Interpolated sets are not orthogonal, and a norm above 1 would make solvers diverge.
            first, second = maps.split(1, 1)
            second = second - first * (first.conj() * second).sum(2, keepdim=True)
            maps = torch.cat([first, second], 1)
        return replace(
            self,
            data=gain * crop_or_pad(self.data, padded_size),
            operator=Sense(maps, crop_or_pad(self.operator.mask, padded_size)),
            noise=gain * self.noise,
            guide=None if self.guide is None else resize_periodic(self.guide, padded_size),
        )

    def crop_solution(self, image: Tensor, padded: Measurement) -> Tensor:
        """Crop the k-space of a solution on a padded grid to this measurement's grid.

        Args:
            image: Images of `padded`, (batch, sets, padded H, padded W).
            padded: The result of `pad_kspace`.

        Returns:
            Images, (batch, sets, H, W).
        """
        if padded.data.shape == self.data.shape:
            return image
        assert isinstance(padded, MriMeasurement)
        size = self.data.shape[2:]
        kspace = crop_or_pad(centred_fft(padded.operator.expand_coils(image)), size)
        gain = math.sqrt(size.numel() / image.shape[2:].numel())
        return self.operator.combine_coils(centred_ifft(gain * kspace))

    def equalise_scales(self) -> Self:
        """Return a copy with one scale for all non-empty items, as methods across slices need."""
        return replace(self, scale=self.scale.max() * self.scale.sign())

    def get_acquisition_parameters(self) -> dict[str, float | str]:
        sampled = float(self.sampled_fraction.mean())
        return {
            "acceleration": round(1 / sampled, 2) if sampled else 1.0,
            "coils": self.data.shape[1],
        }


def _solve_sense(operator: Sense, kspace: Tensor) -> Tensor:
    """Unfold the images with a few steps of lightly regularised CG-SENSE."""
    norm = replace_zeros_with_one(compute_norm(kspace))
    data_term = LeastSquares(operator, kspace / norm, norm=1.0)
    return norm * data_term.apply_prox(torch.zeros_like(data_term.back_projection), 0.01, steps=10)


def _require_centred(kspace: Tensor) -> None:
    # The l1 norm of the two parts serves as well as the magnitude, and is several times faster.
    amplitudes = torch.view_as_real(kspace).abs().sum(0).sum(-1)
    middle = crop_or_pad(amplitudes, [max(1, length // 16) for length in amplitudes.shape])
    # Even pure noise is as strong in the middle as elsewhere.
    if middle.mean() < 0.5 * amplitudes.mean():
        edge = amplitudes.roll((1, 1), (0, 1))
        is_at_edge = max(edge[:3].max(), edge[:, :3].max()) == edge.max()
        advice = (
            "apply fftshift along y and x"
            if is_at_edge
            else "check the order of the axes (--axes), and that the data are Cartesian"
        )
        raise InputError(f"the peak of k-space is not at its centre; {advice}.")
