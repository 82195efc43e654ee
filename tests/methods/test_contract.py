"""The contract of every method, on every task family that it supports."""

import warnings
from copy import deepcopy
from dataclasses import replace
from functools import cache

import pytest
import torch

from ddl_torch.data.phantoms import generate_phantom
from ddl_torch.errors import InputError
from ddl_torch.methods import (
    build_method,
    get_method_class,
    list_method_names,
    load_checkpoint,
    save_checkpoint,
)
from ddl_torch.operators import resize
from ddl_torch.tasks import (
    CtMeasurement,
    Deblur,
    Denoise,
    FewViewCt,
    Inpaint,
    LimitedAngleCt,
    LowDoseCt,
    Mri,
    MriMeasurement,
    Seed,
    SuperResolution,
)

TASKS = {
    "sr": SuperResolution(scale=2.4),
    "ct": FewViewCt(size=37, views=12),
    "mri": Mri(coils=4, calibration=12, acceleration=3),
    "denoise": Denoise(),
    "deblur": Deblur(),
    "inpaint": Inpaint(),
}
# For methods that do not support the default task of their family.
TASK_OVERRIDES = {"fourier": replace(TASKS["ct"], beam="parallel")}
LOOP_SETTINGS = {"rounds": 2, "start": "tv", "start_steps": 5}
# One schedule for the three methods with pairs, so that they can be compared.
SCHEDULE_SETTINGS = {
    "admm": False,
    "first_level": 1,
    "last_level": 1,
    "prior_weight": 0.05,
    "cg_steps": 5,
}
PAIR_SETTINGS = {
    "atoms": 24,
    "patch": 5,
    "ksvd_rounds": 2,
    "training_patches": 1500,
    "shared_pair": False,
}
DICTIONARY_SETTINGS = LOOP_SETTINGS | SCHEDULE_SETTINGS | PAIR_SETTINGS
SMALL_SETTINGS = {
    "tv": {"steps": 20},
    "map": {"steps": 20, "data": "l1", "prior": "tgv"},
    "newton": {"steps": 4, "cg_steps": 8},
    "landweber": {"steps": 40},
    "gradient_descent": {"steps": 40},
    "sart_tv": {"steps": 10},
    "art_tv": {"steps": 10},
    "dictionary": {"atoms": 25, "patch": 4, "sparsity": 6, "rounds": 2, "ksvd_rounds": 2},
    "dual_dictionary": DICTIONARY_SETTINGS,
    "ista": DICTIONARY_SETTINGS | {"ista_steps": 3},
    "lista": DICTIONARY_SETTINGS | {"ista_steps": 3, "threshold": 0.03},
    "vdsr": {"depth": 3, "width": 6},
    "unet": {"widths": [6, 8]},
    "resnet": {"width": 6, "blocks": 2},
    "varnet": {"cascades": 2, "widths": [6, 8], "map_widths": [4]},
    "pnp": {"rounds": 4},
    "tgv": {"steps": 20},
    "l1_espirit": {"steps": 20},
    "modl": LOOP_SETTINGS
    | {"widths": [6, 8], "admm": True, "cg_steps": 5, "spin": True, "averaged": 2, "margin": 2},
}
# base_ct ignores the data; integration/test_ct_tasks.py covers it.
METHOD_NAMES = [name for name in list_method_names() if name != "base_ct"]
# test_unrolled.py covers the generic family.
CASES = [
    (n, family) for n in METHOD_NAMES for family in get_method_class(n).families if family in TASKS
]
parametrize_cases = pytest.mark.parametrize(("name", "family"), CASES)


@cache
def create_clean_images(seed):
    return resize(torch.from_numpy(generate_phantom(seed))[:, None], (49, 41))


def simulate_example(family, images, first_seed=0, name=None, device="cpu"):
    seeds = [Seed(str(first_seed + item)) for item in range(len(images))]
    task = TASK_OVERRIDES.get(name, TASKS[family])
    field_mm = torch.full((len(images),), 200.0, device=device)
    return task.simulate(task.prepare_images(images).to(device), field_mm, seeds)


@cache
def get_fitted_method(name, family):
    torch.manual_seed(0)
    method = build_method(name, TASKS[family], SMALL_SETTINGS.get(name))
    method.fit([simulate_example(family, create_clean_images(1)).normalise_intensity()], seed=0)
    # The last layers are initialised to zero, which would mask all others.
    if method.kind == "learned" and method.recipe:
        for parameter in method.parameters():
            parameter.data += 0.003 * torch.randn_like(parameter)
    return method.eval()


def assert_relatively_close(image, expected):
    assert (image - expected).norm() < 1e-3 * expected.norm()


