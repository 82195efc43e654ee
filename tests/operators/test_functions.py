"""`Operator.from_functions`: adjoints by autograd, inferred dtypes, and rejected functions."""

import doctest

import numpy as np
import pytest
import torch

from ddl_torch.errors import InputError
from ddl_torch.operators import Operator, base

SHAPE = (1, 6, 8)


def draw_normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128])
def test_autograd_adjoint_is_conjugate_transpose_in_inference_mode(dtype):
    matrix = draw_normal(5, 48, dtype=dtype)
    operator = Operator.from_functions(lambda x: x.flatten(1) @ matrix.T, domain_shape=SHAPE)
    with torch.inference_mode():
        y = draw_normal(2, 5, dtype=torch.complex64 if dtype.is_complex else torch.float32)
        actual = operator.adjoint(y)
    expected = (y.to(dtype) @ matrix.conj()).view(2, *SHAPE).to(y.dtype)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("forward", "adjoint", "dtype", "expected"),
    [
        (torch.fft.fft2, None, None, torch.complex64),
        (torch.fft.fft2, None, torch.float32, torch.float32),
        (torch.fft.rfft2, None, None, torch.float32),
        (torch.fft.fft2, lambda y: 48 * torch.fft.ifft2(y).real, None, torch.float32),
        (torch.fft.fft2, lambda y: 48 * torch.fft.ifft2(y), torch.float32, torch.float32),
    ],
)
def test_domain_of_complex_data_is_real_or_complex(forward, adjoint, dtype, expected):
    operator = Operator.from_functions(forward, adjoint, domain_shape=SHAPE, dtype=dtype)
    x, y = (
        draw_normal(1, *SHAPE, dtype=expected),
        draw_normal(1, *operator.range_shape, dtype=torch.complex64),
    )
    adjoint_y = operator.adjoint(y)
    assert adjoint_y.dtype == expected
    products = (y.conj() * forward(x)).sum().real, (adjoint_y.conj() * x).sum().real
    torch.testing.assert_close(*products, rtol=1e-4, atol=1e-4)


def test_result_does_not_alias_input():
    x = torch.ones(1, *SHAPE)
    Operator.from_functions(lambda x: x, lambda y: y, domain_shape=SHAPE)(x).zero_()
    assert x.all()


@pytest.mark.parametrize(
    ("forward", "adjoint", "message"),
    [
        (lambda x: x, lambda y: 1.5 * y, "dot-product test.*error of 0.5,.*ratio is 1.5"),
        (lambda x: x.roll(1, -1), lambda y: y.roll(1, -1), "adjoint fails the dot-product test"),
        (lambda x: 1j * x, lambda y: 1j * y, "dot-product test.*error of 2,"),
        (lambda x: x + x.detach(), None, "autograd's gradient.*error of 0.5,"),
        (torch.relu, None, r"must be linear.*superposition is \d"),
        (lambda x: x + 0.1, None, "must be linear"),
        (lambda x: x - x.mean(0), None, "items of a batch independently"),
        (lambda x: x / 0, None, "NaN or infinity"),
        (lambda x: 0 * x, None, "only zeros"),
        (lambda x: x.mul_(2), None, "in place"),
        (lambda x: x.numpy(), None, "forward must return a tensor, got ndarray"),
        (lambda x: torch.from_numpy(np.cumsum(x.numpy(), -1)), None, "Pass the adjoint"),
        (lambda x: x.flatten(), None, r"shape \(3, ...\).*got \(144,\)"),
        (lambda x: x @ torch.ones(7, 7), None, r"forward must accept input of shape \(3, 1, 6, 8"),
        (lambda x: x.long(), None, "got torch.int64"),
        (lambda x: x.to("meta"), None, "values on cpu, got torch.float32 on meta"),
        (lambda x: x, lambda y: y[:, 0], r"adjoint must return.*\(3, 1, 6, 8\), got \(3, 6, 8\)"),
        (torch.ones(3), None, "forward must be callable, got Tensor"),
    ],
)
def test_rejects_invalid_functions(forward, adjoint, message):
    with pytest.raises(InputError, match=message):
        Operator.from_functions(forward, adjoint, domain_shape=SHAPE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"domain_shape": 8}, "domain_shape must be a tuple of positive integers, got 8"),
        ({"domain_shape": (1, 0)}, r"domain_shape .* got \(1, 0\)"),
        ({"domain_shape": SHAPE, "dtype": torch.int32}, "dtype must be one of.*got torch.int32"),
    ],
)
def test_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        Operator.from_functions(torch.neg, **arguments)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.ones(SHAPE), r"x of shape \(batch, 1, 6, 8\), got \(1, 6, 8\)"),
        (torch.ones(1, *SHAPE, dtype=torch.complex64), "x must have a real.*got torch.complex64"),
        (torch.ones(1, *SHAPE, device="meta"), "x must be on the operator's device cpu, got meta"),
        (np.ones((1, *SHAPE)), "x to be a tensor, got ndarray"),
    ],
)
def test_rejects_invalid_input(x, message):
    with pytest.raises(InputError, match=message):
        Operator.from_functions(torch.neg, domain_shape=SHAPE)(x)


def test_docstring_examples():
    result = doctest.testmod(base)
    assert result.attempted
    assert not result.failed
