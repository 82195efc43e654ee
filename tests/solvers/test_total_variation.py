import pytest
import torch
from skimage.restoration import denoise_tv_chambolle

from ddl_torch.operators import ParallelBeam, Projector, Resize
from ddl_torch.solvers import (
    FilteredLeastSquares,
    LeastSquares,
    estimate_filtered_norm,
    minimise_total_variation,
)
from ddl_torch.solvers.total_variation import denoise_total_variation


@pytest.mark.parametrize("phase", [1.0, 0.6 + 0.8j])
def test_denoising_matches_scikit_image(create_body_phantom, phase):
    noisy = create_body_phantom() + 0.1 * torch.randn(
        1, 1, 45, 38, generator=torch.Generator().manual_seed(0)
    )
    expected = denoise_tv_chambolle(noisy[0, 0].double().numpy(), 0.05, 1e-9, 5000)
    identity = Resize((45, 38), (45, 38))
    data = phase * noisy
    actual = minimise_total_variation(
        LeastSquares(identity, data, 1.0), data, torch.tensor(0.05), steps=500, non_negative=False
    )
    assert (actual[0, 0] / phase - torch.from_numpy(expected)).abs().max() < 2e-3
    actual = denoise_total_variation(data, torch.tensor(0.05), steps=150)
    assert (actual[0, 0] / phase - torch.from_numpy(expected)).abs().max() < 2e-3


def test_preconditioner_accelerates_convergence_to_same_solution(create_body_phantom):
    truth = create_body_phantom((21, 18))
    operator = Projector(ParallelBeam((21, 18), torch.arange(8) * torch.pi / 8, 29))
    data = operator(truth) + 0.1 * torch.randn(
        1, 1, 8, 29, generator=torch.Generator().manual_seed(0)
    )
    power = (torch.fft.rfftfreq(29) / 0.2).clamp(0.05, 1)
    filtered = FilteredLeastSquares(
        operator, data, estimate_filtered_norm(operator, power), power, 1 + 0 * data
    )
    unfiltered = LeastSquares(operator, data, 1.01 * operator.norm())

    def solve(term, steps):
        weight = torch.tensor(0.1 / term.norm**2)
        return minimise_total_variation(term, 0 * truth, weight, steps=steps, non_negative=True)

    converged = solve(unfiltered, 3000)
    assert (solve(filtered, 1500) - converged).abs().max() < 5e-3
    assert (solve(filtered, 30) - converged).norm() < (solve(unfiltered, 30) - converged).norm()


def test_rays_are_weighted_by_inverse_variance():
    generator = torch.Generator().manual_seed(0)
    operator = Projector(ParallelBeam((6, 5), [0.0, 0.7, 1.9, 2.5], 9))
    data, variance = 0.2 + torch.rand(2, 1, 1, 4, 9, generator=generator)
    power = torch.linspace(0.3, 1, 5)
    term = FilteredLeastSquares(
        operator, data, estimate_filtered_norm(operator, power), power, variance
    )
    prior_mean = torch.rand(1, 1, 6, 5, generator=generator)
    matrix = operator(torch.eye(30).reshape(30, 1, 6, 5)).flatten(1).T
    weighted = matrix.T / (variance.flatten() * term.norm**2)
    expected = torch.linalg.solve(
        weighted @ matrix + 0.1 * torch.eye(30),
        weighted @ data.flatten() + 0.1 * prior_mean.flatten(),
    )
    torch.testing.assert_close(
        term.apply_prox(prior_mean, 0.1, steps=60).flatten(), expected, atol=1e-4, rtol=0
    )
    # At this weight, the solution is the constant image that best fits the weighted data.
    constant_image = minimise_total_variation(
        term, prior_mean, torch.tensor(1.0), steps=2000, non_negative=False
    )
    expected_constant = (weighted @ data.flatten()).sum() / (weighted @ matrix).sum()
    torch.testing.assert_close(
        constant_image, expected_constant.expand_as(constant_image), atol=1e-3, rtol=0
    )
