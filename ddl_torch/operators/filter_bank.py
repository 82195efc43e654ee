"""Undecimated separable transforms: stationary wavelets and the sliding-window DCT."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch._utils.devices import copy_to_device
from ddl_torch.operators.base import Operator

_SQRT_3 = math.sqrt(3)
_LOW_PASS_FILTERS = {
    "haar": (1.0, 1.0),
    "db2": (1 + _SQRT_3, 3 + _SQRT_3, 3 - _SQRT_3, 1 - _SQRT_3),
}


def create_wavelet_filters(name: str) -> Tensor:
    """Create a wavelet's filter pair, scaled so that the power responses sum to 1.

    Args:
        name: "haar" or "db2".

    Returns:
        The low-pass and the high-pass filter, (2, taps).
    """
    low_pass = torch.tensor(_LOW_PASS_FILTERS[name], dtype=torch.float64)
    return (
        torch.stack([low_pass, low_pass.flip(0) * (-1) ** torch.arange(len(low_pass))])
        / low_pass.sum()
    )


def create_cosine_filters(tap_count: int) -> Tensor:
    """Create the DCT-II basis as filters, scaled so that the power responses sum to 1.

    Args:
        tap_count: The length of each filter, which is also the number of filters.

    Returns:
        One filter per row, (tap_count, tap_count).
    """
    index = torch.arange(tap_count, dtype=torch.float64)
    return (
        functional.normalize(torch.outer(index, index + 0.5).mul(math.pi / tap_count).cos())
        / tap_count**0.5
    )


class FilterBank(Operator):
    """Undecimated detail bands, (batch, channels, *space) to (batch, bands, channels, *space).

    Each level applies all separable products of the filters to the previous level's low-pass band,
    with twice the dilation. The output is zero where a filter would extend past the image, so ||W||
    <= 1. An axis shorter than the coarsest filter is not filtered.

    Args:
        shape: The shape of one input, (channels, *space).
        filters: One filter per row, (filters, taps). The first is the low-pass filter.
        levels: The number of decomposition levels.

    Attributes:
        band_levels: The level of each band, (bands,). Level 0 is the finest.
    """

    def __init__(self, shape: Sequence[int], filters: Tensor, levels: int = 1) -> None:
        self.filters, self.levels = filters, levels
        filter_count, self._tap_count = filters.shape
        filter_extent = (self._tap_count - 1) * (2**levels - 1)
        self.axes = [
            axis - len(shape) for axis in range(1, len(shape)) if shape[axis] > filter_extent
        ]
        self._bands_per_level = filter_count ** len(self.axes) - 1
        self.band_levels = torch.arange(levels).repeat_interleave(self._bands_per_level)
        self.domain_shape, self.range_shape = tuple(shape), (levels * self._bands_per_level, *shape)

    def _forward(self, x: Tensor) -> Tensor:
        result, filters = x.new_zeros(len(x), *self.range_shape), copy_to_device(self.filters, x)
        bands = x[:, None]
        for level in range(self.levels):
            bands = bands[:, :1]
            for axis in self.axes:
                shifted = torch.stack(list(self._iterate_shifts(bands, axis, level)), 1)
                bands = (filters @ shifted.flatten(2)).view(len(x), -1, *shifted.shape[3:])
            self._get_valid_region(result, level).copy_(bands[:, 1:])
        return result

    def _adjoint(self, y: Tensor) -> Tensor:
        filters = copy_to_device(self.filters, y)
        low_pass = y.new_zeros(len(y), 1, *self._get_valid_region(y, self.levels - 1).shape[2:])
        for level in reversed(range(self.levels)):
            low_pass = torch.cat([low_pass, self._get_valid_region(y, level)], 1)
            for axis in reversed(self.axes):
                contributions = filters.T @ low_pass.view(len(y), len(filters), -1)
                contributions = contributions.view(len(y), self._tap_count, -1, *low_pass.shape[2:])
                shape = [len(y), *contributions.shape[2:]]
                shape[axis] += (self._tap_count - 1) * 2**level
                low_pass = y.new_zeros(shape)
                for tap, shifted in enumerate(self._iterate_shifts(low_pass, axis, level)):
                    shifted.add_(contributions[:, tap])
        return low_pass[:, 0]

    def _iterate_shifts(self, bands: Tensor, axis: int, level: int) -> Iterator[Tensor]:
        valid_length = bands.shape[axis] - (self._tap_count - 1) * 2**level
        return (bands.narrow(axis, tap * 2**level, valid_length) for tap in range(self._tap_count))

    def _get_valid_region(self, bands: Tensor, level: int) -> Tensor:
        """Return the view of a level's bands in which its filters lie within the image."""
        region = bands.narrow(1, level * self._bands_per_level, self._bands_per_level)
        for axis in self.axes:
            region = region.narrow(
                axis, 0, region.shape[axis] - (self._tap_count - 1) * (2 ** (level + 1) - 1)
            )
        return region
