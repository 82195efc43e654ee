"""A user's own operator under the untrained methods, and operators exchanged with deepinv."""

import pytest
import torch
from skimage import data as skimage_data
from torch.nn import functional

import ddl_torch
from ddl_torch.operators import Operator, ParallelBeam, Projector
from ddl_torch.tasks import Measurement

SIZE = 40
SHAPE = (1, SIZE, SIZE)
METHODS = ["cg", "tv", "map", "dictionary", "pnp"]
CAMERA = functional.avg_pool2d(torch.from_numpy(skimage_data.camera())[None, None] / 255, 4)
IMAGE = CAMERA[..., 16 : 16 + SIZE, 36 : 36 + SIZE].contiguous()


def draw(*shape, dtype=torch.float32, seed=0):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def compute_psnr(image, reference=IMAGE):
    return float(-10 * (image - reference).abs().square().mean().log10())


def simulate_data(operator, image=IMAGE, sigma=0.01):
    data = operator(image)
    return data + sigma * draw(*data.shape, dtype=data.dtype, seed=1)


def reconstruct(name, data, operator, noise_sigma=None, **settings):
    return ddl_torch.load(name, **settings)(Measurement.from_operator(data, operator, noise_sigma))


def blur_by_motion(images):
    return sum(images.roll((shift, shift), (2, 3)) for shift in range(-2, 3)) / 5


@pytest.fixture(scope="module")
def matrix():
    return draw(round(0.24 * SIZE**2), SIZE**2, seed=2) / SIZE


@pytest.fixture(scope="module")
def projections(matrix):
    return Operator.from_functions(
        lambda x: x.flatten(1) @ matrix.T,
        lambda y: (y @ matrix).view(-1, *SHAPE),
        domain_shape=SHAPE,
    )


@pytest.mark.parametrize("name", METHODS)
def test_removes_motion_blur_without_adjoint_or_noise_sigma(name):
    operator = Operator.from_functions(blur_by_motion, domain_shape=SHAPE)
    data = simulate_data(operator)
    assert compute_psnr(reconstruct(name, data, operator)) > compute_psnr(data) + 5


@pytest.mark.parametrize("name", METHODS)
def test_recovers_image_from_random_projections(name, projections, matrix):
    data = simulate_data(projections, sigma=0.002)
    minimum_norm = torch.linalg.lstsq(matrix, data[0]).solution.view(SHAPE)
    image = reconstruct(name, data, projections)
    assert compute_psnr(image) > compute_psnr(minimum_norm) + 12


def test_default_pnp_schedule_converges_on_random_projections(projections):
    arguments = simulate_data(projections, sigma=0.002), projections, 0.002
    default = compute_psnr(reconstruct("pnp", *arguments))
    assert default > compute_psnr(reconstruct("pnp", *arguments, rounds=60)) - 1
    assert default > compute_psnr(reconstruct("tv", *arguments)) + 1


@pytest.mark.parametrize("name", METHODS)
def test_recovers_complex_image_from_fourier_samples(name):
    reference = IMAGE * torch.exp(1j * torch.linspace(0, 2, SIZE))
    frequencies = torch.fft.fftfreq(SIZE).abs()
    mask = (draw(SIZE, SIZE) > 0.3) | ((frequencies[:, None] < 0.08) & (frequencies < 0.08))
    operator = Operator.from_functions(
        lambda x: torch.fft.fft2(x, norm="ortho")[..., mask], domain_shape=SHAPE
    )
    data = simulate_data(operator, reference)
    image = reconstruct(name, data.numpy()[0], operator, 0.01)
    assert compute_psnr(image, reference) > compute_psnr(operator.adjoint(data), reference) + 1


@pytest.mark.parametrize(
    ("name", "gain", "intensity"), [("cg", 1e12, 1e-6), ("tv", 1e-12, 1e6), ("pnp", 1e9, 1e9)]
)
def test_result_is_independent_of_scaling(name, gain, intensity):
    operator = Operator.from_functions(blur_by_motion, domain_shape=SHAPE)
    data = simulate_data(operator)
    actual = reconstruct(name, gain * intensity * data, gain * operator) / intensity
    torch.testing.assert_close(actual, reconstruct(name, data, operator), rtol=0, atol=2e-3)


@pytest.mark.parametrize("name", ["cg", "tv"])
def test_items_of_a_batch_are_independent_and_may_be_empty(name, projections):
    data = simulate_data(projections)
    images = reconstruct(name, torch.cat([50 * data.flip(1), data, 0 * data]), projections)
    assert compute_psnr(images[1:2], reconstruct(name, data, projections)) > 45
    assert not images[2].any()


@pytest.mark.parametrize("name", ["tv", "dictionary", "pnp"])
@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 3, 16, 16)], ids=["colour", "volume"])
def test_denoises_channels_and_volumes(name, shape):
    reference = IMAGE[..., :16, :16].expand(1, *shape)
    operator = Operator.from_functions(lambda x: x.flatten(1), domain_shape=shape)
    data = simulate_data(operator, reference, 0.1)
    image = reconstruct(name, data, operator, 0.1)
    assert compute_psnr(image, reference) > compute_psnr(data.view_as(image), reference) + 2


@pytest.fixture(scope="module")
def deepinv():
    import deepinv

    return deepinv


@pytest.mark.parametrize("name", METHODS)
def test_reconstructs_from_deepinv_physics(deepinv, name):
    physics = deepinv.physics.Downsampling(SHAPE, filter="bilinear", factor=2)
    operator = Operator.from_functions(physics.A, physics.A_adjoint, domain_shape=SHAPE)
    data = physics(IMAGE)
    baseline = functional.interpolate(data, scale_factor=2)
    assert compute_psnr(reconstruct(name, data, operator)) > compute_psnr(baseline) + 1


def test_deepinv_inverts_our_projector(deepinv):
    projector = Projector(ParallelBeam((SIZE, SIZE), torch.arange(90) * torch.pi / 90, 60))
    physics = deepinv.physics.LinearPhysics(
        A=lambda x, **_: projector(x), A_adjoint=lambda y, **_: projector.adjoint(y), max_iter=60
    )
    assert compute_psnr(physics.A_dagger(physics(IMAGE))) > 35
