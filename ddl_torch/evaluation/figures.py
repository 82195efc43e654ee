"""Render images as (3, H, W) tensors from 0 to 1, for TensorBoard and the report."""

import base64
import io
import math

import numpy as np
import torch
from matplotlib import colormaps
from PIL.Image import Image
from torch import Tensor
from torchvision.transforms.v2.functional import to_pil_image
from torchvision.utils import make_grid

from ddl_torch.methods.layout import compute_magnitude
from ddl_torch.tasks import FAMILY_NAMES

# For each task family, the displayed intensity range and the error of the brightest colour.
DISPLAY_WINDOWS = dict.fromkeys(FAMILY_NAMES, (0.0, 1.0)) | {"ct": (0.25, 0.75)}
MAX_DISPLAYED_ERROR = dict.fromkeys(FAMILY_NAMES, 0.1) | {"sr": 0.05, "ct": 0.05}

_MAX_PREVIEW_SIZE, _MAX_ATOM_COUNT, _ERROR_COLOUR_COUNT = 512, 256, 32


def extract_preview(image: Tensor) -> Tensor:
    """Extract the magnitude of the middle slice of the middle item, for display.

    Args:
        image: Real or complex images, (batch, 1, [slices,] H, W).

    Returns:
        A central crop of at most 512 x 512 pixels, on the CPU.
    """
    if image.ndim == 5:
        image = image[:, :, image.shape[2] // 2]
    plane = compute_magnitude(image.detach()[len(image) // 2, 0]).float().cpu()
    top, left = (max(0, (length - _MAX_PREVIEW_SIZE) // 2) for length in plane.shape)
    return plane[top : top + _MAX_PREVIEW_SIZE, left : left + _MAX_PREVIEW_SIZE].clone()


def render_greyscale(plane: Tensor, family: str) -> Tensor:
    """Apply the family's display window, and return an RGB image, (3, H, W).

    Args:
        plane: Image, (H, W), from 0 to about 1.
        family: The task family.
    """
    low, high = DISPLAY_WINDOWS[family]
    return ((plane - low) / (high - low)).clamp(0, 1).expand(3, -1, -1)


def render_error_map(plane: Tensor, reference: Tensor, family: str) -> Tensor:
    """Render the absolute error in the inferno colour map, as an RGB image, (3, H, W).

    Args:
        plane: Reconstruction, (H, W), on the CPU.
        reference: Target, (H, W).
        family: The task family, which sets the error of the brightest colour.
    """
    relative_error = ((plane - reference).abs() / MAX_DISPLAYED_ERROR[family]).numpy()
    return torch.from_numpy(colormaps["inferno"](relative_error)[..., :3]).permute(2, 0, 1).float()


def encode_error_map_url(plane: Tensor, reference: Tensor, family: str) -> str:
    """Encode the error map as the data URL of a 32-colour PNG, a third of the size of RGB.

    Args:
        plane: Reconstruction, (H, W).
        reference: Target, (H, W).
        family: The task family, which sets the error of the brightest colour.
    """
    relative_error = ((plane - reference).abs() / MAX_DISPLAYED_ERROR[family]).clamp(max=1)
    image = to_pil_image((relative_error * (_ERROR_COLOUR_COUNT - 1)).round().byte()[None])
    colours = colormaps["inferno"](np.linspace(0, 1, _ERROR_COLOUR_COUNT), bytes=True)
    image.putpalette(colours[:, :3].tobytes())
    return _encode_pil_image_url(image)


def tile_horizontally(images: list[Tensor]) -> Tensor:
    """Join images into one row, with white borders.

    Args:
        images: RGB images of equal size, each (3, H, W).
    """
    return make_grid(images, nrow=len(images), pad_value=1)


def render_atom_grid(atoms: Tensor) -> Tensor:
    """Render up to 256 atoms as an RGB grid, each at full contrast around mid grey.

    Args:
        atoms: Dictionary atoms, (K, h, w).
    """
    atoms = atoms[:_MAX_ATOM_COUNT].detach().cpu()
    peaks = atoms.abs().amax((1, 2), keepdim=True).clamp(min=1e-12)
    column_count = math.ceil(math.sqrt(2 * len(atoms) * atoms.shape[1] / atoms.shape[2]))
    grid = make_grid(
        (0.5 + atoms / (2 * peaks))[:, None], nrow=column_count, padding=1, pad_value=1
    )
    return grid.repeat_interleave(4, 1).repeat_interleave(4, 2)


def encode_image_url(image: Tensor) -> str:
    """Encode an image as the data URL of a PNG.

    Args:
        image: Values from 0 to 1, (1, H, W) or (3, H, W).
    """
    return _encode_pil_image_url(to_pil_image(image))


def _encode_pil_image_url(image: Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "png")
    return encode_png_url(buffer.getvalue())


def encode_png_url(png: bytes) -> str:
    """Return the base64 data URL of a PNG.

    Args:
        png: The contents of the PNG file.
    """
    return "data:image/png;base64," + base64.b64encode(png).decode()
