"""Adjoints, compositions, sums and multiples of linear maps.

These are the expressions behind `operator.H`, `second @ first`, `first + second` and
`2 * operator`. `Operator` wraps them, so they depend only on the protocol `LinearExpression`.
"""

import cmath
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from ddl_torch.errors import InputError

LinearMap = Callable[[Tensor], Tensor]


class LinearExpression(Protocol):
    """The part of `Operator` that combinations use. Its members are documented there."""

    domain_shape: tuple[int, ...]
    range_shape: tuple[int, ...]
    is_real_only: bool

    @property
    def device(self) -> torch.device: ...

    def forward(self, x: Tensor) -> Tensor: ...

    def adjoint(self, y: Tensor) -> Tensor: ...

    def normal(self, x: Tensor) -> Tensor: ...

    def is_trainable(self) -> bool: ...

    def to(self, device: torch.device | str) -> Self: ...


@dataclass(frozen=True)
class _Operand:
    """Extends an operator to complex input, by real and imaginary part if it is real-only."""

    operator: LinearExpression

    def forward(self, x: Tensor) -> Tensor:
        return self._apply(self.operator.forward, x)

    def adjoint(self, y: Tensor) -> Tensor:
        return self._apply(self.operator.adjoint, y)

    def normal(self, x: Tensor) -> Tensor:
        return self._apply(self.operator.normal, x)

    def _apply(self, function: LinearMap, values: Tensor) -> Tensor:
        if self.operator.is_real_only and values.is_complex():
            values = values.resolve_conj()
            return torch.complex(function(values.real), function(values.imag))
        return function(values)


class _Combination:
    """Holds the operands of an expression, and moves them between devices."""

    is_real_only = False

    def __init__(self, *operators: LinearExpression) -> None:
        self.operators = operators
        self.operands = [_Operand(operator) for operator in operators]
        self.domain_shape = operators[0].domain_shape
        self.range_shape = operators[-1].range_shape

    @property
    def device(self) -> torch.device:
        devices = (operator.device for operator in self.operators)
        return max(devices, key=lambda device: device.type != "cpu")

    def is_trainable(self) -> bool:
        return any(operator.is_trainable() for operator in self.operators)

    def to(self, device: torch.device | str) -> Self:
        return type(self)(*(operator.to(device) for operator in self.operators))


class Adjoint(_Combination):
    """The adjoint Aᴴ of an operator A."""

    def __init__(self, operator: LinearExpression) -> None:
        super().__init__(operator)
        self.domain_shape, self.range_shape = operator.range_shape, operator.domain_shape

    def forward(self, x: Tensor) -> Tensor:
        return self.operands[0].adjoint(x)

    def adjoint(self, y: Tensor) -> Tensor:
        return self.operands[0].forward(y)

    def normal(self, x: Tensor) -> Tensor:
        return self.adjoint(self.forward(x))


class Composition(_Combination):
    """The operator that applies `first` and then `second`."""

    def __init__(self, first: LinearExpression, second: LinearExpression) -> None:
        if tuple(first.range_shape) != tuple(second.domain_shape):
            raise InputError(
                f"second @ first expects first.range_shape to equal second.domain_shape="
                f"{second.domain_shape}, got {first.range_shape}."
            )
        super().__init__(first, second)

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.operands
        return second.forward(first.forward(x))

    def adjoint(self, y: Tensor) -> Tensor:
        first, second = self.operands
        return first.adjoint(second.adjoint(y))

    def normal(self, x: Tensor) -> Tensor:
        first, second = self.operands
        return first.adjoint(second.normal(first.forward(x)))


class Sum(_Combination):
    """The sum of two operators that have equal domain shapes and equal range shapes."""

    def __init__(self, first: LinearExpression, second: LinearExpression) -> None:
        for name in ("domain_shape", "range_shape"):
            expected, actual = tuple(getattr(first, name)), tuple(getattr(second, name))
            if actual != expected:
                raise InputError(
                    f"first + second expects second.{name} to equal first.{name}={expected}, "
                    f"got {actual}."
                )
        super().__init__(first, second)

    def forward(self, x: Tensor) -> Tensor:
        first, second = self.operands
        return first.forward(x) + second.forward(x)

    def adjoint(self, y: Tensor) -> Tensor:
        first, second = self.operands
        return first.adjoint(y) + second.adjoint(y)

    def normal(self, x: Tensor) -> Tensor:
        return self.adjoint(self.forward(x))


class ScaledOperator(_Combination):
    """An operator multiplied by a finite real or complex `factor`."""

    def __init__(self, operator: LinearExpression, factor: complex) -> None:
        if not cmath.isfinite(factor):
            raise InputError(f"factor * operator expects a finite factor, got {factor}.")
        super().__init__(operator)
        self.factor = complex(factor) if factor.imag else float(factor.real)

    def forward(self, x: Tensor) -> Tensor:
        return self.factor * self.operands[0].forward(x)

    def adjoint(self, y: Tensor) -> Tensor:
        return self.operands[0].adjoint(self.factor.conjugate() * y)

    def normal(self, x: Tensor) -> Tensor:
        # One factor on each side: the square of an extreme factor would leave float32's range.
        return abs(self.factor) * self.operands[0].normal(abs(self.factor) * x)

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self.operators[0].to(device), self.factor)
