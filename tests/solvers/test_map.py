"""Each data term and prior against SciPy's minimiser of the same objective."""

import numpy as np
import pytest
import torch
from scipy.optimize import linprog, lsq_linear, minimize

from ddl_torch.operators import Identity
from ddl_torch.operators.filter_bank import (
    FilterBank,
    create_cosine_filters,
    create_wavelet_filters,
)
from ddl_torch.solvers import (
    FilteredLeastSquares,
    LeastSquares,
    likelihoods,
    regularisers,
    solve_pdhg,
)
from ddl_torch.solvers.total_variation import descend_total_variation

SHAPE = 4, 3


def convert_to_batch(values, *shape):
    return torch.as_tensor(np.asarray(values)).reshape(1, 1, *shape)


def solve_flattened(term, prior, initial_value, steps=1000, non_negative=False):
    return (
        solve_pdhg(term, prior, initial_value, steps=steps, non_negative=non_negative)
        .flatten()
        .numpy()
    )


def denoise(data, prior, steps=1000):
    return solve_flattened(LeastSquares(Identity(data.shape[1:]), data, 1.0), prior, data, steps)


@pytest.mark.parametrize("filtered", [False, True])
@pytest.mark.parametrize("noise", ["emission", "transmission", "weighted"])
def test_likelihoods_with_tikhonov_match_scipy(
    create_dense_operator, build_difference_matrices, noise, filtered
):
    rng = np.random.default_rng(0)
    matrix, truth = rng.random((20, 12)) ** 4, rng.random(12)
    if noise == "transmission":
        counts = rng.poisson(6 * np.exp(-1.5 * matrix @ truth)).astype(float)
        data = np.log(6 / np.maximum(counts, 0.5)) / 1.5
    else:
        counts = rng.poisson(0.8 * matrix @ truth)
        data = counts / 0.8
    assert (counts == 0).any()
    arguments = (
        create_dense_operator(matrix, SHAPE),
        convert_to_batch(data, 1, 20),
        np.linalg.norm(matrix, 2),
    )
    power = torch.linspace(0.3, 1, 11)
    model = FilteredLeastSquares(*arguments, power, 1) if filtered else LeastSquares(*arguments)
    term, costs = {
        "emission": (likelihoods.EmissionCounts(model, 0.7), lambda z: z - data * np.log(z)),
        "transmission": (
            likelihoods.TransmissionCounts(
                model, 0.7, convert_to_batch(counts, 1, 20), 6, torch.tensor(1.5)
            ),
            lambda z: 6 * np.exp(-1.5 * z) + counts * 1.5 * z,
        ),
        "weighted": (
            likelihoods.SquaredError(model, 0.7 / (1 + model.data)),
            lambda z: (z - data) ** 2 / (1 + data) / 2,
        ),
    }[noise]

    def objective(x):
        smoothness = 0.01 / 0.5 * ((build_difference_matrices(SHAPE) @ x) ** 2).sum() / 2
        return 0.7 * costs(matrix @ x).sum() / model.norm**2 + smoothness

    expected = minimize(objective, truth, bounds=[(1e-9, None)] * 12, tol=1e-14).x
    actual = solve_flattened(
        term,
        regularisers.Tikhonov(torch.tensor(0.01), 0.5),
        convert_to_batch(truth, *SHAPE),
        600,
        True,
    )
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_l1_tgv_in_1d_matches_linear_programme():
    rng, sample_count = np.random.default_rng(0), 15
    data = abs(np.linspace(-0.4, 1, sample_count)) + 0.3 * (rng.random(sample_count) < 0.3)
    data += 0.05 * rng.normal(size=sample_count)
    first, second = np.diff(np.eye(sample_count), axis=0), np.diff(np.eye(sample_count - 1), axis=0)
    rows = np.block(
        [
            [np.eye(sample_count), np.zeros((sample_count, sample_count - 1))],
            [1.3 * first, -1.3 * np.eye(sample_count - 1)],
            [np.zeros((sample_count - 2, sample_count)), 1.3 * 0.9 * second],
        ]
    )
    target, slack = np.pad(data, (0, len(rows) - sample_count)), np.eye(len(rows))
    expected = linprog(
        np.pad(np.ones(len(rows)), (rows.shape[1], 0)),
        np.block([[rows, -slack], [-rows, -slack]]),
        np.concatenate([target, -target]),
        bounds=(None, None),
    ).x
    line = convert_to_batch(data, sample_count)
    term = likelihoods.AbsoluteError(LeastSquares(Identity((1, sample_count)), line, 1.0), 0.01)
    actual = solve_flattened(
        term, regularisers.GeneralisedVariation(torch.tensor(0.013), 0.9), line, 3000
    )
    np.testing.assert_allclose(actual, expected[:sample_count], atol=2e-3)


