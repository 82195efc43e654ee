"""Behaviour shared by all coders on degenerate and invalid input."""

import pytest
import torch

from ddl_torch.errors import InputError
from ddl_torch.sparse import SparseCodes, fista, ista, lasso, omp
from tests.helpers.sparse_problems import create_random_problem, parametrize_backends

CODERS = {
    "omp": lambda x, d, _: omp(x, d, 3),
    "recursive": lambda x, d, _: omp(x, d, 3, order_recursive=True),
    "masked": lambda x, d, _: omp(x, d, 3, mask=torch.ones_like(x, dtype=torch.bool)),
    "lasso": lambda x, d, weight: lasso(x, d, weight, tolerance=1e-7),
    "ista": lambda x, d, weight: ista(x, d, weight, steps=5),
    "fista": lambda x, d, weight: fista(x, d, weight, steps=5),
}
parametrize_coders = pytest.mark.parametrize("coder", CODERS)
parametrize_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])


def reconstruct_signals(coder, signals, atoms, weight=1.0):
    codes = CODERS[coder](signals, atoms, weight)
    return codes.synthesise(atoms) if isinstance(codes, SparseCodes) else codes @ atoms


@parametrize_backends
@parametrize_coders
@parametrize_dtypes
def test_zero_or_empty_input_gives_zero_codes(coder, dtype):
    signals, atoms = create_random_problem(dtype=dtype)
    assert not reconstruct_signals(coder, 0 * signals, atoms).any()
    assert not reconstruct_signals(coder, signals, 0 * atoms).any()
    assert reconstruct_signals(coder, signals[:0], atoms).shape == (0, 19)


@parametrize_backends
@parametrize_coders
@parametrize_dtypes
def test_non_finite_signal_does_not_affect_other_codes(coder, dtype):
    signals, atoms = create_random_problem(count=30, signal_length=6, dtype=dtype)
    signals[3, 0], signals[7, 1] = torch.nan, torch.inf
    assert reconstruct_signals(coder, signals, atoms).isnan().any(1).nonzero().tolist() == [
        [3],
        [7],
    ]


@parametrize_backends
@parametrize_coders
@pytest.mark.parametrize(("signal_scale", "atom_scale"), [(1e-6, 1), (1e-6, 1e-6), (1e10, 1e-25)])
def test_reconstruction_is_scale_equivariant(coder, signal_scale, atom_scale):
    signals, atoms = create_random_problem(count=9, dtype=torch.float32)
    scaled = reconstruct_signals(
        coder, signals * signal_scale, atoms * atom_scale, signal_scale * atom_scale
    )
    torch.testing.assert_close(scaled / signal_scale, reconstruct_signals(coder, signals, atoms))


@parametrize_backends
@parametrize_coders
def test_zero_and_duplicate_atoms_do_not_change_reconstruction(coder):
    signals, atoms = create_random_problem(count=9)
    repeated = torch.cat([0 * atoms, atoms, -atoms])
    torch.testing.assert_close(
        reconstruct_signals(coder, signals, repeated), reconstruct_signals(coder, signals, atoms)
    )


@parametrize_coders
@pytest.mark.parametrize(
    "shapes", [[(5,), (4, 5)], [(3, 5), (5,)], [(3, 5), (5, 4)], [(3, 5), (0, 5)], [(3, 0), (4, 0)]]
)
def test_rejects_invalid_shapes(coder, shapes):
    with pytest.raises(ValueError, match=r"\(K, n\)"):
        reconstruct_signals(coder, *map(torch.ones, shapes))


@parametrize_coders
def test_rejects_non_finite_dictionary(coder):
    with pytest.raises(InputError, match="NaN"):
        reconstruct_signals(coder, torch.ones(1, 2), torch.tensor([[1, torch.nan]] * 3))


@pytest.mark.parametrize("coder", ["lasso", "ista", "fista"])
@pytest.mark.parametrize("weight", [-0.1, torch.nan, torch.ones(7)])
def test_rejects_invalid_weight(coder, weight):
    with pytest.raises(ValueError, match="weight"):
        reconstruct_signals(coder, *create_random_problem(), weight)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@parametrize_coders
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_cuda_matches_cpu(coder, dtype):
    signals, atoms = create_random_problem(dtype=dtype)
    cuda_result = reconstruct_signals(coder, signals.cuda(), atoms.cuda())
    torch.testing.assert_close(
        cuda_result.cpu(), reconstruct_signals(coder, signals, atoms), atol=1e-3, rtol=0
    )