@parametrize_cases
def test_error_is_bounded_by_direct_reconstruction(name, family):
    measurement, target = simulate_example(family, create_clean_images(2)[:2], name=name)
    image = get_fitted_method(name, family)(measurement)
    assert image.shape == target.shape
    direct_error = (measurement.reconstruct_direct().abs() - target.abs()).norm()
    assert (image.abs() - target.abs()).norm() < 1.2 * direct_error < 0.5 * target.norm()


@parametrize_cases
def test_batch_items_are_independent(name, family):
    images = create_clean_images(2)[:3] * torch.tensor([0.2, 1.0, 3.0]).reshape(3, 1, 1, 1)
    batched = get_fitted_method(name, family)(
        simulate_example(family, images, name=name).measurement
    )
    single = get_fitted_method(name, family)(
        simulate_example(family, images[1:2], 1, name).measurement
    )
    assert_relatively_close(batched[1:2], single)


@parametrize_cases
@pytest.mark.parametrize("value", [0.0, 0.5])
def test_empty_and_constant_images_give_finite_output(name, family, value):
    measurement, _ = simulate_example(family, torch.full((1, 1, 49, 41), value), name=name)
    assert get_fitted_method(name, family)(measurement).isfinite().all()
    zero_measurement = replace(measurement, data=0 * measurement.data, noise=0 * measurement.noise)
    assert get_fitted_method(name, family)(zero_measurement).isfinite().all()


@pytest.mark.parametrize("name", [name for name, family in CASES if family == "mri"])
class TestMri:
    @pytest.mark.parametrize("factor", [1e-7, 1e4])
    def test_output_is_scale_equivariant(self, name, factor):
        kspace, method = (
            simulate_example("mri", create_clean_images(2)[:1]).measurement.data,
            get_fitted_method(name, "mri"),
        )
        scaled = method(MriMeasurement.from_kspace(factor * kspace))
        assert_relatively_close(scaled / factor, method(MriMeasurement.from_kspace(kspace)))

    def test_combines_two_sets_of_maps(self, name):
        measurement, target = simulate_example("mri", create_clean_images(2)[:2])
        image = get_fitted_method(name, "mri")(MriMeasurement.from_kspace(measurement.data, sets=2))
        assert image.shape == target.shape
        assert (image.abs() - target.abs()).norm() < 0.3 * target.norm()

    def test_handles_zero_coil_and_zero_kspace(self, name):
        kspace = simulate_example("mri", create_clean_images(2)[:2]).measurement.data.clone()
        kspace[0, 1], kspace[1] = 0, 0
        image = get_fitted_method(name, "mri")(MriMeasurement.from_kspace(kspace))
        assert image[0].isfinite().all()
        assert not image[1].any()


@parametrize_cases
def test_checkpoint_round_trip_preserves_output(name, family, tmp_path):
    measurement, _ = simulate_example(family, create_clean_images(2)[:1], name=name)
    save_checkpoint(get_fitted_method(name, family), tmp_path / "model.ckpt")
    image = load_checkpoint(tmp_path / "model.ckpt")(measurement)
    torch.testing.assert_close(image, get_fitted_method(name, family)(measurement))


def is_family_restricted(name):
    return get_method_class(name).needs_data() or not set(get_method_class(name).families) >= set(
        TASKS
    )


@pytest.mark.parametrize(("name", "family"), [c for c in CASES if is_family_restricted(c[0])])
def test_rejects_unsupported_family(name, family):
    other_family = "ct" if family != "ct" else "mri"
    with pytest.raises(InputError, match=r"takes .*, not "):
        get_fitted_method(name, family)(
            simulate_example(other_family, create_clean_images(2)[:1]).measurement
        )


@pytest.mark.parametrize(("name", "family"), [c for c in CASES if get_method_class(c[0]).recipe])
def test_all_parameters_have_finite_nonzero_gradients(name, family):
    method, (measurement, target) = (
        get_fitted_method(name, family),
        simulate_example(family, create_clean_images(2)[:1]),
    )
    loss = (method(measurement) - target).abs().square().sum()
    for gradient in torch.autograd.grad(loss, list(method.parameters())):
        assert gradient.isfinite().all()
        assert gradient.any()


@pytest.mark.parametrize("family", TASKS)
def test_untrained_lista_equals_ista(family):
    measurement, _ = simulate_example(family, create_clean_images(2)[:1])
    lista, ista = get_fitted_method("lista", family), get_fitted_method("ista", family)
    torch.testing.assert_close(lista(measurement), ista(measurement), atol=1e-4, rtol=0)
    assert torch.equal(
        ista.pairs[1].high, get_fitted_method("dual_dictionary", family).pairs[1].high
    )


