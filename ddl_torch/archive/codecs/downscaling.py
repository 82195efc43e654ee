"""Downscaling of slices for storage, and upscaling with VDSR (Hwang et al. 2020)."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from ddl_torch.archive.codecs.fields import require_consistent
from ddl_torch.methods import load_model
from ddl_torch.methods.learned.vdsr import Vdsr, VdsrSettings
from ddl_torch.operators import resize
from ddl_torch.tasks import SrMeasurement, SuperResolution

_MODEL_NAME = "cbct-vdsr-small"
_WEIGHT_DTYPE = np.dtype("<f2")


def downscale_planes(values: np.ndarray, scale: float) -> np.ndarray:
    """Downscale each plane, and round it to integers.

    Args:
        values: Integer values, (planes, rows, columns).
        scale: The downscaling factor, above 1.

    Returns:
        int32 values, about (planes, rows / scale, columns / scale).
    """
    size = SuperResolution(scale=scale).compute_downscaled_size(values.shape[1:])
    planes = (resize(torch.from_numpy(plane).float()[None, None], size) for plane in values)
    return torch.cat([plane[0].round().int() for plane in planes]).numpy()


def serialise_shipped_model() -> tuple[bytes, int, int, float, int]:
    """Serialise the shipped VDSR checkpoint for storage in an archive.

    Returns:
        The arguments of `build_upscaler`.
    """
    method = load_model(_MODEL_NAME)
    weights = parameters_to_vector(p.contiguous() for p in method.parameters()).numpy()
    vdsr_settings = method.settings
    settings = (
        vdsr_settings.depth,
        vdsr_settings.width,
        float(vdsr_settings.detail_gain),
        vdsr_settings.cg_steps,
    )
    return weights.astype(_WEIGHT_DTYPE).tobytes(), *settings


def build_upscaler(
    weights: bytes, depth: int, width: int, detail_gain: float, cg_steps: int
) -> Callable[..., np.ndarray]:
    """Build the upscaling function from the model stored in an archive.

    Args:
        weights: All parameters, concatenated as little-endian float16.
        depth: The number of convolutional layers, from 2 to 32.
        width: The number of feature channels, from 1 to 128.
        detail_gain: `VdsrSettings.detail_gain`, at least 0.
        cg_steps: The number of conjugate-gradient iterations, from 0 to 64.

    Returns:
        A function of the downscaled planes, the output (rows, columns) and the maximum value, which
        returns int32 planes.

    Raises:
        CorruptArchiveError: If a setting is out of range or does not match `weights`.
    """
    require_consistent(
        2 <= depth <= 32 and 1 <= width <= 128 and 0 <= cg_steps <= 64 and detail_gain >= 0
    )
    method = Vdsr(VdsrSettings(depth, width, False, detail_gain, cg_steps), None)
    require_consistent(
        len(weights) == _WEIGHT_DTYPE.itemsize * sum(p.numel() for p in method.parameters())
    )
    vector = torch.from_numpy(np.frombuffer(weights, _WEIGHT_DTYPE).astype(np.float32))
    vector_to_parameters(vector, method.parameters())
    return partial(_upscale_planes, method.eval())


@torch.no_grad()
def _upscale_planes(
    method: Vdsr, downscaled: np.ndarray, size: tuple[int, ...], max_value: int
) -> np.ndarray:
    restored, intensity_scale = np.empty((len(downscaled), *size), np.int32), max(max_value, 1)
    for index, plane in enumerate(downscaled):
        image = torch.from_numpy(plane)[None, None] / intensity_scale
        image = method(SrMeasurement.from_images(image, size[1] / plane.shape[1], size=size))
        restored[index] = (
            (image[0, 0] * intensity_scale).nan_to_num().round().clamp(0, max_value).numpy()
        )
    return restored
