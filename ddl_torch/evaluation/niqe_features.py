"""The statistics of 96 x 96 blocks that NIQE compares (Mittal, Soundararajan and Bovik 2013)."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch.operators import resize

BLOCK_SIZE, FEATURE_COUNT = 96, 36

_NEIGHBOUR_OFFSETS = (0, 1), (1, 0), (1, 1), (1, -1)
_FLAT_DEVIATION = 1e-4  # in grey levels: a local deviation that is only rounding error
_MAX_FLAT_FRACTION = 0.75


class BlockFeatures(NamedTuple):
    """The statistics of an image's blocks.

    Attributes:
        features: The NIQE features, (blocks, 36).
        sharpness: The mean local standard deviation in grey levels, (blocks,).
    """

    features: Tensor
    sharpness: Tensor


def extract_block_features(image: Tensor) -> BlockFeatures:
    """Compute the features of every block that is not mostly flat.

    Args:
        image: Image, (H, W), from 0 to 1. It is quantised to 8 bits.
    """
    height, width = (length // BLOCK_SIZE * BLOCK_SIZE for length in image.shape)
    grey = (255 * image.detach().cpu().double()[:height, :width]).round().clamp(0, 255)
    if not grey.numel():
        return BlockFeatures(grey.new_zeros(0, FEATURE_COUNT), grey.new_zeros(0))
    fine, deviation = _compute_mscn_blocks(grey, BLOCK_SIZE)
    coarse, _ = _compute_mscn_blocks(
        resize(grey[None, None], (height // 2, width // 2))[0, 0], BLOCK_SIZE // 2
    )
    features = torch.cat([_compute_features(fine), _compute_features(coarse)], 1)
    flat_fraction = (deviation < _FLAT_DEVIATION).double().mean((1, 2))
    is_usable = (flat_fraction <= _MAX_FLAT_FRACTION) & features.isfinite().all(1)
    return BlockFeatures(features[is_usable], deviation.mean((1, 2))[is_usable])


def _compute_mscn_blocks(grey: Tensor, block_size: int) -> tuple[Tensor, Tensor]:
    """Return the blocks of (x - mean) / (deviation + 1), and those of the local deviation."""
    taps = torch.exp(-((torch.arange(-3, 4).double() / (7 / 6)) ** 2) / 2)
    taps /= taps.sum()
    padded = functional.pad(torch.stack([grey, grey**2]), (3,) * 4, "replicate")
    mean, mean_square = (padded.unfold(2, 7, 1) @ taps).unfold(1, 7, 1) @ taps
    deviation, centred = (mean_square - mean**2).abs().sqrt(), grey - mean
    # Rounding error must not give flat pixels a sign.
    normalised = centred.where(centred.abs() > 1e-9, 0) / (deviation + 1)
    mscn_blocks, deviation_blocks = (
        torch.stack([normalised, deviation])
        .unfold(1, block_size, block_size)
        .unfold(2, block_size, block_size)
    )
    return mscn_blocks.flatten(0, 1), deviation_blocks.flatten(0, 1)


def _compute_features(blocks: Tensor) -> Tensor:
    shape, left, right = _fit_asymmetric_gaussian(blocks)
    columns = [shape, (left + right) / 2]
    for shift in _NEIGHBOUR_OFFSETS:
        shape, left, right = _fit_asymmetric_gaussian(blocks * blocks.roll(shift, (1, 2)))
        columns += [shape, (right - left) * _gamma(2 / shape) / _gamma(1 / shape), left, right]
    return torch.stack(columns, 1)


def _fit_asymmetric_gaussian(blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Estimate the shape and both scales of each block's distribution from its moments."""
    values = blocks.flatten(1)
    squares = values.square()
    left, right = (
        ((squares * mask).sum(1) / mask.sum(1)).sqrt() for mask in (values < 0, values > 0)
    )
    skew = left / right
    ratio = values.abs().mean(1).square() / squares.mean(1)
    ratio = ratio * (skew**3 + 1) * (skew + 1) / (skew**2 + 1) ** 2
    shapes, ratios = _tabulate_moment_ratios()
    shape = shapes[(ratios - ratio[:, None]).abs().argmin(1)]
    width = (_gamma(1 / shape) / _gamma(3 / shape)).sqrt()
    return shape, left * width, right * width


@cache
def _tabulate_moment_ratios() -> tuple[Tensor, Tensor]:
    """Return shapes from 0.2 to 10, and E|x|² / E(x²) for each."""
    shapes = torch.arange(200, 10001).double() / 1000
    return shapes, _gamma(2 / shapes) ** 2 / (_gamma(1 / shapes) * _gamma(3 / shapes))


def _gamma(values: Tensor) -> Tensor:
    return values.lgamma().exp()
