"""The interface that every linear map shares."""

from abc import ABC, abstractmethod
from copy import copy
from numbers import Complex
from typing import Any, Self

import torch
from torch import Tensor

from ddl_torch._utils.devices import disable_autocast
from ddl_torch.errors import InputError
from ddl_torch.operators import algebra
from ddl_torch.operators.algebra import LinearExpression, LinearMap
from ddl_torch.operators.functions import FunctionExpression


class _AdjointBackward(torch.autograd.Function):
    """Differentiate a linear map through its adjoint, so that autograd stores nothing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: LinearMap, transpose: LinearMap) -> Tensor:
        ctx.maps = transpose, apply
        ctx.real_input = not x.is_complex()
        return apply(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        result = _AdjointBackward.apply(gradient, *ctx.maps)
        return result.real if ctx.real_input else result, None, None


class Operator(ABC):
    """A batched linear map A with an exact adjoint. A call never changes it.

    Subclasses set the two shapes, which leave out the batch axis, and implement `_forward` and
    `_adjoint`; `from_functions` needs no subclass. Results follow the device and precision of the
    input. Operators combine as matrices do.

    Example:
        >>> from ddl_torch.operators import Gradient, Identity
        >>> gradient = Gradient((1, 8, 8))
        >>> system = Identity((1, 8, 8)) + 2 * gradient.H @ gradient
        >>> system
        Sum((1, 8, 8) -> (1, 8, 8))
        >>> system(torch.ones(1, 1, 8, 8)).unique()
        tensor([1.])
    """

    domain_shape: tuple[int, ...]
    range_shape: tuple[int, ...]
    # Whether both directions take only real input. Combinations then split complex input.
    is_real_only: bool = False
    # Makes NumPy's scalars defer to `__rmul__`.
    __array_ufunc__ = None

    @staticmethod
    def from_functions(
        forward: LinearMap,
        adjoint: LinearMap | None = None,
        *,
        domain_shape: tuple[int, ...],
        dtype: torch.dtype | None = None,
        device: torch.device | str = "cpu",
    ) -> Operator:
        """Create an operator from batched functions of tensors, and test them on random input.

        Args:
            forward: A linear function from (batch, *domain_shape) to (batch, *range_shape).
                Tensors inside it are constants and receive no gradients.
            adjoint: Its conjugate transpose. By default, autograd derives it.
            domain_shape: The shape of one input, such as (channels, H, W).
            dtype: The dtype that `forward` takes. By default it is inferred: the domain is complex
                if `forward` returns complex values, unless a function takes or returns only real
                images. Pass `torch.float32` for real images with complex data.
            device: The device that the functions compute on.

        Returns:
            The operator, which takes input of any precision on `device`.

        Raises:
            InputError: If `forward` is not linear or not batched, or if `adjoint` fails the
                dot-product test. The message has the measured error.

        Example:
            >>> operator = Operator.from_functions(lambda x: x.cumsum(-1), domain_shape=(3,))
            >>> operator.adjoint(torch.ones(1, 3))
            tensor([[3., 2., 1.]])
        """
        return _ExpressionOperator(
            FunctionExpression(forward, adjoint, domain_shape, dtype, device)
        )

    @abstractmethod
    def _forward(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _adjoint(self, y: Tensor) -> Tensor: ...

    def _normal(self, x: Tensor) -> Tensor:
        return self._adjoint(self._forward(x))

    def is_trainable(self) -> bool:
        """Return whether the operator's tensors need gradients, so that autograd must trace it."""
        return False

    def _create_initial_value(self) -> Tensor:
        """Return a fixed initial value for power iteration, with one item per distinct map."""
        generator = torch.Generator().manual_seed(0)
        return torch.rand(1, *self.domain_shape, generator=generator).to(self.device)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the operator.

        Args:
            x: Input, (batch, *domain_shape).

        Returns:
            Ax, (batch, *range_shape).
        """
        return self._apply("x", x, self.domain_shape, self._forward, self._adjoint)

    def adjoint(self, y: Tensor) -> Tensor:
        """Apply the conjugate transpose of the operator.

        Args:
            y: Input, (batch, *range_shape).

        Returns:
            Aᴴy, (batch, *domain_shape).
        """
        return self._apply("y", y, self.range_shape, self._adjoint, self._forward)

    def normal(self, x: Tensor) -> Tensor:
        """Apply the operator and then its adjoint.

        Args:
            x: Input, (batch, *domain_shape).

        Returns:
            AᴴAx, in the shape of `x`.
        """
        return self._apply("x", x, self.domain_shape, self._normal, self._normal)

    def __call__(self, x: Tensor) -> Tensor:
        return self.forward(x)

    @torch.no_grad()
    def norm(self, steps: int = 30, initial_value: Tensor | None = None) -> float:
        """Estimate the largest singular value over the batch, from below, by power iteration.

        Args:
            steps: The number of iterations.
            initial_value: The first iterate, (batch, *domain_shape). By default a fixed random one.
        """
        x = self._create_initial_value() if initial_value is None else initial_value
        for _ in range(steps):
            norms = torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)
            x = self.normal(x / torch.where(norms > 0, norms, 1))
        return float(torch.linalg.vector_norm(x.flatten(1), dim=1).max().sqrt())

    @property
    def device(self) -> torch.device:
        """The device of the operator's tensors, or the CPU if it has none."""
        members = (value for value in vars(self).values() if isinstance(value, Tensor | Operator))
        return next((member.device for member in members), torch.device("cpu"))

    def to(self, device: torch.device | str) -> Self:
        """Return a copy on another device. This operator is unchanged.

        Args:
            device: The device for the copy's tensors.
        """
        result = copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor | Operator):
                setattr(result, name, value.to(torch.device(device)))
        return result

    @property
    def H(self) -> Operator:
        """The adjoint, as an operator."""
        return _ExpressionOperator(algebra.Adjoint(self))

    def __matmul__(self, first: Operator) -> Operator:
        if not isinstance(first, Operator):
            return NotImplemented
        return _ExpressionOperator(algebra.Composition(first, self))

    def __add__(self, second: Operator) -> Operator:
        if not isinstance(second, Operator):
            return NotImplemented
        return _ExpressionOperator(algebra.Sum(self, second))

    def __sub__(self, second: Operator) -> Operator:
        return self + -second

    def __neg__(self) -> Operator:
        return -1 * self

    def __mul__(self, factor: complex) -> Operator:
        if not isinstance(factor, Complex):
            return NotImplemented
        return _ExpressionOperator(algebra.ScaledOperator(self, factor))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"{self._name}({tuple(self.domain_shape)} -> {tuple(self.range_shape)})"

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _apply(
        self, name: str, x: Tensor, shape: tuple[int, ...], apply: LinearMap, transpose: LinearMap
    ) -> Tensor:
        if not isinstance(x, Tensor):
            raise InputError(f"{self._name} expects {name} to be a tensor, got {type(x).__name__}")
        if tuple(x.shape[1:]) != shape:
            expected = ", ".join(map(str, ("batch", *shape)))
            raise InputError(
                f"{self._name} expects {name} of shape ({expected}), got {tuple(x.shape)}"
            )
        with disable_autocast(x.device):
            if self.is_trainable() or not (torch.is_grad_enabled() and x.requires_grad):
                return apply(x)
            return _AdjointBackward.apply(x, apply, transpose)


class _ExpressionOperator(Operator):
    """Gives an expression the shape checks, the gradients and the algebra of an operator."""

    def __init__(self, expression: LinearExpression) -> None:
        self.expression, self.is_real_only = expression, expression.is_real_only
        self.domain_shape, self.range_shape = expression.domain_shape, expression.range_shape

    def _forward(self, x: Tensor) -> Tensor:
        return self.expression.forward(x)

    def _adjoint(self, y: Tensor) -> Tensor:
        return self.expression.adjoint(y)

    def _normal(self, x: Tensor) -> Tensor:
        return self.expression.normal(x)

    def is_trainable(self) -> bool:
        return self.expression.is_trainable()

    @property
    def device(self) -> torch.device:
        return self.expression.device

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self.expression.to(device))

    @property
    def _name(self) -> str:
        return type(self.expression).__name__
