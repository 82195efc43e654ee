"""Convert images to and from the real-valued planes that patch and network priors take."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch.errors import InputError
from ddl_torch.tasks import Measurement

# The number of values of a volume that a 2D prior receives in one call.
_PIXEL_CHUNK_SIZE = 1 << 19


def complex_to_channels(image: Tensor) -> Tensor:
    """Split complex images into real and imaginary channels. Real images are unchanged.

    Args:
        image: (batch, channels, ...).

    Returns:
        Real planes, (batch, 2 * channels, ...) for complex input.
    """
    return torch.cat([image.real, image.imag], 1) if image.is_complex() else image


def channels_to_complex(planes: Tensor, like: Tensor) -> Tensor:
    """Invert `complex_to_channels`.

    Args:
        planes: Real planes, (batch, planes, ...).
        like: The original image. If it is real, `planes` is returned unchanged.
    """
    return torch.complex(*planes.chunk(2, 1)) if like.is_complex() else planes


def compute_magnitude(image: Tensor) -> Tensor:
    """Return the magnitude of complex images. Real images keep their sign.

    Args:
        image: A tensor of any shape.
    """
    return image.abs() if image.is_complex() else image


def apply_per_channel(
    denoise: Callable[[Tensor], Tensor], image: Tensor, *, first_only: bool
) -> Tensor:
    """Apply a single-channel denoiser to each channel, such as MRI's image per set of maps.

    Args:
        denoise: Maps (batch, 1, ...) images to the same shape.
        image: (batch, channels, ...).
        first_only: Whether to pass the other channels through unchanged. They hold only a
            remainder, which does not resemble a guide.
    """
    first, *others = image.split(1, 1)
    return torch.cat([denoise(first), *(others if first_only else map(denoise, others))], 1)


def apply_with_flip_and_shift(
    denoise: Callable[[Tensor], Tensor], planes: Tensor, transform_index: int
) -> Tensor:
    """Flip and shift planes, denoise them, and undo the transform (cycle spinning).

    Args:
        denoise: Maps planes to planes of the same spatial size.
        planes: (batch, planes, H, W) or (batch, planes, slices, H, W).
        transform_index: Its lowest three bits select the flips and one-pixel shifts. 0 is the
            identity.
    """
    if not transform_index:
        return denoise(planes)
    flip_axes = [axis for axis, bit in ((-2, 1), (-1, 2)) if transform_index & bit]
    row_shift, column_shift = transform_index // 4 % 2, transform_index // 2 % 2
    padding = (column_shift, 0, row_shift, 0, 0, 0)[: 2 * planes.ndim - 4]
    transformed = functional.pad(planes.flip(flip_axes), padding, "replicate")
    return denoise(transformed)[..., row_shift:, column_shift:].flip(flip_axes)


def get_guide(measurement: Measurement) -> Tensor:
    """Return a measurement's guide image.

    Args:
        measurement: The input of a guided method.

    Raises:
        InputError: If it has no guide.
    """
    if measurement.guide is None:
        raise InputError("this model needs a registered guide image; name it with --guide.")
    return measurement.guide


def append_guide(planes: Tensor, measurement: Measurement) -> Tensor:
    """Concatenate a measurement's guide to planes along the channel axis.

    Args:
        planes: (batch, planes, H, W).
        measurement: Holds a guide of the same spatial size.
    """
    return torch.cat([planes, get_guide(measurement)], 1)


def flatten_to_slices(planes: Tensor) -> Tensor:
    """Flatten volumes to a (batch * slices, channels, H, W) batch of slices.

    Args:
        planes: (batch, channels, slices, H, W). A 4D tensor is returned unchanged.
    """
    return planes if planes.ndim == 4 else planes.transpose(1, 2).flatten(0, 1)


def expand_sigma_to_slices(sigma: Tensor, planes: Tensor) -> Tensor:
    """Repeat each item's sigma for its slices.

    Args:
        sigma: One value per item, (batch, 1, ...).
        planes: The slices or volumes that it belongs to.

    Returns:
        One value per slice of `flatten_to_slices(planes)`, (batch * slices, 1, 1, 1).
    """
    return sigma.reshape(-1, 1, 1, 1).repeat_interleave(planes.shape[2:-2].numel(), 0)


def stack_to_volumes(planes: Tensor) -> Tensor:
    """Stack consecutive slices into one volume, (1, channels, slices, H, W).

    Args:
        planes: (slices, channels, H, W). A 5D tensor is returned unchanged.
    """
    return planes if planes.ndim == 5 else planes.transpose(0, 1)[None]


def reduce_sigma_to_volumes(sigma: Tensor, planes: Tensor) -> Tensor:
    """Return one sigma per volume of `stack_to_volumes(planes)`, averaged over its slices.

    Args:
        sigma: One value per item, (batch, 1, ...).
        planes: The slices or volumes that it belongs to.
    """
    return sigma if planes.ndim == 5 else sigma.mean(0)[None, None]


def apply_to_slices(
    prior: Callable[[Tensor, Tensor], Tensor],
    planes: Tensor,
    sigma: Tensor,
    *,
    single_call: bool = False,
) -> Tensor:
    """Apply a 2D prior to a batch of slices, or to each slice of a batch of volumes.

    Args:
        prior: Maps (n, planes, H, W) slices and their (n, 1, 1, 1) sigmas to denoised slices.
        planes: (batch, planes, H, W) or (batch, planes, slices, H, W).
        sigma: One value per item, (batch, 1, ...).
        single_call: Whether to pass all slices of the volumes in one call, and not in chunks.
    """
    if planes.ndim == 4:
        return prior(planes, sigma)
    slices, slice_sigmas = flatten_to_slices(planes), expand_sigma_to_slices(sigma, planes)
    chunk_size = len(slices) if single_call else max(1, _PIXEL_CHUNK_SIZE // slices[0].numel())
    denoised = torch.cat(
        list(map(prior, slices.split(chunk_size), slice_sigmas.split(chunk_size), strict=False))
    )
    return denoised.unflatten(0, (len(planes), -1)).transpose(1, 2)


def apply_to_volumes(
    prior: Callable[[Tensor, Tensor], Tensor], planes: Tensor, sigma: Tensor
) -> Tensor:
    """Apply a 3D prior to a batch of volumes, or to consecutive slices as one volume.

    Args:
        prior: Maps (n, planes, slices, H, W) volumes and their sigmas to denoised volumes.
        planes: (slices, planes, H, W) or (batch, planes, slices, H, W).
        sigma: One value per item, (batch, 1, ...).
    """
    denoised = prior(stack_to_volumes(planes), reduce_sigma_to_volumes(sigma, planes))
    return denoised if planes.ndim == 5 else flatten_to_slices(denoised)
