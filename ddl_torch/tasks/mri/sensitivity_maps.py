"""Estimation of coil sensitivity maps for a batch of k-space."""

from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from ddl_torch._utils.tensors import compute_norm
from ddl_torch.operators import Sense, centred_fft, crop_or_pad
from ddl_torch.solvers import LeastSquares
from ddl_torch.tasks.measurement import replace_zeros_with_one
from ddl_torch.tasks.mri.calibration import (
    DEFAULT_ACS_SIZE,
    compute_low_resolution_images,
    compute_shift_phase,
    find_echo_shift,
    require_acs_size,
    shift_kspace,
)
from ddl_torch.tasks.mri.espirit import compute_unit_phasor, espirit


def iterate_acs_regions(
    kspace: Tensor, mask: Tensor, max_size: int
) -> Iterator[tuple[Tensor, tuple[int, int]]]:
    """Extract the fully sampled region around the k-space peak of each batch item.

    Args:
        kspace: (batch, coils, H, W).
        mask: (batch, 1, H, W) boolean sampling mask.
        max_size: The upper limit for each side of a region, in samples.

    Yields:
        The (coils, h, w) region, and its (y, x) offset from `find_echo_shift`.

    Raises:
        InputError: A region is too small for calibration.
    """
    for item_kspace, item_mask in zip(kspace, mask[:, 0], strict=True):
        # An all-zero slice counts as fully sampled, so that it does not fail the batch.
        item_mask = item_mask if item_kspace.any() else torch.ones_like(item_mask)
        shift = find_echo_shift(item_kspace, item_mask)
        size = require_acs_size(shift_kspace(item_mask, shift), max_size)
        yield crop_or_pad(shift_kspace(item_kspace, shift), size), shift


def estimate_espirit_maps(
    kspace: Tensor, mask: Tensor, noise_sigma: Tensor, set_count: int | None
) -> Tensor:
    """Estimate ESPIRiT maps from the ACS region of each batch item.

    Args:
        kspace: (batch, coils, H, W).
        mask: (batch, 1, H, W) boolean sampling mask.
        noise_sigma: The standard deviation of a complex sample, one for each item.
        set_count: The number of map sets. None adds a second for items whose object is aliased.

    Returns:
        (batch, sets, coils, H, W) maps. Items with fewer sets than others are padded with zeros.
    """
    size = tuple(kspace.shape[2:])
    acs_regions, shifts = zip(*iterate_acs_regions(kspace, mask, DEFAULT_ACS_SIZE), strict=True)
    items, estimated_maps = zip(acs_regions, noise_sigma.flatten(), strict=True), list[Tensor]()
    for _, same_shape_items in groupby(items, lambda item: item[0].shape):
        batch, sigmas = map(torch.stack, zip(*same_shape_items, strict=True))
        estimated_maps.extend(espirit(batch, size, set_count=set_count, noise_sigma=sigmas))
    maps = kspace.new_zeros(len(kspace), max(map(len, estimated_maps)), *kspace.shape[1:])
    for output_maps, item_maps, shift in zip(maps, estimated_maps, shifts, strict=True):
        output_maps[: len(item_maps)] = item_maps * compute_shift_phase(shift, size).to(item_maps)
    return maps


def absorb_image_phase(maps: Tensor, kspace: Tensor, mask: Tensor) -> Tensor:
    """Multiply maps by the image's smooth phase, because priors expect a nearly real image.

    Maps from a separate calibration scan have that scan's phase instead.

    Args:
        maps: (batch, sets, coils, H, W).
        kspace: (batch, coils, H, W) samples of the image scan.
        mask: (batch, 1, H, W) sampling mask of `kspace`.

    Returns:
        Maps of the same shape and magnitude.
    """
    data_term = LeastSquares(
        Sense(maps, mask), kspace / replace_zeros_with_one(compute_norm(kspace)), norm=1.0
    )
    initial_image = data_term.apply_prox(torch.zeros_like(maps[:, :, 0]), 0.003, steps=15)
    return (
        maps
        * compute_unit_phasor(
            reconstruct_low_resolution(centred_fft(initial_image[:, :1]), torch.ones_like(mask))
        )[:, None]
    )


def reconstruct_low_resolution(kspace: Tensor, mask: Tensor) -> Tensor:
    """Reconstruct the samples around each item's k-space peak, even if they have gaps.

    Args:
        kspace: (batch, coils, H, W).
        mask: (batch, 1, H, W) boolean sampling mask, used to find the echo shift.

    Returns:
        (batch, coils, H, W) complex low-resolution images.
    """
    size, images = tuple(kspace.shape[2:]), []
    for item_kspace, item_mask in zip(kspace, mask[:, 0], strict=True):
        shift = find_echo_shift(item_kspace, item_mask)
        centre = crop_or_pad(
            shift_kspace(item_kspace, shift), [min(DEFAULT_ACS_SIZE, n) for n in size]
        )
        images.append(
            compute_low_resolution_images(centre, size)
            * compute_shift_phase(shift, size).to(item_kspace)
        )
    return torch.stack(images)