def test_complex_l1_finds_the_geometric_median(create_dense_operator):
    # The Fermat point of a right isosceles triangle, rotated and translated.
    corners, fermat = np.array([0, 1, 1j]), (3 - np.sqrt(3)) / 6 * (1 + 1j)
    data = convert_to_batch(corners * (0.6 + 0.8j) + 0.2, 3)
    term = likelihoods.AbsoluteError(
        LeastSquares(create_dense_operator(np.ones((3, 1)) + 0j, (1,)), data, 2), 0.3
    )
    actual = solve_flattened(
        term, regularisers.TotalVariation(torch.tensor(0.01)), data[..., :1], 300
    )
    assert actual[0] == pytest.approx(fermat * (0.6 + 0.8j) + 0.2, abs=1e-5)


@pytest.mark.parametrize(("shape", "phase"), [((5, 4), 1), ((3, 4, 3), 0.6 + 0.8j)])
def test_strong_tgv_converges_to_affine_fit(shape, phase):
    ramps = np.column_stack([np.ones(np.prod(shape)), *np.indices(shape).reshape(len(shape), -1)])
    rng = np.random.default_rng(0)
    data = ramps @ rng.normal(0, 0.05, len(shape) + 1) + rng.normal(0, 0.02, len(ramps))
    actual = denoise(
        convert_to_batch(phase * data, *shape),
        regularisers.GeneralisedVariation(torch.tensor(0.1), 2),
    )
    np.testing.assert_allclose(actual / phase, ramps @ np.linalg.lstsq(ramps, data)[0], atol=2e-4)


@pytest.mark.parametrize("phase", [1, 0.6 + 0.8j])
@pytest.mark.parametrize(
    ("filters", "levels"), [(create_wavelet_filters("haar"), 2), (create_cosine_filters(3), 1)]
)
def test_sparse_denoising_matches_dual_solution(filters, levels, phase):
    bank, data = FilterBank((1, 5, 6), filters, levels), np.random.default_rng(0).random(30)
    gains = 0.5**bank.band_levels
    atoms = bank(torch.eye(30).double().view(30, 1, 5, 6)) * gains.view(-1, 1, 1, 1)
    atoms = 0.05 * atoms.flatten(1).numpy()
    expected = data - atoms @ lsq_linear(atoms, data, (-1, 1), method="bvls").x
    actual = denoise(
        convert_to_batch(phase * data, 5, 6),
        regularisers.Sparsity(torch.tensor(0.05), bank, gains),
        500,
    )
    np.testing.assert_allclose(actual / phase, expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(9, 7), (1, 6), (6, 1), (3, 5, 4)])
def test_tv_descent_matches_normalised_gradient_steps(build_difference_matrices, shape):
    images = torch.rand(2, 1, *shape, generator=torch.Generator().manual_seed(0))
    step, matrices = (
        torch.tensor([[0.1], [0.03]]),
        torch.from_numpy(build_difference_matrices(shape)).float(),
    )
    expected = images.flatten(1)
    for _ in range(3):
        x = expected.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(((matrices @ x.T).square().sum(0) + 0.01).sqrt().sum(), x)
        expected = x - step * gradient / gradient.norm(dim=1, keepdim=True)
    step = step.view(2, 1, *[1] * len(shape))
    actual = descend_total_variation(images, step, steps=3, smoothing=0.1)
    torch.testing.assert_close(actual.flatten(1), expected)
