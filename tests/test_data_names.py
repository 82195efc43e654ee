"""Names that reach stored files, random seeds or training, and so must survive every rename.

`data_names.json` holds their values in release 0.1.0. A field may be added; none may disappear.
Classes are found by name, so that moving a module changes nothing here.
"""

import hashlib
import json
import re
from dataclasses import fields, is_dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch

import ddl_torch
from ddl_torch.errors import InputError
from ddl_torch.methods import build_method, get_method_class, list_method_names, save_checkpoint
from ddl_torch.tasks import TASKS, Seed, build_task
from ddl_torch.tasks.base import create_generator
from ddl_torch.training import Recipe

# Each variant creates every optional parameter and buffer of its method.
VARIANTS = {
    "modl/cnn": {"denoiser": "cnn"},
    "modl/guided": {"guided": True, "adaptive": True},
    "lista/guided": {"guided": True, "adaptive": True, "shared_pair": False, "learn_steps": False},
    "dual_dictionary/linear": {"coder": "linear"},
    "dual_dictionary/lista": {"coder": "lista"},
    "dictionary/training": {"source": "training"},
    "vdsr/bias": {"bias": True},
}


@cache
def load_expected():
    return json.loads(Path(__file__).with_name("data_names.json").read_text())


def find_classes(name):
    root = Path(ddl_torch.__file__).parent
    for path in root.rglob("*.py"):
        if re.search(rf"^class {name}\b", path.read_text(encoding="utf-8"), re.MULTILINE):
            parts = path.relative_to(root.parent).with_suffix("").parts
            yield getattr(import_module(".".join(parts)), name)


def list_fields(cls):
    return (
        [field.name for field in fields(cls)] if is_dataclass(cls) else getattr(cls, "_fields", ())
    )


def build_variant(variant, build=build_method):
    name = variant.partition("/")[0]
    families = get_method_class(name).families
    task = "ct_from_mri" if "ct" in families else "mri" if "mri" in families else families[0]
    return build(name, build_task(task), VARIANTS.get(variant, {}))


def digest_names(names):
    return hashlib.sha256(" ".join(sorted(names)).encode()).hexdigest()[:12]


def list_logarithmic_parameters(method):
    """List the parameters that train at more than the recipe's learning rate."""
    groups = Recipe(optimiser="sgd", learning_rate=0.01).build_optimiser(method).param_groups
    selected = {id(p) for group in groups if group["lr"] > 0.01 for p in group["params"]}
    return [name for name, parameter in method.named_parameters() if id(parameter) in selected]


def test_generator_seed_depends_on_the_repr_of_seed():
    assert repr(Seed("scan", 3)) == "Seed(scan='scan', slice=3)"
    assert create_generator([Seed("scan", 3)], "noise").initial_seed() == load_expected()["seed"]


@pytest.mark.parametrize("name", load_expected()["task_reprs"])
def test_task_repr_in_exported_file_names_is_unchanged(name):
    assert repr(TASKS[name]()) == load_expected()["task_reprs"][name]


@pytest.mark.parametrize("beam", ["parallel", "fan", "cone"])
def test_geometry_class_names_match_the_training_range(beam):
    settings = {"size": 16, "views": 8, "beam": beam}
    name, depth = ("ct_low_dose", {"slices": 4}) if beam == "cone" else ("ct_few_view", {})
    task = build_task(name, settings | depth)
    images = torch.ones(1, 1, *depth.values(), 16, 16)
    measurement, _ = task.simulate(task.prepare_images(images), torch.tensor([200.0]), [Seed("0")])
    method = build_method("unet", task, {"widths": [2]})
    assert not [text for text in method.check_training_range(measurement) if "beam" in text]
    method.task = build_task("ct_few_view", {"beam": "parallel" if beam == "fan" else "fan"})
    assert any(f"beam is {beam}," in text for text in method.check_training_range(measurement))


def test_every_released_method_is_discovered():
    assert set(list_method_names()) >= set(load_expected()["settings_fields"])


@pytest.mark.parametrize("name", load_expected()["class_fields"])
def test_stored_class_keeps_its_fields(name):
    expected = load_expected()["class_fields"][name].split()
    candidates = [list(list_fields(cls)) for cls in find_classes(name)]
    # The order matters too, because an archive stores its named tuples as lists.
    assert expected in [[key for key in keys if key in expected] for keys in candidates]


@pytest.mark.parametrize("name", load_expected()["settings_fields"])
def test_settings_class_keeps_its_fields(name):
    expected = load_expected()["settings_fields"][name].split()
    assert set(list_fields(get_method_class(name).Settings)) >= set(expected)


@pytest.mark.parametrize("variant", load_expected()["state_dict_digests"])
def test_state_dict_keys_and_logarithmic_parameters_are_unchanged(variant):
    method, expected = build_variant(variant), load_expected()
    keys = list(method.state_dict())
    assert digest_names(keys) == expected["state_dict_digests"][variant], keys
    if method.recipe:
        names = expected["logarithmic_parameters"][variant].split()
        assert list_logarithmic_parameters(method) == names


@pytest.mark.parametrize("name", load_expected()["settings_fields"])
def test_allocation_limit_applies_to_built_in_method(name, tmp_path, monkeypatch):
    cls, path = get_method_class(name), tmp_path / "model.ckpt"
    save_checkpoint(build_variant(name), path)
    initialise = cls.__init__

    def initialise_oversized(self, *arguments):
        torch.empty(2**32, device="meta")
        initialise(self, *arguments)

    monkeypatch.setattr(cls, "__init__", initialise_oversized)
    monkeypatch.setattr(cls, "__module__", "moved.elsewhere")
    with pytest.raises(InputError, match="far larger than its weights"):
        ddl_torch.load(path)
