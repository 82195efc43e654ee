"""The operators of denoising and inpainting."""

import torch
from torch import Tensor

from ddl_torch.operators.base import Operator


class Identity(Operator):
    """The identity map, which returns a copy of its input.

    Args:
        shape: The shape of one item, without the batch axis.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.domain_shape = self.range_shape = tuple(shape)

    def _forward(self, x: Tensor) -> Tensor:
        return x.clone()  # callers may change a result in place

    def _adjoint(self, y: Tensor) -> Tensor:
        return self._forward(y)

    _normal = _forward


class Mask(Operator):
    """A diagonal operator that sets unknown pixels to zero.

    Args:
        known: True at the pixels to keep, (batch or 1, channels, *space).
    """

    def __init__(self, known: Tensor) -> None:
        self.known = known.bool()
        self.domain_shape = self.range_shape = tuple(known.shape[1:])

    def _forward(self, x: Tensor) -> Tensor:
        return torch.where(self.known.to(x.device), x, 0)  # multiplying would propagate NaN

    def _adjoint(self, y: Tensor) -> Tensor:
        return self._forward(y)

    _normal = _forward

    def _create_initial_value(self) -> Tensor:
        return self.known.float()
