"""The unrolled loop against closed-form solutions, and on a user's own operator."""

import pytest
import torch

import ddl_torch
from ddl_torch.methods.unrolled import UnrolledSettings
from ddl_torch.methods.unrolled.assembly import build_loop
from ddl_torch.methods.unrolled.schedule import compute_geometric_schedule
from ddl_torch.operators import Operator
from ddl_torch.tasks import Measurement

SMALL_SETTINGS = {
    "tv": {"steps": 30},
    "map": {"steps": 30, "prior": "wavelet"},
    "tgv": {"steps": 30},
    "newton": {"steps": 3},
    "cg": {},
    "landweber": {"steps": 30},
    "gradient_descent": {"steps": 30},
    "dictionary": {"atoms": 25, "patch": 4, "sparsity": 6, "ksvd_rounds": 1, "rounds": 2},
    "pnp": {"rounds": 2},
}


@pytest.fixture
def dense_problem():
    """A 24 x 16 matrix of norm 1, its data, and their measurement of 4 x 4 images."""
    generator = torch.Generator().manual_seed(0)
    matrix, data = torch.randn(24, 16, generator=generator), torch.randn(24, generator=generator)
    matrix /= torch.linalg.matrix_norm(matrix, 2)
    operator = Operator.from_functions(lambda x: x.flatten(1) @ matrix.T, domain_shape=(1, 4, 4))
    one = torch.ones(1, 1, 1, 1)
    return matrix, data, Measurement(data[None], operator, one, 0.01 * one, operator_norm=1.0)


@pytest.mark.parametrize("admm", [True, False])
def test_loop_with_a_quadratic_prior_converges_to_its_tikhonov_solution(admm, dense_problem):
    matrix, data, measurement = dense_problem
    weight, shrinkage = 0.3, 0.5
    settings = UnrolledSettings("adjoint", admm=admm, prior_weight=weight, cg_steps=16)
    loop = build_loop(settings, lambda _, image, *__: image / (1 + shrinkage), measurement)
    image = loop.run(measurement, iteration_count=60, averaged_count=1).image
    # ADMM finds the exact minimiser; plain splitting finds that of the prior's Moreau envelope.
    penalty = weight * shrinkage / (1 if admm else 1 + shrinkage)
    expected = torch.linalg.solve(matrix.T @ matrix + penalty * torch.eye(16), matrix.T @ data)
    torch.testing.assert_close(image.flatten(), expected, atol=1e-3, rtol=0)


def test_loop_averages_the_last_iterates(dense_problem):
    *_, measurement = dense_problem
    settings = UnrolledSettings("adjoint", cg_steps=0)
    loop = build_loop(settings, lambda _, image, __, iteration: 0 * image + iteration, measurement)
    assert (loop.run(measurement, iteration_count=6, averaged_count=3).image == 4).all()


def test_geometric_schedule_holds_the_last_level_for_averaged_iterations(dense_problem):
    settings = UnrolledSettings(rounds=4, averaged=2, first_level=8, last_level=2, prior_weight=64)
    schedule = [compute_geometric_schedule(settings, dense_problem[2], i) for i in range(4)]
    expected = torch.tensor([[8.0, 1], [4, 4], [2, 16], [2, 16]])
    torch.testing.assert_close(torch.tensor(schedule), expected)


@pytest.mark.parametrize("name", SMALL_SETTINGS)
@pytest.mark.parametrize(("channel_count", "is_complex"), [(1, False), (3, False), (2, True)])
def test_method_reconstructs_generic_measurement(
    name, channel_count, is_complex, create_body_phantom
):
    generator = torch.Generator().manual_seed(0)
    target = torch.cat([create_body_phantom((24, 20), seed) for seed in range(2 * channel_count)])
    target = target.view(2, channel_count, 24, 20) * (0.6 + 0.8j if is_complex else 1)
    indices = torch.randperm(target[0].numel(), generator=generator)[: 3 * target[0].numel() // 4]
    operator = Operator.from_functions(
        lambda x: 5 * x.flatten(1)[:, indices],
        domain_shape=tuple(target.shape[1:]),
        dtype=target.dtype,
    )
    data = operator(target)
    data = data + 0.05 * torch.randn(data.shape, dtype=data.dtype, generator=generator)
    measurement = Measurement.from_operator(data, operator, noise_sigma=0.05)
    image = ddl_torch.load(name, **SMALL_SETTINGS[name])(measurement)
    assert (image.shape, image.dtype) == (target.shape, target.dtype)
    zero_filled_error = (operator.adjoint(data) / 25 - target).norm()
    assert (image - target).norm() < 0.6 * zero_filled_error
