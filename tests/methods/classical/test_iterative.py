"""The classical iterative methods, beyond the contract in test_contract.py."""

from dataclasses import replace
from typing import get_args, get_type_hints

import pytest
import torch

from ddl_torch.data.phantoms import generate_phantom
from ddl_torch.errors import InputError
from ddl_torch.methods import build_method
from ddl_torch.methods.classical.map import MapSettings
from ddl_torch.operators import resize
from ddl_torch.tasks import Deblur, Denoise, FewViewCt, LowDoseCt, Mri, Seed
from ddl_torch.tasks.image.denoise import DenoiseMeasurement

PRIORS = get_args(get_type_hints(MapSettings)["prior"])
NOISE_MODELS = "gaussian", "l1", "poisson", "weighted"
CT_TASK = FewViewCt(size=37, views=12)
CONE_BEAM_TASK = LowDoseCt(size=21, views=10, slices=5, photons=3000)
MRI_TASK = Mri(coils=4, calibration=12, acceleration=3)
CASES = [
    *(
        (CT_TASK, "map", {"data": data, "prior": prior})
        for data in NOISE_MODELS
        for prior in PRIORS
    ),
    *(
        (MRI_TASK, "map", {"data": data, "prior": prior})
        for data in NOISE_MODELS[:2]
        for prior in PRIORS
    ),
    *(
        (CONE_BEAM_TASK, "map", {"data": d, "prior": p})
        for d, p in zip(NOISE_MODELS * 2, PRIORS, strict=False)
    ),
    *(
        (CONE_BEAM_TASK, name, {})
        for name in ("art", "sart", "art_tv", "sart_tv", "landweber", "cg")
    ),
    *((CONE_BEAM_TASK, name, {}) for name in ("gradient_descent", "newton")),
]
parametrize_cases = pytest.mark.parametrize(
    ("task", "name", "settings"),
    [pytest.param(*p, id="-".join([p[0].name, p[1], *p[2].values()])) for p in CASES],
)


def simulate_example(task, device="cpu"):
    images = resize(torch.from_numpy(generate_phantom(2))[:1, None], (49, 41))
    if task is CONE_BEAM_TASK:
        images = images[:, :, None] * torch.linspace(0.8, 1, task.slices).view(-1, 1, 1)
    images, field_mm = task.prepare_images(images).to(device), torch.tensor([200.0], device=device)
    return task.simulate(images, field_mm, [Seed("a")])


def compute_error(example, name, **settings):
    image = build_method(name, settings=settings)(example.measurement)
    return float((image.abs() - example.target.abs()).norm())


def limit_steps(name, settings):
    return settings | {"steps": 3 if name == "newton" else 25}


@parametrize_cases
def test_default_weights_improve_on_direct_reconstruction(task, name, settings):
    measurement, target = example = simulate_example(task)
    direct_error = (measurement.reconstruct_direct().abs() - target.abs()).norm()
    assert compute_error(example, name, **limit_steps(name, settings)) < 0.9 * direct_error


@parametrize_cases
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_matches_cpu(task, name, settings):
    method = build_method(name, settings=limit_steps(name, settings))
    expected = method(simulate_example(task).measurement)
    image = method(simulate_example(task, "cuda").measurement).cpu()
    assert (image - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("task", "matching_model", "other_models", "strengths"),
    [
        (replace(CT_TASK, views=30, outliers=0.05), "l1", ["gaussian", "poisson"], [0.5, 2, 8]),
        (replace(CT_TASK, views=40, photons=10), "poisson", ["gaussian", "weighted"], [1, 2, 4]),
    ],
)
def test_matching_noise_model_has_lowest_error(task, matching_model, other_models, strengths):
    def compute_min_error(data):
        return min(
            compute_error(simulate_example(task), "map", data=data, strength=s, steps=80)
            for s in strengths
        )

    assert compute_min_error(matching_model) < 0.95 * min(map(compute_min_error, other_models))


@pytest.mark.parametrize("data", ["poisson", "weighted"])
def test_count_models_denoise_poisson_image(create_body_phantom, data):
    clean = create_body_phantom() ** 3
    counts = torch.poisson(60 * clean, torch.Generator().manual_seed(0))
    measurement = DenoiseMeasurement.from_images(counts, noise=4.0, peak=60)
    image = build_method("map", settings={"data": data, "steps": 60})(measurement)
    assert (image - 60 * clean).norm() < 0.7 * (counts - 60 * clean).norm()


@pytest.mark.parametrize("data", ["poisson", "weighted"])
@pytest.mark.parametrize(
    ("task", "reason"),
    [
        (MRI_TASK, "complex"),
        (replace(CT_TASK, photons=None), "no photon count"),
        (Denoise(), "negative"),
    ],
)
def test_count_models_reject_non_count_data(task, reason, data):
    with pytest.raises(InputError, match=f"data={data} needs counts.*{reason}.*data=gaussian"):
        compute_error(simulate_example(task), "map", data=data)


@pytest.mark.parametrize("name", ["landweber", "gradient_descent", "cg"])
def test_discrepancy_stopping_limits_noise_amplification(name):
    example = simulate_example(Deblur(noise=0.03))
    assert compute_error(example, name) < 0.7 * compute_error(example, name, discrepancy=0)


def test_default_map_equals_tv():
    measurement = simulate_example(CT_TASK).measurement
    assert torch.equal(build_method("map")(measurement), build_method("tv")(measurement))


@pytest.mark.parametrize("name", ["art", "sart"])
def test_refine_image_resumes_passes_without_mutation(name):
    measurement = simulate_example(CT_TASK).measurement.normalise_intensity()
    two_passes, three_passes, five_passes = (
        build_method(name, settings={"steps": steps}) for steps in (2, 3, 5)
    )
    initial_value = two_passes.reconstruct(measurement)
    assert torch.equal(
        three_passes.refine_image(measurement, initial_value), five_passes.reconstruct(measurement)
    )
    assert torch.equal(initial_value, two_passes.reconstruct(measurement))


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("sart", "relaxation", 2),
        ("art_tv", "momentum", 1),
        ("cg", "discrepancy", -1),
        ("map", "patch", 1),
        ("map", "levels", 9),
        ("map", "data", "laplace"),
    ],
)
def test_rejects_out_of_range_setting(name, setting, value):
    with pytest.raises(InputError, match=f"{setting}="):
        build_method(name, settings={setting: value})
