"""A linear map defined by the user's functions, with checks of linearity and of the adjoint."""

from copy import deepcopy
from numbers import Integral
from types import MethodType
from typing import Self

import torch
from torch import Tensor, nn

from ddl_torch.errors import InputError
from ddl_torch.operators.algebra import LinearMap

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
# This allows for TF32 convolutions; a wrong border or scale gives 1e-2 or more.
_RELATIVE_TOLERANCE = 2e-3
_TEST_BATCH_SIZE = 3


class FunctionExpression:
    """The expression behind `Operator.from_functions`, which documents the arguments."""

    def __init__(
        self,
        forward: LinearMap,
        adjoint: LinearMap | None,
        domain_shape: tuple[int, ...],
        dtype: torch.dtype | None,
        device: torch.device | str,
    ) -> None:
        _validate_arguments(forward, adjoint, domain_shape, dtype)
        self._forward, self._adjoint = forward, adjoint
        self.domain_shape = tuple(map(int, domain_shape))
        self.device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
        self.dtype = dtype or self._infer_dtype()
        x = self._draw_samples(self.domain_shape, self.dtype)
        y = self._call_checked("forward", forward, x)
        self.range_shape, self._range_dtype = tuple(y.shape[1:]), y.dtype
        self.is_real_only = not (x.is_complex() or y.is_complex())
        self._check_linearity(x, y)
        self._check_adjoint(x, y)

    def forward(self, x: Tensor) -> Tensor:
        return _match_precision(
            _call_and_copy(self._forward, self._convert_argument("x", x, self.dtype)), x
        )

    def adjoint(self, y: Tensor) -> Tensor:
        converted = self._convert_argument("y", y, self._range_dtype)
        if self._adjoint is None:
            zeros = converted.new_zeros(len(y), *self.domain_shape, dtype=self.dtype)
            return _match_precision(self._backpropagate(zeros, converted), y)
        x = _call_and_copy(self._adjoint, converted)
        # On a real domain, the adjoint is the real part of the complex one.
        return _match_precision(x if self.dtype.is_complex else x.real.contiguous(), y)

    def normal(self, x: Tensor) -> Tensor:
        if self._adjoint is None:
            return _match_precision(
                self._backpropagate(self._convert_argument("x", x, self.dtype)), x
            )
        return self.adjoint(self.forward(x))

    def is_trainable(self) -> bool:
        return False

    def to(self, device: torch.device | str) -> Self:
        if torch.empty(0, device=device).device == self.device:
            return self
        copies: dict[int, object] = {}
        forward = _move_function(self._forward, device, copies)
        adjoint = self._adjoint and _move_function(self._adjoint, device, copies)
        return type(self)(forward, adjoint, self.domain_shape, self.dtype, device)

    def _convert_argument(self, name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Cast an argument to the dtype that the user's function takes."""
        if values.device != self.device:
            raise InputError(
                f"{name} must be on the operator's device {self.device}, got {values.device}; "
                "move one of them with .to(device)."
            )
        if not (values.is_floating_point() or (values.is_complex() and dtype.is_complex)):
            expected = "floating-point or complex" if dtype.is_complex else "real floating-point"
            raise InputError(
                f"{name} must have a {expected} dtype, as the operator has dtype={self.dtype}; "
                f"got {values.dtype}."
            )
        return values.detach().to(dtype).resolve_conj().contiguous()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _backpropagate(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """Return Aᴴy by autograd, or AᴴAx without `y`."""
        x = x.clone().requires_grad_()
        output = self._forward(x)
        (gradient,) = torch.autograd.grad(output, x, (output.detach() if y is None else y).clone())
        return gradient.resolve_conj().contiguous()

    def _infer_dtype(self) -> torch.dtype:
        """Return the first dtype that `forward` accepts, promoted if the domain can be complex."""
        errors = []
        for dtype in _DTYPES:
            x = self._draw_samples(self.domain_shape, dtype)
            try:
                y = self._call_checked("forward", self._forward, x)
            except InputError as error:
                errors.append(error)
                continue
            promote = y.is_complex() and self._supports_complex_domain(x.to(dtype.to_complex()))
            return dtype.to_complex() if promote else dtype
        raise errors[0]

    def _supports_complex_domain(self, x: Tensor) -> bool:
        try:
            y = self._call_checked("forward", self._forward, x)
        except InputError:
            return False
        return not self._adjoint or self._call_checked("adjoint", self._adjoint, y).is_complex()

    def _draw_samples(self, shape: tuple[int, ...], dtype: torch.dtype, seed: int = 0) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        samples = torch.randn(_TEST_BATCH_SIZE, *shape, dtype=dtype, generator=generator)
        return samples.to(self.device)

    def _call_checked(self, name: str, function: LinearMap, values: Tensor) -> Tensor:
        """Call a user's function, and check that it maps a batch to a batch of finite values."""
        argument = values.clone()
        description = f"input of shape {tuple(values.shape)}, {values.dtype}, on {values.device}"
        try:
            with torch.no_grad():
                result = function(argument)
        except Exception as error:
            raise InputError(
                f"{name} must accept {description}, but raised {type(error).__name__}: {error}. "
                "The first axis is the batch; check domain_shape, dtype and device."
            ) from error
        if not isinstance(result, Tensor):
            raise InputError(f"{name} must return a tensor, got {type(result).__name__}.")
        if result.ndim < 2 or len(result) != len(values):
            raise InputError(
                f"{name} must return shape ({len(values)}, ...) for {description}, "
                f"got {tuple(result.shape)}. The first axis is the batch."
            )
        if result.dtype not in _DTYPES or result.device != values.device:
            raise InputError(
                f"{name} must return 32-bit or 64-bit real or complex values on {values.device}, "
                f"got {result.dtype} on {result.device}."
            )
        if not result.isfinite().all():
            raise InputError(f"{name} must be linear, but returned NaN or infinity.")
        if not torch.equal(argument, values):
            raise InputError(f"{name} must not modify its input in place.")
        return result

    def _check_linearity(self, x: Tensor, y: Tensor) -> None:
        """Check that a linear combination of the items of `x` maps to that of the items of `y`."""
        if not y.any():
            raise InputError("forward must not be the zero map, but returned only zeros.")
        weights = x.real.new_tensor([0.7, -1.9, 0.4])
        x_sum, expected = ((batch.movedim(0, -1) * weights).sum(-1)[None] for batch in (x, y))
        actual = self._call_checked("forward", self._forward, x_sum)
        if not (error := _compute_relative_error(actual, expected)) <= _RELATIVE_TOLERANCE:
            raise InputError(
                "forward must be linear and treat the items of a batch independently: the relative "
                f"error of superposition is {error:.2g}, expected at most {_RELATIVE_TOLERANCE:g}."
            )

    def _check_adjoint(self, x: Tensor, forward_x: Tensor) -> None:
        """Compare Re⟨Ax, y⟩ with Re⟨x, Aᴴy⟩ for all pairs of random items."""
        y = self._draw_samples(self.range_shape, self._range_dtype, seed=1)
        if self._adjoint is None:
            try:
                adjoint_y = self.adjoint(y)
            except (RuntimeError, TypeError) as cause:
                raise InputError(
                    f"adjoint=None needs a forward that autograd can differentiate, but it raised "
                    f"{type(cause).__name__}: {cause}. Pass the adjoint."
                ) from cause
        else:
            adjoint_y = self._call_checked("adjoint", self._adjoint, y)
        if adjoint_y.shape != x.shape:
            raise InputError(
                f"adjoint must return (batch, *domain_shape) = {tuple(x.shape)}, "
                f"got {tuple(adjoint_y.shape)}."
            )
        expected, actual = _compute_products(forward_x, y), _compute_products(x, adjoint_y)
        if not (error := _compute_relative_error(actual, expected)) <= _RELATIVE_TOLERANCE:
            subject = "adjoint" if self._adjoint else "adjoint=None: autograd's gradient of forward"
            raise InputError(
                f"{subject} fails the dot-product test: <x, adjoint(y)> differs from "
                f"<forward(x), y> by a relative error of {error:.2g}, expected at most "
                f"{_RELATIVE_TOLERANCE:g}. Their ratio is "
                f"{float(actual.norm() / expected.norm()):.3g}."
            )


def _validate_arguments(
    forward: object, adjoint: object, domain_shape: object, dtype: torch.dtype | None
) -> None:
    if not callable(forward):
        raise InputError(f"forward must be callable, got {type(forward).__name__}.")
    if not (adjoint is None or callable(adjoint)):
        raise InputError(f"adjoint must be callable or None, got {type(adjoint).__name__}.")
    lengths = domain_shape if isinstance(domain_shape, tuple | list) else ()
    if not lengths or not all(isinstance(n, Integral) and int(n) > 0 for n in lengths):
        raise InputError(f"domain_shape must be a tuple of positive integers, got {domain_shape}.")
    if dtype is not None and dtype not in _DTYPES:
        raise InputError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, got {dtype}.")


@torch.no_grad()
def _call_and_copy(function: LinearMap, values: Tensor) -> Tensor:
    """Return the result in new memory, since solvers modify results in place."""
    return function(values).clone(memory_format=torch.contiguous_format).resolve_conj()


def _match_precision(result: Tensor, argument: Tensor) -> Tensor:
    dtype = torch.promote_types(argument.dtype.to_real(), torch.float32)
    return result.to(dtype.to_complex() if result.is_complex() else dtype)


def _move_function(
    function: LinearMap, device: torch.device | str, copies: dict[int, object]
) -> LinearMap:
    """Copy a module, or the module of a bound method, to `device`. A closure cannot be moved."""
    owner = function.__self__ if isinstance(function, MethodType) else function
    if not isinstance(owner, nn.Module):
        return function
    module_copy = deepcopy(owner, copies).to(device)
    return (
        MethodType(function.__func__, module_copy)
        if isinstance(function, MethodType)
        else module_copy
    )


def _compute_products(first: Tensor, second: Tensor) -> Tensor:
    """Return Re⟨first[i], second[j]⟩ for all items i and j."""
    rows, columns = (batch.flatten(1).cpu().to(torch.complex128) for batch in (first, second))
    return (rows @ columns.mH).real


def _compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    if actual.shape != expected.shape:
        return torch.inf
    actual, expected = (values.cpu().to(torch.complex128) for values in (actual, expected))
    return float((actual - expected).norm() / expected.norm())
