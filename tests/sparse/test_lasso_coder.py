import pytest
import torch
from sklearn.linear_model import Lasso

from ddl_torch.sparse import lasso
from tests.helpers.sparse_problems import create_random_problem, parametrize_backends


def compute_relative_duality_gap(signals, atoms, weight, codes):
    """Bound the largest relative suboptimality, using a feasible point of the dual problem."""
    dtype = torch.promote_types(signals.dtype, torch.float64)
    signals, atoms, codes = (x.to(dtype) for x in (signals, atoms, codes.dense(len(atoms))))
    residuals = signals - codes @ atoms
    primal = residuals.norm(dim=1) ** 2 / 2 + weight * codes.abs().sum(1)
    feasible = residuals * (weight / (residuals @ atoms.mH).abs().amax(1, True)).clamp(max=1)
    dual = (signals.norm(dim=1) ** 2 - (signals - feasible).norm(dim=1) ** 2) / 2
    return (1 - dual / primal).max()


@parametrize_backends
@pytest.mark.parametrize("weight", [0.05, 1.5])
def test_matches_scikit_learn_for_unnormalised_atoms(weight):
    signals, atoms = create_random_problem(count=27, atom_count=70, signal_length=37)
    atoms = atoms * torch.linspace(0.3, 3, 70)[:, None]
    reference_solver = Lasso(alpha=weight / 37, fit_intercept=False, tol=1e-13, max_iter=10**6)
    expected = torch.tensor(reference_solver.fit(atoms.T, signals.T).coef_)
    codes = lasso(signals, atoms, weight, tolerance=0)
    torch.testing.assert_close(codes.dense(70), expected)
    assert codes.values.shape[1] == expected.count_nonzero(dim=1).max()


@parametrize_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("similarity", [0, 5])
def test_duality_gap_is_within_tolerance(dtype, similarity):
    signals, atoms = create_random_problem(count=27, signal_length=8, dtype=dtype)
    atoms = atoms + similarity * atoms[0]
    codes = lasso(signals, atoms, 0.2, tolerance=1e-3)
    assert compute_relative_duality_gap(signals, atoms, 0.2, codes) < 1e-3
    assert torch.equal(codes.values.count_nonzero(dim=1), codes.dense(45).count_nonzero(dim=1))


@parametrize_backends
def test_complex_codes_reach_high_accuracy():
    signals, atoms = create_random_problem(count=4, signal_length=6, dtype=torch.complex128)
    assert (
        compute_relative_duality_gap(
            signals, atoms, 0.3, lasso(signals, atoms, 0.3, tolerance=1e-9)
        )
        < 1e-9
    )


@parametrize_backends
def test_orthogonal_atoms_give_soft_thresholding():
    atoms = 2 * torch.linalg.qr(create_random_problem(3, 3, 3, torch.complex128)[0]).Q
    signals = torch.tensor([[6 + 8j, 1j, -7]], dtype=torch.complex128) @ atoms
    expected = torch.tensor([[3 + 4j, 0, -2]], dtype=torch.complex128)
    torch.testing.assert_close(lasso(signals, atoms, 20).dense(3), expected)


@parametrize_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("atom_count", [7, 45])
def test_zero_weight_gives_least_squares(dtype, atom_count):
    signals, atoms = create_random_problem(atom_count=atom_count, dtype=dtype)
    fit = lasso(signals, atoms, 0).synthesise(atoms)
    torch.testing.assert_close(fit, signals @ atoms.pinverse() @ atoms, atol=1e-4, rtol=0)


@parametrize_backends
def test_converges_for_near_duplicate_rank_deficient_atoms():
    signals, atoms = create_random_problem(signal_length=9, dtype=torch.float32)
    atoms = torch.cat([atoms + distance * atoms.roll(1, 0) for distance in (0, 1e-6, 1e-4, 1e-2)])
    atoms -= atoms.mean(1, keepdim=True)
    assert compute_relative_duality_gap(signals, atoms, 0.05, lasso(signals, atoms, 0.05)) < 1e-3


@parametrize_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("weight", [0, 1e-7])
def test_tiny_weight_does_not_fit_rounding_error(dtype, weight):
    # These atoms' means are rounding error, so fitting the mean would need huge coefficients.
    signals, atoms = create_random_problem(
        count=20, atom_count=64, signal_length=16, dtype=torch.float32
    )
    atoms = (atoms - atoms.mean(1, keepdim=True)).to(dtype)
    fit = lasso(signals, atoms, weight).synthesise(atoms)
    expected = (signals - signals.mean(1, keepdim=True)).to(dtype)
    torch.testing.assert_close(fit, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_converges_with_50000_atoms(dtype):
    signals, atoms = create_random_problem(
        count=5, atom_count=50_000, signal_length=12, dtype=dtype
    )
    assert compute_relative_duality_gap(signals, atoms, 0.5, lasso(signals, atoms, 0.5)) < 2e-4


def test_rejects_negative_tolerance():
    with pytest.raises(ValueError, match="tolerance"):
        lasso(*create_random_problem(), 1, tolerance=-1)
