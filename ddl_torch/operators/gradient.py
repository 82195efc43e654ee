"""Finite differences."""

import torch
from torch import Tensor

from ddl_torch.operators.base import Operator


class Gradient(Operator):
    """Forward differences, (batch, channels, *space) to (batch, axes, channels, *space).

    The last difference along each axis is zero, so ||G||² < 4 * axes.

    Args:
        shape: The shape of one input, (channels, *space).
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.domain_shape = tuple(shape)
        self.range_shape = (len(shape) - 1, *shape)

    def _forward(self, x: Tensor) -> Tensor:
        differences = x.new_zeros(len(x), *self.range_shape)
        for axis, out in enumerate(differences.unbind(1), start=2):
            difference_count = x.shape[axis] - 1
            next_values, current_values = (
                x.narrow(axis, 1, difference_count),
                x.narrow(axis, 0, difference_count),
            )
            torch.sub(next_values, current_values, out=out.narrow(axis, 0, difference_count))
        return differences

    def _adjoint(self, y: Tensor) -> Tensor:
        image = y.new_zeros(len(y), *self.domain_shape)
        for axis, differences in enumerate(y.unbind(1), start=2):
            difference_count = image.shape[axis] - 1
            valid_differences = differences.narrow(axis, 0, difference_count)
            image.narrow(axis, 0, difference_count).sub_(valid_differences)
            image.narrow(axis, 1, difference_count).add_(valid_differences)
        return image
