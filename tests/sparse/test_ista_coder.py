import pytest
import torch
from sklearn.linear_model import Lasso

from ddl_torch.sparse import fista, ista, soft_threshold


def draw_normal(*shape, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def test_soft_threshold_shrinks_magnitude_and_preserves_phase():
    assert soft_threshold(torch.tensor([-3, -0.5, 0, 1, 2]), 1).tolist() == [-2, 0, 0, 0, 1]
    assert soft_threshold(torch.tensor([6 + 8j, 3j, 0]), 5).tolist() == [3 + 4j, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize("shape", [(), (4,), (3, 1), (2, 3, 4)])
def test_first_and_second_derivatives_match_finite_differences(dtype, shape):
    inputs = (
        draw_normal(3, 4, dtype=dtype).requires_grad_(),
        draw_normal(*shape).abs().requires_grad_(),
    )
    assert torch.autograd.gradcheck(soft_threshold, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(soft_threshold, inputs, fast_mode=True)


@pytest.mark.parametrize("shape", [(37,), (1, 1, 37), (), (701, 1)])
def test_gradients_of_large_input_match_reference(shape):
    values, threshold = inputs = draw_normal(3, 701, 37), draw_normal(*shape).abs()
    values.requires_grad_()
    threshold.requires_grad_()
    gradient = draw_normal(37, 701, 3).permute(2, 1, 0)
    reference = values.sign() * (values.abs() - threshold).relu()
    torch.testing.assert_close(
        torch.autograd.grad(soft_threshold(*inputs), inputs, gradient),
        torch.autograd.grad(reference, inputs, gradient),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_gradients_are_finite_at_zero(dtype):
    inputs = torch.zeros(2, dtype=dtype).requires_grad_(), torch.tensor([0.0, 1]).requires_grad_()
    gradients = torch.autograd.grad(soft_threshold(*inputs).real.sum(), inputs)
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("coder", [ista, fista])
def test_converges_to_scikit_learn_lasso(coder):
    signals, atoms = draw_normal(4, 9), draw_normal(12, 9)
    lasso = Lasso(alpha=2 / 9, fit_intercept=False, tol=1e-12).fit(atoms.T, signals.T)
    torch.testing.assert_close(coder(signals, atoms, 2, steps=2000), torch.tensor(lasso.coef_))


def test_one_complex_step_over_orthogonal_atoms_is_exact():
    atoms = 2 * torch.linalg.qr(draw_normal(3, 3, dtype=torch.complex128)).Q
    codes = torch.tensor([[6 + 8j, 1j, -7]], dtype=torch.complex128)
    expected = torch.tensor([[3 + 4j, 0, -2]], dtype=torch.complex128)
    torch.testing.assert_close(ista(codes @ atoms, atoms, 20, steps=1), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_only_fista_meets_beck_teboulle_bound(dtype):
    # Orthogonal atoms have a closed form; the one with a small norm converges slowly.
    atom_norms, weight, steps = torch.tensor([1, 0.07]).double(), 1e-3, 100
    atoms, signals = (
        atom_norms.diag().to(dtype),
        torch.tensor([[0, 1]]) * draw_normal(1, 2, dtype=dtype),
    )
    optimal_codes = signals.sgn() * (signals.abs() * atom_norms - weight).relu() / atom_norms**2

    def compute_objective(codes):
        return (signals - codes @ atoms).norm() ** 2 / 2 + weight * codes.abs().sum()

    bound = compute_objective(optimal_codes) + 2 * optimal_codes.norm() ** 2 / (steps + 1) ** 2
    assert compute_objective(fista(signals, atoms, weight, steps=steps)) < bound
    assert compute_objective(ista(signals, atoms, weight, steps=steps)) > bound


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_fista_is_differentiable_in_every_input(dtype):
    inputs = (
        draw_normal(2, 3, dtype=dtype),
        draw_normal(4, 3, dtype=dtype),
        draw_normal(4).abs() / 3,
    )
    inputs = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(lambda *x: fista(*x, steps=4), inputs, fast_mode=True)


def test_rejects_negative_steps():
    with pytest.raises(ValueError, match="steps"):
        fista(draw_normal(2, 3), draw_normal(4, 3), 0.1, steps=-1)
