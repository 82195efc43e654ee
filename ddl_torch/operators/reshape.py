"""A change of shape, to connect operators."""

import math

from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.operators.base import Operator


class Reshape(Operator):
    """A change of shape that keeps the row-major order of the elements.

    Args:
        domain_shape: The shape of one input.
        range_shape: The shape of one output, with the same number of elements.
    """

    def __init__(self, domain_shape: tuple[int, ...], range_shape: tuple[int, ...]) -> None:
        self.domain_shape, self.range_shape = tuple(domain_shape), tuple(range_shape)
        if math.prod(domain_shape) != math.prod(range_shape):
            raise InputError(
                f"range_shape must have the {math.prod(domain_shape)} elements of "
                f"domain_shape={self.domain_shape}, got {self.range_shape}."
            )

    def _forward(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), *self.range_shape).clone()  # callers may modify it in place

    def _adjoint(self, y: Tensor) -> Tensor:
        return y.reshape(len(y), *self.domain_shape).clone()
