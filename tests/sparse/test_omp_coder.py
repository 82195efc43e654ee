import subprocess
import sys

import pytest
import torch
from sklearn.linear_model import orthogonal_mp

from ddl_torch.errors import InputError
from ddl_torch.sparse import SparseCodes, omp
from tests.helpers.sparse_problems import create_random_problem, parametrize_backends


def create_random_mask(signals):
    return torch.rand(signals.shape, generator=torch.Generator().manual_seed(1)) < 0.7


def run_reference_omp(signal, atoms, sparsity, order_recursive):
    """Apply either selection rule by its definition, with a new least-squares fit per candidate."""

    def fit_support(support):
        values = torch.linalg.lstsq(atoms[support].T, signal[:, None]).solution[:, 0]
        return values, signal - values @ atoms[support]

    support, residual = [], signal
    for _ in range(sparsity):
        candidates = [atom for atom in range(len(atoms)) if atom not in support]
        if order_recursive:
            support.append(
                min(candidates, key=lambda atom: fit_support([*support, atom])[1].norm())
            )
        else:
            support.append(max(candidates, key=lambda atom: atoms[atom].vdot(residual).abs()))
        values, residual = fit_support(support)
    return support, values


@parametrize_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matches_scikit_learn(dtype):
    signals, atoms = create_random_problem()
    expected = orthogonal_mp(atoms.T.numpy(), signals.T.numpy(), n_nonzero_coefs=6).T
    codes = omp(signals.to(dtype), atoms.to(dtype), 6)
    torch.testing.assert_close(codes.dense(len(atoms)), torch.tensor(expected, dtype=dtype))


@parametrize_backends
def test_tolerance_matches_scikit_learn():
    signals, atoms = create_random_problem()
    signals[0] /= 100
    codes = omp(signals, atoms, 19, tolerance=1.5).dense(len(atoms))
    expected = orthogonal_mp(atoms.T.numpy(), signals[1:].T.numpy(), tol=1.5**2).T
    torch.testing.assert_close(codes[1:], torch.tensor(expected))
    assert not codes[0].any()


@parametrize_backends
def test_meets_per_signal_tolerance_in_float32():
    signals, atoms = create_random_problem(dtype=torch.float32)
    tolerances = torch.logspace(-4, 0.5, len(signals))
    codes = omp(signals, atoms, 19, tolerance=tolerances)
    assert ((signals - codes.synthesise(atoms)).norm(dim=1) <= tolerances).all()
    assert codes.values[-1].count_nonzero() < 5


