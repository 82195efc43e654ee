"""Combinations of operators, against the same combinations of matrices."""

import numpy as np
import pytest
import torch

from ddl_torch.errors import InputError
from ddl_torch.operators import Blur, Identity, Mask, Operator, ParallelBeam, Reshape, Sense


def draw_normal(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(*shape, dtype=torch.complex128, generator=generator)


def wrap_matrix(matrix):
    return Operator.from_functions(lambda x: x @ matrix.T, domain_shape=matrix.shape[1:])


def test_expression_equals_matrix_expression():
    a, b, c = draw_normal(4, 6), draw_normal(4, 5, seed=1), draw_normal(5, 6, seed=2)
    first, second, third = map(wrap_matrix, (a, b, c))
    operator = np.float64(2) * second.H @ first + third * (0.5 + 1j) - third
    matrix = 2 * b.mH @ a + (0.5 + 1j) * c - c
    x, y = draw_normal(2, 6, seed=3), draw_normal(2, 5, seed=4)
    torch.testing.assert_close(operator(x), x @ matrix.T)
    torch.testing.assert_close(operator.adjoint(y), y @ matrix.conj())
    torch.testing.assert_close(operator.normal(x), x @ (matrix.mH @ matrix).T)


@pytest.mark.parametrize(
    ("combine", "message"),
    [
        (lambda a, b: a @ b, r"second.domain_shape=\(1, 4, 4\), got \(1, 4, 5\)"),
        (lambda a, b: a + b, r"first.domain_shape=\(1, 4, 4\), got \(1, 4, 5\)"),
        (lambda a, b: float("nan") * a, "finite factor, got nan"),
        (lambda a, b: Reshape(a.domain_shape, (15,)), r"16 elements.*got \(15,\)"),
    ],
)
def test_rejects_incompatible_operands(combine, message):
    with pytest.raises(InputError, match=message):
        combine(Identity((1, 4, 4)), Identity((1, 4, 5)))


def test_gradients_reach_trainable_operand():
    def apply_operator(maps):
        operator = Sense(maps, torch.ones(4, 4)) @ Blur((4, 4), torch.ones(2, 1))
        return operator(draw_normal(1, 1, 4, 4).requires_grad_())

    assert torch.autograd.gradcheck(
        apply_operator, draw_normal(1, 2, 4, 4).requires_grad_(), fast_mode=True
    )


def test_to_moves_nested_tensors_and_keeps_the_original():
    mask = Mask(torch.ones(1, 1, 4, 4))
    operator = 2 * (Identity((1, 4, 4)) + mask).H
    assert operator.to("meta").device.type == "meta"
    assert operator.device.type == mask.known.device.type == "cpu"


def test_geometry_repr_summarises_angles():
    text = repr(ParallelBeam((8, 8), np.linspace(0, 3, 500), 12))
    assert text.startswith("ParallelBeam(size=(8, 8), angles=<500 from 0 to 3 rad>, detectors=12")
