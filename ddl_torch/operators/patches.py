"""Overlapping patches of an image, or blocks of a volume."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch.operators.base import Operator


class Patches(Operator):
    """Patch extraction, (batch, channels, *size) to (batch, patches, channels * pixels).

    Patches are in row-major order. The image is zero-padded at the end of an axis that they do not
    cover exactly.

    Args:
        shape: The shape of one input, (channels, *size).
        patch: The patch length in pixels, for all axes or for each.
        stride: The distance between patches in pixels, for all axes or for each. At most `patch`.
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        patch: int | tuple[int, ...],
        stride: int | tuple[int, ...] = 1,
    ) -> None:
        channels, *size = shape
        self.patch, self.stride = (
            (value,) * len(size) if isinstance(value, int) else value for value in (patch, stride)
        )
        axes = list(zip(size, self.patch, self.stride, strict=True))
        if not all(1 <= step <= patch_length <= length for length, patch_length, step in axes):
            raise ValueError(
                f"patch={patch} and stride={stride} must satisfy "
                f"1 <= stride <= patch <= size={tuple(size)} on every axis."
            )
        self._patch_counts = [
            -((patch_length - length) // step) + 1 for length, patch_length, step in axes
        ]
        self._padded_size = [
            length + (patch_length - length) % step for length, patch_length, step in axes
        ]
        self.domain_shape = tuple(shape)
        self.range_shape = (math.prod(self._patch_counts), channels * math.prod(self.patch))

    def average(self, patches: Tensor) -> Tensor:
        """Assemble images in which each pixel is the mean of the patches that cover it.

        Args:
            patches: Flattened patches, (batch, patches, channels * pixels).

        Returns:
            Images, (batch, channels, *size).
        """
        coverage = torch.ones((), dtype=torch.long, device=patches.device)
        axes = zip(self.domain_shape[1:], self.patch, self.stride, self._patch_counts, strict=True)
        for length, patch_length, step, patch_count in axes:
            pixels = torch.arange(length, device=patches.device)
            first_patch, last_patch = (pixels - patch_length) // step + 1, pixels // step
            coverage = coverage[..., None] * (
                last_patch.clamp(max=patch_count - 1) - first_patch.clamp(min=0) + 1
            )
        return self.adjoint(patches) / coverage

    def _forward(self, x: Tensor) -> Tensor:
        paddings = [
            padded_length - length
            for padded_length, length in zip(self._padded_size, x.shape[2:], strict=True)
        ]
        x = functional.pad(x, [edge for padding in reversed(paddings) for edge in (0, padding)])
        for axis, (patch_length, step) in enumerate(
            zip(self.patch, self.stride, strict=True), start=2
        ):
            x = x.unfold(axis, patch_length, step)
        return x.movedim(1, 1 + len(self.patch)).reshape(len(x), *self.range_shape)

    def _adjoint(self, y: Tensor) -> Tensor:
        # Overlap-add along one axis at a time is three times as fast as `fold`, and has no limit
        # on the number of axes.
        axis_count = len(self.patch)
        y = y.reshape(len(y), *self._patch_counts, self.domain_shape[0], *self.patch).movedim(
            axis_count + 1, 1
        )
        for axis, (length, step) in enumerate(
            zip(self._padded_size, self.stride, strict=True), start=2
        ):
            planes = y.unbind(axis_count + 2)
            y = y.new_zeros(*planes[0].shape[:axis], length, *planes[0].shape[axis + 1 :])
            for offset, plane in enumerate(planes):
                indices = slice(offset, offset + plane.shape[axis] * step, step)
                y[(slice(None),) * axis + (indices,)].add_(plane)
        return y[tuple(map(slice, (len(y), *self.domain_shape)))]
