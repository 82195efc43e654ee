"""Blind estimation of the noise standard deviation of an image."""

import math

import torch
from torch import Tensor

_PATCH_SIZE = 8
_MAX_PATCH_COUNT, _MIN_PATCH_COUNT = 1 << 16, 500
_FLAT_PATCH_FRACTION = 0.015
# The deviation in the empty background of a magnitude image, relative to that in tissue.
_RAYLEIGH_DEVIATION = math.sqrt(2 - math.pi / 2)
_MAX_BACKGROUND_SIGMAS = 12  # The background of a root sum of squares of 32 coils lies at 11.3.
_MIN_BACKGROUND_FRACTION = 0.05
_TISSUE_PATCH_SIZE, _MIN_TISSUE_PATCH_COUNT = 12, 50


def estimate_noise(images: Tensor, clipped: Tensor | None = None) -> Tensor:
    """Estimate the standard deviation of white noise in each image.

    The patches with the least energy at low frequencies are selected, and their highest frequencies
    measured. White noise is independent between the two, so the selection does not bias the result.

    Args:
        images: Images, (batch, 1, H, W).
        clipped: Boolean mask of pixels whose noise may be clipped. By default, each image's
            minimum and maximum.

    Returns:
        Sigma in the units of `images`, (batch, 1, 1, 1). For a magnitude image, that in tissue.
    """
    if clipped is None:
        clipped = (images == images.amin((2, 3), True)) | (images == images.amax((2, 3), True))
    pairs = zip(images.detach()[:, 0], clipped.expand_as(images)[:, 0], strict=True)
    return torch.stack([_estimate_image_sigma(*pair) for pair in pairs]).reshape(-1, 1, 1, 1)


def estimate_ct_noise(hounsfield: Tensor) -> Tensor:
    """Estimate the standard deviation within uniform soft tissue of a CT slice.

    A scanner's kernel removes the highest frequencies, so `estimate_noise` finds only a tenth of
    it.

    Args:
        hounsfield: One slice in HU, (H, W).

    Returns:
        Sigma in HU, as a scalar. Zero if the slice has too little soft tissue.
    """
    patch_size = min(_TISSUE_PATCH_SIZE, *hounsfield.shape)
    stride = max(2, math.ceil(math.sqrt(hounsfield.numel() / _MAX_PATCH_COUNT)))
    patches = _extract_patches(hounsfield, patch_size, stride).flatten(1)
    tissue = patches[patches.mean(1).abs() < 300]
    if len(tissue) < _MIN_TISSUE_PATCH_COUNT or patch_size < 2:
        return hounsfield.new_zeros(())
    # Above this quantile, patches contain anatomy.
    return tissue.std(1).quantile(0.25)


def _extract_patches(plane: Tensor, patch_size: int, stride: int) -> Tensor:
    return (
        plane.unfold(0, patch_size, stride)
        .unfold(1, patch_size, stride)
        .reshape(-1, patch_size, patch_size)
    )


def _estimate_image_sigma(image: Tensor, clipped: Tensor) -> Tensor:
    patch_size = min(_PATCH_SIZE, *image.shape)
    if patch_size < 2:
        return image.new_zeros(())
    stride = math.ceil(math.sqrt(image.numel() / _MAX_PATCH_COUNT))
    patches, clipped_patches = (
        _extract_patches(plane, patch_size, stride) for plane in (image, clipped)
    )
    patches = _select_unclipped_patches(patches, clipped_patches.flatten(1).sum(1))

    index = torch.arange(patch_size).to(image)
    dct_matrix = torch.cos(math.pi * index[:, None] * (index + 0.5) / patch_size)
    dct_matrix = dct_matrix / dct_matrix.norm(dim=1, keepdim=True)
    spectra = (patches - patches[:, :1, :1]).flatten(1) @ torch.kron(dct_matrix, dct_matrix).T
    frequency = (index[:, None] + index).flatten()
    is_high_frequency = frequency > patch_size - 1 + patch_size // 4
    power = spectra.square()
    texture = power @ ((frequency > 0) & ~is_high_frequency).to(power)
    high_power, means = power[:, is_high_frequency].mean(1), patches.mean((1, 2))
    flattest = _select_flattest(texture)
    sigma, background_mean = high_power[flattest].mean().sqrt(), means[flattest].median()
    is_background = (means - background_mean).abs() < sigma / 2
    is_magnitude = (
        image.min() >= 0
        and 1.5 * sigma < background_mean < _MAX_BACKGROUND_SIGMAS * sigma
        and is_background.float().mean() > _MIN_BACKGROUND_FRACTION
    )
    if (
        not is_magnitude
        or (is_tissue := means > background_mean + 3 * sigma).sum() < _MIN_TISSUE_PATCH_COUNT
    ):
        return sigma
    # The flattest patches are background, where taking the magnitude has narrowed the noise.
    tissue_sigma = high_power[is_tissue][_select_flattest(texture[is_tissue])].mean().sqrt()
    return (
        sigma if tissue_sigma < 1.2 * sigma else tissue_sigma.minimum(sigma / _RAYLEIGH_DEVIATION)
    )


def _select_flattest(texture: Tensor) -> Tensor:
    """Return the indices of the patches with the least energy at low frequencies."""
    count = min(len(texture), max(_MIN_PATCH_COUNT, int(_FLAT_PATCH_FRACTION * len(texture))))
    return texture.topk(count, largest=False).indices


def _select_unclipped_patches(patches: Tensor, clipped_counts: Tensor) -> Tensor:
    """Exclude padded and saturated patches, which are the flattest but hide the noise."""
    flat_rows, flat_columns = (patches.amin(axis) == patches.amax(axis) for axis in (2, 1))
    is_padded = (flat_rows | flat_columns).any(1)
    # The limit is relaxed only for a noise-free drawing, or if noise is clipped everywhere.
    first_decile_count = (
        clipped_counts.masked_fill(is_padded, _PATCH_SIZE**2)
        .kthvalue(1 + len(clipped_counts) // 10)
        .values
    )
    for max_clipped_count in (0, first_decile_count, _PATCH_SIZE**2):
        is_usable = ~is_padded & (clipped_counts <= max_clipped_count)
        if is_usable.sum() >= min(100, len(patches) / 4):
            return patches[is_usable]
    return patches
