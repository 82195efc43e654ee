"""Construction, copies with other settings, solutions and `repr` of a method."""

import doctest

import pytest
import torch

import ddl_torch
from ddl_torch import methods
from ddl_torch.errors import InputError
from ddl_torch.methods import CgSense, Modl, TotalVariation, Vdsr, build_method, registry
from ddl_torch.tasks import Denoise, Mri, MriMeasurement, Seed, SuperResolution, build_task


def simulate_measurement(task, image):
    return task.simulate(task.prepare_images(image), torch.ones(1), [Seed("a")]).measurement


@pytest.mark.parametrize("module", [methods.base, methods.loading, methods.registry])
def test_docstring_examples(module):
    failed_count, attempted_count = doctest.testmod(module)
    assert attempted_count > 0
    assert failed_count == 0


def test_every_built_in_class_is_exported():
    for cls in registry._BUILT_IN_METHODS.values():
        assert cls.__name__ in methods.__all__
        assert getattr(methods, cls.__name__) is cls


def test_discovery_descends_into_sub_packages(tmp_path, monkeypatch):
    package = tmp_path / "nested_for_test"
    package.mkdir()
    (package / "__init__.py").touch()
    source = "from ddl_torch.methods import Method\nclass Nested(Method):\n    name = 'nested'\n"
    (package / "method.py").write_text(source)
    monkeypatch.setattr(methods.classical, "__path__", [*methods.classical.__path__, str(tmp_path)])
    assert "nested" in {cls.name for cls in registry._discover_built_in()}


def test_constructor_and_build_method_give_equal_settings():
    assert (
        Modl(task=Mri(), rounds=3).settings == build_method("modl", Mri(), {"rounds": 3}).settings
    )
    assert TotalVariation(steps=7).settings == ddl_torch.load("tv", steps=7).settings


@pytest.mark.parametrize(
    ("construct", "message"),
    [
        (lambda: Modl(), "task must be a Task, got None"),
        (lambda: Modl(task="mri"), "task must be a Task.*got 'mri'"),
        (lambda: Modl(Mri()), "its task as task="),
        (lambda: Vdsr(task=Mri()), "does not run on the task mri"),
        (lambda: TotalVariation(0.1), "got settings=0.1"),
        (lambda: TotalVariation(wieght=0.1), "did you mean weight"),
        (lambda: TotalVariation().with_settings(steps=0), "steps=0 must be positive"),
        (lambda: TotalVariation().with_settings(step=3), "did you mean steps"),
        (lambda: Vdsr(task=SuperResolution()).with_settings(width=4), "width is fixed at 32"),
    ],
)
def test_rejects_invalid_arguments(construct, message):
    with pytest.raises(InputError, match=message):
        construct()


@pytest.mark.parametrize("task_name", ["ct_from_mri", "mri_from_ct"])
def test_guided_method_stores_its_guide_translator(task_name):
    assert "base.low" in Modl(task=build_task(task_name), guided=True, widths=[4]).state_dict()


def test_with_settings_shares_weights_without_mutation(create_body_phantom):
    original = Modl(task=Denoise(), widths=[4], rounds=3, cg_steps=2)
    torch.nn.init.normal_(original.denoiser.tail.weight, std=0.1)
    changed = original.with_settings(rounds=1)
    changed.provenance.edges.append("rounds")
    assert (original.settings.rounds, original.provenance.edges) == (3, [])

    reference = Modl(task=Denoise(), widths=[4], rounds=1, cg_steps=2)
    reference.denoiser.load_state_dict(original.denoiser.state_dict())
    measurement = simulate_measurement(Denoise(), create_body_phantom())
    image = changed(measurement)
    torch.testing.assert_close(image, reference(measurement))
    image.sum().backward()
    assert original.denoiser.tail.weight.grad.any()


@pytest.mark.parametrize("set_count", [1, 2])
def test_solve_calls_an_overriding_forward(set_count, create_body_phantom):
    class Doubled(CgSense):
        def forward(self, measurement):
            return 2 * super().forward(measurement)

    kspace = simulate_measurement(Mri(coils=4, calibration=12), create_body_phantom()).data
    measurement = MriMeasurement.from_kspace(kspace, sets=set_count)
    expected = 2 * CgSense(steps=3)(measurement)
    torch.testing.assert_close(Doubled(steps=3).solve(measurement), expected)
    torch.testing.assert_close(Doubled(steps=3).compute_solution(measurement).image, expected)
    assert CgSense(steps=3).solve(measurement).shape[1] == set_count


def test_warm_start_has_data_grid_and_units(create_body_phantom):
    task = Mri(coils=4, calibration=12, acceleration=2)
    measurement = MriMeasurement.from_kspace(
        1000 * simulate_measurement(task, create_body_phantom()).data
    )
    method = Modl(task=task, widths=[4], rounds=1, start_steps=10).eval()
    expected = TotalVariation(weight=0.125, steps=10)(measurement)
    torch.testing.assert_close(method.compute_solution(measurement).warm_start.image, expected)
    cropped = method.with_settings(margin=4).compute_solution(measurement).warm_start.image
    assert (cropped - expected).norm() < 0.1 * expected.norm()


def test_shipped_model_repr_is_short():
    text = repr(ddl_torch.load("mri-modl"))
    assert text.startswith("Modl(task=mri, ")
    assert len(text) < 80