@parametrize_backends
@pytest.mark.parametrize("order_recursive", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_selection_rules_match_reference(dtype, order_recursive):
    signals, atoms = create_random_problem(count=5, signal_length=8, dtype=dtype)
    codes = omp(signals, atoms, 4, order_recursive=order_recursive)
    for signal, indices, values in zip(signals, codes.indices, codes.values, strict=True):
        support, expected = run_reference_omp(signal, atoms, 4, order_recursive)
        assert indices.tolist() == support
        torch.testing.assert_close(values, expected)


@parametrize_backends
@pytest.mark.parametrize("order_recursive", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_mask_equals_deleting_unknown_entries(dtype, order_recursive):
    signals, atoms = create_random_problem(count=5, signal_length=14, dtype=dtype)
    mask = create_random_mask(signals)
    corrupted = signals.where(mask, torch.nan)
    codes = omp(corrupted, atoms, 3, order_recursive=order_recursive, mask=mask)
    for row, row_mask in enumerate(mask):
        norms = atoms[:, row_mask].norm(dim=1)
        masked_atoms = atoms[:, row_mask] / norms[:, None]
        support, expected = run_reference_omp(
            signals[row, row_mask], masked_atoms, 3, order_recursive
        )
        assert codes.indices[row].tolist() == support
        torch.testing.assert_close(codes.values[row], expected / norms[support])


@parametrize_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("masked", [False, True])
def test_stops_at_first_step_within_tolerance(dtype, masked):
    signals, atoms = create_random_problem(dtype=dtype)
    mask = create_random_mask(signals) if masked else None
    fits = [0 * signals] + [
        omp(signals, atoms, k, mask=mask).synthesise(atoms) for k in range(1, 9)
    ]
    errors = ((signals - torch.stack(fits)) * (mask if masked else 1)).norm(dim=2)
    codes = omp(signals, atoms, 8, tolerance=2.5, mask=mask)
    assert torch.equal(codes.values.count_nonzero(dim=1), (errors[:8] > 2.5).sum(0))


@parametrize_backends
@pytest.mark.parametrize("order_recursive", [False, True])
def test_skips_atoms_that_are_zero_on_known_entries(order_recursive):
    atoms = torch.tensor([[1e-8, 0, 1], [0, 0, 1], [0.1, 1, 1], [1, 1, 1]])
    mask = torch.tensor([[True, False, False], [False, False, False]])
    codes = omp(torch.full((2, 3), 5.0), atoms, 4, order_recursive=order_recursive, mask=mask)
    torch.testing.assert_close(codes.dense(4), torch.tensor([[0, 0, 0, 5.0], [0, 0, 0, 0]]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mask", torch.ones(61, 19)),
        ("mask", torch.ones(19, dtype=torch.bool)),
        ("tolerance", torch.ones(3)),
        ("tolerance", -1),
        ("tolerance", torch.nan),
    ],
)
def test_rejects_invalid_mask_or_tolerance(name, value):
    with pytest.raises(ValueError, match=name):
        omp(*create_random_problem(), 3, **{name: value})


@parametrize_backends
def test_selection_ignores_atom_norms():
    codes = omp(torch.tensor([[1.0, 0], [1, 1]]), torch.tensor([[1.0, 0], [7, 7]]), 1)
    assert codes.indices.tolist() == [[0], [1]]
    torch.testing.assert_close(codes.values, torch.tensor([[1], [1 / 7]]))


@parametrize_backends
@pytest.mark.parametrize("scale", [1e-25, 1e-6, 1e25])
def test_codes_are_scale_equivariant(scale):
    signals, atoms = create_random_problem(dtype=torch.float32)
    expected = omp(signals, atoms, 5, tolerance=2.5).dense(len(atoms))
    scaled_signals = omp(signals * scale, atoms, 5, tolerance=2.5 * scale)
    scaled_atoms = omp(signals, atoms * scale, 5, tolerance=2.5)
    torch.testing.assert_close(scaled_signals.dense(len(atoms)) / scale, expected)
    torch.testing.assert_close(scaled_atoms.dense(len(atoms)) * scale, expected)


@parametrize_backends
@pytest.mark.parametrize("order_recursive", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_skips_zero_and_duplicate_atoms(dtype, order_recursive):
    signals, atoms = create_random_problem(atom_count=3, dtype=dtype)
    projections = signals @ atoms.pinverse() @ atoms
    atoms = torch.cat([0 * atoms, atoms, -2 * atoms])
    codes = omp(signals, atoms, 9, order_recursive=order_recursive)
    assert (codes.values.count_nonzero(dim=1) == 3).all()
    assert (codes.dense(9).count_nonzero(dim=1) == 3).all()
    torch.testing.assert_close(codes.synthesise(atoms), projections)


@parametrize_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_order_recursive_rule_handles_overcomplete_dct(dtype):
    cosines = torch.cos(torch.arange(16)[:, None] * torch.arange(8) * torch.pi / 16)
    atoms, signals = (
        torch.kron(cosines, cosines),
        create_random_problem(count=20, signal_length=64, dtype=dtype)[0].cumsum(1),
    )
    fit = omp(signals, atoms, 70, order_recursive=True).synthesise(atoms)
    assert ((signals - fit).norm(dim=1) < 1e-3 * signals.norm(dim=1)).all()


@parametrize_backends
def test_exact_fit_leaves_remaining_slots_unused():
    _, atoms = create_random_problem(dtype=torch.float32)
    assert (omp(3 * atoms, atoms, 4).values.count_nonzero(dim=1) == 1).all()


@pytest.mark.parametrize("coder_backend", ["gram", "residual"], indirect=True)
def test_kernel_codes_are_bitwise_independent_of_batch_and_thread_count(monkeypatch, coder_backend):
    signals, atoms = create_random_problem(dtype=torch.float32)
    unbatched_values = torch.cat([omp(signal[None], atoms, 6).values for signal in signals])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert torch.equal(omp(signals, atoms, 6).values, unbatched_values)


@parametrize_backends
def test_codes_are_phase_equivariant():
    signals, atoms = create_random_problem(count=1100, atom_count=1000)
    real, complex_ = omp(signals, atoms, 3), omp(1j * signals, atoms, 3)
    assert torch.equal(complex_.indices, real.indices)
    torch.testing.assert_close(complex_.values, 1j * real.values)


@parametrize_backends
def test_codes_ignore_autocast_strides_and_requires_grad():
    signals, atoms = create_random_problem(dtype=torch.float32)
    expected = omp(signals, atoms, 5)
    with torch.autocast("cpu"):
        codes = omp(signals.T.contiguous().T.requires_grad_(), atoms.requires_grad_(), 5)
    torch.testing.assert_close(codes.values, expected.values)


@pytest.mark.parametrize("sparsity", [0, 46])
def test_rejects_out_of_range_sparsity(sparsity):
    with pytest.raises(InputError, match="between 1 and the number of atoms, 45"):
        omp(*create_random_problem(), sparsity)


@pytest.mark.parametrize("value", [2.0, 2 + 1j])
@pytest.mark.parametrize("entry", [3.0, 3 - 2j])
def test_synthesis_ignores_unused_slots(value, entry):
    codes = SparseCodes(torch.tensor([[0, 1, 0]]), torch.tensor([[value, -1, 0]]))
    assert codes.dense(3).tolist() == [[value, -1, 0]]
    atoms = torch.tensor([[entry, 1], [5, 7]])
    assert codes.synthesise(atoms).tolist() == [[value * entry - 5, value - 7]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128])
def test_synthesis_kernel_matches_dense_product(dtype):
    signals, atoms = create_random_problem(count=15_000, dtype=dtype)
    codes = omp(signals, atoms, 19, tolerance=3.5)
    torch.testing.assert_close(codes.synthesise(atoms), codes.dense(45) @ atoms)
    assert codes.synthesise(atoms.clone().requires_grad_()).requires_grad
    with pytest.raises(ValueError, match="more atoms"):
        codes.synthesise(atoms[:9])


def test_importing_sparse_does_not_import_numba():
    script = "import sys, ddl_torch.sparse; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