def test_warns_about_parameters_outside_training_range():
    task = replace(TASKS["ct"], views=90, beam="parallel")
    measurement, _ = task.simulate(
        task.prepare_images(create_clean_images(2)[:1]), torch.ones(1), [Seed("a")]
    )
    assert get_fitted_method("modl", "ct").check_training_range(measurement) == [
        "views is 90, but training covered 12.",
        "beam is parallel, but training covered fan.",
    ]


def test_warns_about_rotated_limited_angle_arc():
    task = LimitedAngleCt(size=32, views=12)
    model = build_method("unet", task, SMALL_SETTINGS["unet"])
    for rotation_degrees, expected_warnings in (
        (180, []),
        (-60, ["arc_middle is -60, but training covered 0."]),
    ):
        angles = torch.tensor(task.compute_angles()) + torch.pi * rotation_degrees / 180
        geometry = replace(task.create_geometry(), angles=angles)
        scan = CtMeasurement.from_sinogram(torch.ones(1, 1, *geometry.data_shape), geometry)
        assert model.check_training_range(scan) == expected_warnings


@pytest.mark.parametrize(
    ("name", "task"),
    [
        *((name, TASKS["ct"]) for name in ("fbp", "sart_tv", "tv", "dictionary")),
        *((name, LowDoseCt(size=21, views=12, slices=5)) for name in ("fbp", "cg")),
        *(("sense", replace(TASKS["mri"], mask=mask)) for mask in ("regular", "poisson")),
        ("dictionary", TASKS["denoise"]),
    ],
)
def test_output_is_independent_of_thread_count(name, task, set_thread_count):
    images = (
        create_clean_images(2)[:2] if task.depth == 1 else create_clean_images(2)[None, None, :5, 0]
    )
    seeds = [Seed(str(item)) for item in range(len(images))]
    measurement, _ = task.simulate(
        task.prepare_images(images), torch.full((len(seeds),), 200.0), seeds
    )
    method, results = build_method(name, None, SMALL_SETTINGS.get(name)), []
    for count in (1, 3):
        set_thread_count(count)
        results.append(method(measurement))
    assert (results[1] - results[0]).norm() < 2e-3 * results[0].norm()


def test_tiled_dictionary_prior_matches_single_tile():
    method, image = get_fitted_method("lista", "sr"), torch.rand(1, 1, 331, 40)
    sigma = torch.full((1, 1, 1, 1), 0.01)
    tiled = method.prior(image, sigma, 0)[..., 240:280, :]
    single_tile = method.prior(image[..., 200:320, :], sigma, 0)[..., 40:80, :]
    torch.testing.assert_close(tiled, single_tile)


@parametrize_cases
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_matches_cpu(name, family):
    task, seeds = TASK_OVERRIDES.get(name, TASKS[family]), [Seed("0")]
    images, field_mm = task.prepare_images(create_clean_images(2)[:1]), torch.tensor([200.0])
    expected = get_fitted_method(name, family)(task.simulate(images, field_mm, seeds).measurement)
    measurement, _ = task.simulate(images.cuda(), field_mm.cuda(), seeds)
    image = deepcopy(get_fitted_method(name, family)).cuda()(measurement).cpu()
    assert (image - expected).norm() < 0.02 * expected.norm()


def record_cuda_synchronisations(method, measurement):
    method(measurement)  # fills the caches
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            method(measurement)
            float(measurement.scale)  # A known synchronisation, which must be recorded.
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [(w.filename, w.lineno) for w in records if "called a synchronizing" in str(w.message)]


# `dictionary` learns between its rounds, and `ista` takes the norm of its atoms in each.
@pytest.mark.parametrize(
    ("name", "family"), [case for case in CASES if case[0] not in ("dictionary", "ista")]
)
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_synchronisations_are_independent_of_step_count(name, family):
    measurement, _ = simulate_example(family, create_clean_images(2)[:1], name=name, device="cuda")
    method = deepcopy(get_fitted_method(name, family)).cuda()
    baseline = record_cuda_synchronisations(method, measurement)
    step_settings = {"steps", "cg_steps", "start_steps", "ista_steps", "rounds"}
    doubled = {key: 2 * n for key, n in vars(method.settings).items() if key in step_settings and n}
    method.settings = replace(method.settings, **doubled)
    assert baseline
    assert record_cuda_synchronisations(method, measurement) == baseline


def test_gradients_are_finite_for_vanishing_prior_weight():
    method = deepcopy(get_fitted_method("lista", "sr"))
    method.log_weight_factors.data.fill_(-200)
    method(simulate_example("sr", create_clean_images(2)[:1]).measurement).square().sum().backward()
    assert method.pairs[0].high.grad.isfinite().all()
