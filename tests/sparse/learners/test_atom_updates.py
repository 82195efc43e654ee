import pytest
import torch
from torch.nn.functional import normalize

from ddl_torch.sparse import SparseCodes, omp
from ddl_torch.sparse.learners import atom_updates, fit_dual, least_squares

pytestmark = pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])


def create_coded_problem(dtype, count=300, atom_count=40, sparsity=2):
    generator = torch.Generator().manual_seed(0)
    signals = torch.randn(count, 9, dtype=dtype, generator=generator)
    atoms = normalize(torch.randn(atom_count, 9, dtype=dtype, generator=generator))
    return signals, atoms, omp(signals, atoms, sparsity)


@pytest.mark.parametrize("count", [5, 50])
def test_exact_ksvd_returns_leading_singular_vector(dtype, count):
    signals, atoms, codes = create_coded_problem(dtype, count, 1, 1)
    # Equal values, so that no signal's weight is capped.
    codes = SparseCodes(codes.indices, torch.ones_like(codes.values))
    atom_updates.update_exact_ksvd(atoms, codes, signals - codes.synthesise(atoms))
    leading = torch.linalg.svd(signals).Vh[0]
    assert torch.vdot(leading, atoms[0]).abs() == pytest.approx(1)


def test_cpu_kernel_matches_torch_sweep(dtype):
    signals, atoms, codes = create_coded_problem(dtype, count=100)
    codes = SparseCodes(codes.indices, 0.8 * codes.values)
    residuals = signals - codes.synthesise(atoms)
    expected_atoms, expected_residuals = atoms.clone(), residuals.clone()
    atom_updates.update_approximate_ksvd(atoms, codes, residuals)
    atom_updates.refit_atoms_sequentially(
        expected_atoms, codes, expected_residuals, atom_updates.apply_power_iteration
    )
    torch.testing.assert_close((atoms, residuals), (expected_atoms, expected_residuals))


def test_mod_matches_normalised_least_squares(dtype):
    signals, atoms, codes = create_coded_problem(dtype)
    expected = normalize(torch.linalg.lstsq(codes.dense(40), signals).solution)
    atom_updates.update_optimal_directions(atoms, codes, signals - codes.synthesise(atoms))
    torch.testing.assert_close(atoms, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("max_gram_atoms", "sparsity"), [(40, 2), (40, 6), (39, 2)])
def test_fit_atoms_matches_least_squares_with_every_solver(
    dtype, max_gram_atoms, sparsity, monkeypatch
):
    monkeypatch.setattr(least_squares, "_MAX_GRAM_ATOMS", max_gram_atoms)
    signals, _, codes = create_coded_problem(dtype, count=5000, sparsity=sparsity)
    expected = torch.linalg.lstsq(codes.dense(40), signals.flip(1)).solution
    torch.testing.assert_close(least_squares.fit_atoms(codes, signals.flip(1), 40, 1e-12), expected)


def test_fit_dual_matches_least_squares(dtype):
    signals, _, codes = create_coded_problem(dtype)
    signals = signals - signals.mean(1, keepdim=True)
    expected = signals @ torch.linalg.pinv(signals) @ codes.dense(40)
    for input_codes in (codes, codes.dense(40)):
        torch.testing.assert_close(signals @ fit_dual(signals, input_codes, 40).mH, expected)
