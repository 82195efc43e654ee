"""Convert between colour images and the single-channel images that methods take."""

import numpy as np
import torch
from torch import Tensor

from ddl_torch.io.image.channels import LUMA_WEIGHTS, compute_luma, get_opaque_alpha
from ddl_torch.operators import resize
from ddl_torch.tasks.image.hole_filling import fill_holes

# BT.601 chroma is blue minus luma and red minus luma, each scaled to the range of luma.
_BLUE_RED_INDICES = [2, 0]
_CHROMA_SCALES = 2 * (1 - LUMA_WEIGHTS[_BLUE_RED_INDICES])
_RGB_TO_LUMA_CHROMA = np.vstack(
    [LUMA_WEIGHTS, (np.eye(3)[_BLUE_RED_INDICES] - LUMA_WEIGHTS) / _CHROMA_SCALES[:, None]]
)
_CHROMA_TO_RGB = np.linalg.inv(_RGB_TO_LUMA_CHROMA)[:, 1:].astype(np.float32)
# Noise sigma of luma and chroma, if red, green and blue have independent noise with sigma 1.
NOISE_GAINS = torch.tensor(np.linalg.norm(_RGB_TO_LUMA_CHROMA, axis=1), dtype=torch.float32)


def is_grey(pixels: np.ndarray) -> bool:
    """Test whether all channels are equal at every pixel.

    Args:
        pixels: Colour values without alpha, (rows, columns, channels).

    Returns:
        True for a greyscale image, also if it is stored as RGB.
    """
    return bool((pixels == pixels[..., :1]).all())


def rgb_to_luma_chroma(pixels: np.ndarray) -> np.ndarray:
    """Convert RGB to BT.601 luma and two chroma planes centred on zero.

    Args:
        pixels: RGB or grey values, (rows, columns, 3 or 1), in any units.

    Returns:
        (rows, columns, 3) in the same units, or only luma, (rows, columns, 1), if `pixels` is grey.
    """
    if is_grey(pixels):
        return pixels[..., :1]
    luma_plane = compute_luma(pixels)[..., None]
    return np.dstack(
        [luma_plane, (pixels[..., _BLUE_RED_INDICES] - luma_plane) / _CHROMA_SCALES]
    ).astype(np.float32)


def luma_chroma_to_rgb(planes: np.ndarray) -> np.ndarray:
    """Invert `rgb_to_luma_chroma`.

    Args:
        planes: Luma and chroma, (rows, columns, 3), or only luma, (rows, columns, 1).

    Returns:
        RGB or grey values with the shape of `planes`.
    """
    return planes if planes.shape[2] == 1 else planes[..., :1] + planes[..., 1:] @ _CHROMA_TO_RGB.T


def channels_to_batch(planes: np.ndarray) -> Tensor:
    """Convert a channels-last array to a batch of single-channel images.

    Args:
        planes: (rows, columns) or (rows, columns, channels).

    Returns:
        A copy, (channels, 1, rows, columns).
    """
    return torch.from_numpy(np.atleast_3d(planes).transpose(2, 0, 1)[:, None].copy())


def batch_to_channels(images: Tensor) -> np.ndarray:
    """Convert a batch of single-channel images to a channels-last array.

    Args:
        images: (channels, 1, rows, columns), on any device.

    Returns:
        (rows, columns, channels).
    """
    return images[:, 0].permute(1, 2, 0).cpu().numpy()


def fill_hidden_pixels(planes: np.ndarray, is_visible: np.ndarray) -> np.ndarray:
    """Replace hidden pixels by a smooth continuation of the visible ones.

    Args:
        planes: (rows, columns) or (rows, columns, channels).
        is_visible: Boolean (rows, columns), False at the pixels to replace.

    Returns:
        (rows, columns, channels).
    """
    return batch_to_channels(fill_holes(channels_to_batch(planes), channels_to_batch(is_visible)))


def resize_alpha(
    alpha: np.ndarray | None, size: tuple[int, ...], dtype: np.dtype
) -> np.ndarray | None:
    """Resize an alpha channel, and clip it to its valid range.

    Args:
        alpha: (rows, columns), or None for an image without transparency.
        size: The new (rows, columns).
        dtype: The file's data type, which sets the value of an opaque pixel.

    Returns:
        The alpha channel with shape `size`, or None if `alpha` is None.
    """
    if alpha is None:
        return None
    return resize(channels_to_batch(alpha), size)[0, 0].numpy().clip(0, get_opaque_alpha(dtype))
