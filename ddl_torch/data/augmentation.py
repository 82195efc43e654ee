"""Augmentation of clean images. It precedes simulation, so the forward model stays exact."""

import math

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from ddl_torch.data.settings import DataSettings
from ddl_torch.operators import resize
from ddl_torch.tasks.base import draw_index, draw_uniform

_CROP_CANDIDATE_COUNT = 3


def augment_image(pixels: np.ndarray, settings: DataSettings, generator: torch.Generator) -> Tensor:
    """Apply one random crop, flip, rotation, zoom, gamma and gain to all planes.

    Args:
        pixels: Clean image, (planes, H, W), from 0 to about 1.
        settings: The range of each transform.
        generator: Source of the random parameters.

    Returns:
        The augmented image, (1, planes, H', W').
    """

    def sample_log_uniform(max_log_factor: float) -> float:
        return math.exp(draw_uniform(-max_log_factor, max_log_factor, generator))

    if settings.crop is None:
        image = torch.tensor(pixels)[None]
    else:
        is_downscaled = draw_uniform(0, 1, generator) < settings.shrink
        crop_size = round(settings.crop * (draw_uniform(1.1, 2, generator) if is_downscaled else 1))
        image = resize(
            _select_textured_crop(pixels, crop_size, generator), (settings.crop, settings.crop)
        )
    if settings.flips:
        image = transforms.horizontal_flip(image) if draw_index(2, generator) else image
        image = image.rot90(draw_index(4, generator), (2, 3))
    if settings.rotation_deg or settings.zoom:
        angle = draw_uniform(-settings.rotation_deg, settings.rotation_deg, generator)
        zoom, interpolation = sample_log_uniform(settings.zoom), InterpolationMode.BILINEAR
        image = transforms.affine(image, angle, [0, 0], zoom, [0], interpolation=interpolation)
    if settings.gamma:
        image = image.clamp(min=0) ** sample_log_uniform(settings.gamma)
    return image * sample_log_uniform(settings.gain)


def augment_kspace(
    samples: np.ndarray, generator: torch.Generator, *, flips: bool, transposes: bool
) -> Tensor:
    """Flip and transpose the object together with its coils at random.

    Samples are only permuted. Interpolating them, to zoom or rotate, would colour their noise.

    Args:
        samples: Centred k-space, (..., H, W).
        generator: Source of the random choices.
        flips: Whether to augment at all.
        transposes: Whether H and W may also be swapped.

    Returns:
        K-space, (1, ..., H, W) or (1, ..., W, H).
    """
    kspace = torch.tensor(samples)[None]
    if not flips:
        return kspace
    for axis in (-2, -1):
        if draw_index(2, generator):  # about index n // 2
            kspace = kspace.flip(axis).roll(1 - kspace.shape[axis] % 2, axis)
    return kspace.mT if transposes and draw_index(2, generator) else kspace


def _select_textured_crop(pixels: np.ndarray, crop_size: int, generator: torch.Generator) -> Tensor:
    """Return the candidate crop with the largest gradients, as much of a scan is air."""
    crops, pixels = [], np.asarray(pixels)
    for _ in range(_CROP_CANDIDATE_COUNT):
        top, left = (
            draw_index(max(1, length - crop_size + 1), generator) for length in pixels.shape[1:]
        )
        crops.append(pixels[:, top : top + crop_size, left : left + crop_size].copy())
    crop = max(crops, key=lambda crop: np.abs(crop[..., 1:] - crop[..., :-1]).sum())
    if min(crop.shape[1:]) < crop_size:
        crop = np.pad(crop, [(0, 0), *((0, crop_size - n) for n in crop.shape[1:])], "symmetric")
    return torch.from_numpy(crop)[None]
