import pytest
import torch

from ddl_torch.operators import Resize
from ddl_torch.solvers import LeastSquares, conjugate_gradient


def create_linear_system(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    factor = torch.randn(6, 6, dtype=dtype, generator=generator)
    right_hand_side = torch.randn(3, 6, dtype=dtype, generator=generator)
    return factor @ factor.mH + torch.eye(6), right_hand_side


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_matches_direct_solve_at_any_scale(dtype):
    matrix, right_hand_side = create_linear_system(dtype)
    scales = torch.tensor([[1e-7], [1.0], [1e4]], dtype=torch.float64)
    solution = conjugate_gradient(
        lambda x: x @ matrix.T, scales * right_hand_side, max_iterations=8
    )
    torch.testing.assert_close(solution / scales, torch.linalg.solve(matrix, right_hand_side.T).T)


def test_unconverged_items_are_independent():
    matrix, right_hand_side = create_linear_system()
    batched, single = (
        conjugate_gradient(lambda x: x @ matrix, b, max_iterations=2)
        for b in (right_hand_side, right_hand_side[:1])
    )
    torch.testing.assert_close(batched[:1], single)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_implicit_gradients_match_finite_differences(dtype):
    matrix, right_hand_side = create_linear_system(dtype)

    def solve(b, shift):
        return conjugate_gradient(lambda x: x @ matrix.T + shift * x, b, max_iterations=20)

    shift = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(solve, (right_hand_side.requires_grad_(), shift))


@pytest.mark.parametrize("case", ["zero right side", "exact start", "singular"])
def test_stays_finite_after_convergence(case):
    diagonal = torch.tensor([1.0, 0.5, 0.0 if case == "singular" else 2.0])
    truth = torch.zeros(1, 3) if case == "zero right side" else torch.tensor([[1.0, -2.0, 0.0]])
    right_hand_side = (diagonal * truth).requires_grad_()
    initial_value = truth if case == "exact start" else None
    solution = conjugate_gradient(
        lambda x: diagonal * x, right_hand_side, max_iterations=500, initial_value=initial_value
    )
    solution.square().sum().backward()
    torch.testing.assert_close(solution.detach(), truth)
    assert right_hand_side.grad.isfinite().all()


def test_prox_gradient_includes_null_space_in_few_iterations():
    operator = Resize((12,), (4,))
    matrix = operator(torch.eye(12)[:, None])[:, 0].T
    prior_mean = torch.zeros(1, 1, 12, requires_grad=True)
    term = LeastSquares(operator, torch.ones(1, 1, 4), norm=1.0)
    term.apply_prox(prior_mean, 1e-3, steps=4)[0, 0, 5].backward()
    expected = 1e-3 * torch.linalg.inv(matrix.T @ matrix + 1e-3 * torch.eye(12))[5]
    torch.testing.assert_close(prior_mean.grad[0, 0], expected, atol=1e-3, rtol=0)
