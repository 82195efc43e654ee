import numpy as np
import pytest
import torch

from ddl_torch.operators import Operator


class DenseOperator(Operator):
    def __init__(self, matrix, shape):
        self.matrix = torch.from_numpy(np.asarray(matrix))
        self.domain_shape, self.range_shape = (1, *shape), (*[1] * len(shape), len(matrix))

    def _forward(self, x):
        return (x.flatten(1).to(self.matrix) @ self.matrix.T).view(-1, *self.range_shape)

    def _adjoint(self, y):
        return (y.flatten(1) @ self.matrix.conj()).view(-1, *self.domain_shape)


@pytest.fixture
def create_dense_operator():
    """Return a factory for the operator of a NumPy matrix, on images of a given shape."""
    return DenseOperator


@pytest.fixture
def build_difference_matrices():
    """Return a factory for (axes, pixels, pixels) forward difference matrices, zero at the end."""

    def build_matrices(shape):
        basis = np.eye(np.prod(shape)).reshape(*shape, -1)
        return np.stack(
            [
                np.diff(basis, axis=axis, append=basis.take([-1], axis)).reshape(len(basis.T), -1)
                for axis in range(len(shape))
            ]
        )

    return build_matrices
