import numpy as np
import pytest
import torch
from scipy.optimize import minimize, nnls
from scipy.sparse.linalg import lsqr

from ddl_torch.solvers import (
    LeastSquares,
    conjugate_least_squares,
    gradient_descent,
    landweber,
    newton,
)

parametrize_solver = pytest.mark.parametrize(
    "solve", [landweber, gradient_descent, conjugate_least_squares]
)


@pytest.fixture(params=[0, 1j], ids=["real", "complex"])
def problem(request, create_dense_operator):
    draw_normal = np.random.default_rng(0).normal
    matrix = draw_normal(size=(30, 12)) + request.param * draw_normal(size=(30, 12))
    data = matrix @ draw_normal(size=12) + 0.1 * draw_normal(size=30)
    data_batch = torch.from_numpy(data).view(1, 1, 1, 30)
    return (
        matrix,
        data,
        (create_dense_operator(matrix, (4, 3)), data_batch, data_batch.new_zeros(1, 1, 4, 3)),
    )


@parametrize_solver
def test_converges_to_least_squares_solution(problem, solve):
    matrix, data, arguments = problem
    expected = np.linalg.lstsq(matrix, data)[0]
    np.testing.assert_allclose(solve(*arguments, steps=600).flatten(), expected, atol=1e-8)


def test_cg_iterate_matches_lsqr(problem):
    matrix, data, arguments = problem
    image = conjugate_least_squares(*arguments, steps=4)
    np.testing.assert_allclose(image.flatten(), lsqr(matrix, data, iter_lim=4)[0], atol=1e-10)


def test_landweber_filters_the_singular_values(problem):
    matrix, data, arguments = problem
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    filter_factors = 1 - (1 - 0.01 * values**2) ** 7
    expected = right.conj().T @ (filter_factors / values * (left.conj().T @ data))
    np.testing.assert_allclose(landweber(*arguments, steps=7, step_size=0.01).flatten(), expected)


def test_projected_landweber_is_non_negative_least_squares(create_dense_operator):
    matrix, data = np.split(np.random.default_rng(1).normal(size=(30, 13)), [12], 1)
    batch = torch.from_numpy(data).view(1, 1, 1, 30)
    initial_value = batch.new_zeros(1, 1, 4, 3)
    image = landweber(
        create_dense_operator(matrix, (4, 3)), batch, initial_value, steps=400, non_negative=True
    )
    np.testing.assert_allclose(image.flatten(), nnls(matrix, data[:, 0])[0], atol=1e-6)


@parametrize_solver
def test_items_stop_at_their_tolerances(problem, solve):
    operator, data, initial_value = problem[2]
    iterates = [solve(operator, data, initial_value, steps=steps) for steps in (2, 5)]
    tolerance = torch.stack([1.0001 * (operator(x) - data).norm() for x in iterates])
    duplicated_arguments = (
        operator,
        torch.cat([data, data]),
        torch.cat([initial_value, initial_value]),
    )
    stopped = solve(*duplicated_arguments, steps=50, tolerance=tolerance.view(2, 1, 1, 1))
    torch.testing.assert_close(stopped, torch.cat(iterates))


def test_singular_system_stays_at_minimum_norm_solution(create_dense_operator):
    draw_normal = np.random.default_rng(2).normal
    matrix, data = draw_normal(size=(30, 5)) @ draw_normal(size=(5, 12)), draw_normal(size=30)
    batch = torch.from_numpy(np.stack([data, 0 * data])).float().view(2, 1, 1, 30)
    operator = create_dense_operator(matrix.astype(np.float32), (4, 3))
    image = conjugate_least_squares(operator, batch, torch.zeros(2, 1, 4, 3), steps=500)
    np.testing.assert_allclose(image[0].flatten(), np.linalg.pinv(matrix) @ data, atol=1e-4)
    assert not image[1].any()


def test_newton_matches_bfgs_in_12_steps(problem, build_difference_matrices):
    matrix, data, (operator, batch, initial_value) = problem
    barrier = 3.0 * np.isrealobj(matrix)

    def objective(parts):
        x = parts[:12] + 1j * parts[12:] * np.iscomplexobj(matrix)
        total_variation = np.sqrt(
            (abs(build_difference_matrices((4, 3)) @ x) ** 2).sum(0) + 0.05**2
        ).sum()
        barrier_penalty = barrier * (np.minimum(x.real, 0) ** 2).sum() / 2
        return (abs(matrix @ x - data) ** 2).sum() / 200 + 0.2 * total_variation + barrier_penalty

    expected = minimize(objective, np.zeros(24), options={"gtol": 1e-7}).x
    term, weight = LeastSquares(operator, batch, 10.0), torch.tensor(0.2)
    image = newton(
        term, initial_value, weight, smoothing=0.05, steps=12, cg_steps=24, barrier=barrier
    )
    np.testing.assert_allclose(image.flatten(), expected[:12] + 1j * expected[12:], atol=1e-5)
