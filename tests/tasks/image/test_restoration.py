import numpy as np
import pytest
import torch
from scipy import ndimage

from ddl_torch.errors import InputError
from ddl_torch.io import read_scan
from ddl_torch.tasks import (
    Deblur,
    DeblurMeasurement,
    Denoise,
    DenoiseMeasurement,
    Inpaint,
    InpaintMeasurement,
    Seed,
    build_task,
    estimate_noise,
)

TASKS = [Denoise(), Deblur(), Inpaint(missing=0.3, hole=3, noise=0.02)]
parametrize_tasks = pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)


def simulate_measurement(task, images, *seeds):
    return task.simulate(images, torch.ones(len(images)), seeds or [Seed("a")]).measurement


def generate_white_noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


@parametrize_tasks
def test_item_depends_only_on_its_seed(task, create_body_phantom):
    images = torch.cat([create_body_phantom(), create_body_phantom()])
    batched_data = simulate_measurement(task, images, Seed("b"), Seed("a")).data
    torch.testing.assert_close(batched_data[1:], simulate_measurement(task, images[1:]).data)
    assert not torch.allclose(batched_data[0], batched_data[1])


@parametrize_tasks
def test_residual_matches_declared_noise_sigma(task, create_body_phantom):
    image = create_body_phantom((151, 122))
    measurement = simulate_measurement(task, image)
    residual = measurement.data - measurement.operator(image)
    assert residual[residual != 0].std() == pytest.approx(task.noise, rel=0.03)
    assert measurement.noise.item() == pytest.approx(task.noise)
    expected = {key: value for key, (value,) in task.get_training_range().items()}
    assert measurement.get_acquisition_parameters() == pytest.approx(expected, rel=0.01)


@parametrize_tasks
def test_prox_solves_normal_equations(task, create_body_phantom):
    data_term, prior_mean = (
        simulate_measurement(task, create_body_phantom()).data_term,
        generate_white_noise(1, 1, 45, 38),
    )
    image = data_term.apply_prox(prior_mean, 0.3, steps=40 if task.name == "deblur" else 0)
    gradient = data_term.operator.adjoint(data_term.operator(image) - data_term.data) + 0.3 * (
        image - prior_mean
    )
    assert gradient.abs().max() < 1e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("denoise", {"noise": 25}),
        ("denoise", {"vary": {"noise": [0.1, -0.1]}}),
        ("deblur", {"blur": 0}),
        ("inpaint", {"missing": 1}),
        ("inpaint", {"hole": 0}),
    ],
)
def test_rejects_invalid_settings(name, settings):
    with pytest.raises(InputError, match="must be"):
        build_task(name, settings)


def test_psf_is_normalised_and_reports_sigma(create_body_phantom):
    impulse = np.zeros((21, 25))
    impulse[10, 12] = 900
    psf = torch.from_numpy(ndimage.gaussian_filter(impulse, 2))
    measurement = DeblurMeasurement.from_images(create_body_phantom(), psf, noise=0)
    expected = ndimage.gaussian_filter(create_body_phantom()[0, 0], 2)
    np.testing.assert_allclose(
        measurement.operator(create_body_phantom())[0, 0], expected, atol=1e-5
    )
    assert measurement.get_acquisition_parameters()["blur"] == pytest.approx(2, rel=0.01)


def test_holes_are_square_and_constant_across_slices():
    known = Inpaint(missing=0.02, hole=5).sample_mask((91, 83), Seed("a", 3))
    squares = ndimage.binary_opening(np.pad(~known, 4, "edge"), np.ones((5, 5)))[4:-4, 4:-4]
    np.testing.assert_array_equal(squares, ~known)
    assert torch.equal(known, Inpaint(missing=0.02, hole=5).sample_mask((91, 83), Seed("a", 4)))


def test_interpolates_ramp_across_large_nan_hole():
    ramp = (torch.linspace(0, 0.6, 131)[:, None] + torch.linspace(0, 0.4, 157))[None, None]
    known = torch.ones(131, 157, dtype=torch.bool)
    known[23:101, 41:130] = False
    image = InpaintMeasurement.from_images(ramp.where(known, torch.nan), known).reconstruct_direct()
    assert torch.equal(image[..., known], ramp[..., known])
    assert (image - ramp).abs().max() < 0.03


def test_fully_masked_item_is_zero_and_does_not_affect_batch(create_body_phantom):
    known = torch.cat(
        [generate_white_noise(1, 1, 45, 38) > 0, torch.zeros(1, 1, 45, 38, dtype=torch.bool)]
    )
    batched_result = InpaintMeasurement.from_images(
        torch.cat([create_body_phantom(), create_body_phantom()]), known
    ).reconstruct_direct()
    single_result = InpaintMeasurement.from_images(
        create_body_phantom(), known[0]
    ).reconstruct_direct()
    torch.testing.assert_close(batched_result, torch.cat([single_result, 0 * single_result]))


@pytest.mark.parametrize("artefact", ["none", "padding", "saturation"])
def test_estimates_noise_per_image_in_input_units(create_body_phantom, artefact):
    sigmas = torch.tensor([5.0, 25.0]).reshape(2, 1, 1, 1)
    images = 255 * create_body_phantom((201, 173)) + sigmas * generate_white_noise(2, 1, 201, 173)
    if artefact == "padding":
        images[..., :90] = 0
    if artefact == "saturation":
        images = images.clamp(0, 255)
    noise = DenoiseMeasurement.from_images(images, peak=255).noise
    torch.testing.assert_close(noise, sigmas, rtol=0.06, atol=0)


@pytest.mark.parametrize("size", [(1, 9), (2, 3), (5, 40), (45, 38)])
def test_noise_estimate_of_constant_image_is_zero(size):
    assert estimate_noise(torch.full((1, 1, *size), 0.7)) == 0


def test_noise_estimate_of_phantom_is_zero(create_body_phantom):
    assert estimate_noise(create_body_phantom((121, 93))) < 1e-6


@pytest.mark.parametrize(("sigma", "tolerance"), [(5, 0.07), (10, 0.04), (50, 0.02)])
def test_noise_is_estimated_on_set14(real_data, sigma, tolerance):
    errors = []
    for path in sorted((real_data / "sr" / "Set14").iterdir()):
        image = torch.from_numpy(next(read_scan(path).slices()))[None, None]
        errors.append(
            abs(
                estimate_noise(image + sigma * generate_white_noise(*image.shape)).item() / sigma
                - 1
            )
        )
    assert np.mean(errors) < tolerance
