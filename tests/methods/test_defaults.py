"""Python and `ddl train` build the same method, with the settings of release 0.1.0."""

import json
from dataclasses import asdict
from functools import cache
from pathlib import Path

import hydra
import pytest
import torch
from omegaconf import OmegaConf

from ddl_torch._utils.resources import CONFIG_DIRECTORY, list_shipped_checkpoints
from ddl_torch.cli.config.hydra_apps import register_resolvers
from ddl_torch.methods import build_method, defaults, get_method_class, load_checkpoint
from ddl_torch.tasks import FAMILY_NAMES, TASKS, Mri
from ddl_torch.training import Recipe, ReconstructionModule

# What `ddl train` resolved in release 0.1.0: each method's common values, and those of each task.
RELEASED_SETTINGS = json.loads((Path(__file__).with_name("stored") / "defaults.json").read_text())
OLD_CHECKPOINTS = [
    *list_shipped_checkpoints().values(),
    *Path(__file__).parent.glob("format_1/*.ckpt"),
]


@cache
def compose_config(config_name, *overrides):
    register_resolvers()
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        return hydra.compose(config_name, list(overrides))


def flatten_settings(settings, recipe):
    recipe_values = {} if recipe is None else asdict(recipe)
    return asdict(settings) | {f"recipe.{key}": value for key, value in recipe_values.items()}


@pytest.mark.parametrize("name", RELEASED_SETTINGS)
def test_python_and_config_give_the_released_settings(name):
    cls, method_config = (
        get_method_class(name),
        OmegaConf.to_container(compose_config(f"method/{name}").method),
    )
    for task_name, task_values in RELEASED_SETTINGS[name]["tasks"].items():
        config = OmegaConf.create({"task": {"name": task_name}, "method": method_config})
        values, task = OmegaConf.to_container(config.method, resolve=True), TASKS[task_name]()
        recipe = Recipe(**values.pop("recipe")) if cls.recipe else None
        values = {key: value for key, value in values.items() if key not in ("name", "weights")}
        configured = flatten_settings(cls.build_settings(task, values), recipe)
        assert configured.items() >= (RELEASED_SETTINGS[name]["common"] | task_values).items(), (
            task_name
        )
        if name != "base_ct" or task.guided:
            method = build_method(name, task)
            if name == "pnp":  # It replaces the denoiser's name by a digest.
                configured["denoiser"] = method.settings.denoiser
            recipe = ReconstructionModule(method).recipe if cls.recipe else None
            assert flatten_settings(method.settings, recipe) == configured, task_name


def test_overrides_and_experiments_replace_resolved_defaults():
    config = compose_config("train", "experiment=denoise_unet", "method.error=3")
    assert (config.method.widths, config.method.error) == ([32, 48, 64], 3)
    assert config.method.recipe.batch_size == 16


def test_config_reads_its_values_from_the_defaults_module(monkeypatch):
    monkeypatch.setitem(defaults._SETTINGS["modl"], "mri", {"rounds": 77})
    assert compose_config("train", "task=mri", "method=modl").method.rounds == 77
    assert build_method("modl", Mri()).settings.rounds == 77


def test_tables_of_untrained_methods_cover_every_family():
    tables = defaults.TV_WEIGHTS, defaults.DISCREPANCIES, defaults.PNP_LOOPS
    for table in (*tables, defaults.DICTIONARY_LOOPS):
        assert set(table) == set(FAMILY_NAMES)


@pytest.mark.parametrize("path", OLD_CHECKPOINTS, ids=lambda p: f"{p.parent.name}/{p.stem}")
def test_old_checkpoint_does_not_depend_on_current_defaults(path, monkeypatch):
    name, settings = torch.load(path)["method"]["name"], load_checkpoint(path).settings
    invalid_defaults = dict.fromkeys(asdict(settings), "invalid")
    monkeypatch.setitem(defaults._SETTINGS, name, {"default": invalid_defaults})
    assert load_checkpoint(path).settings == settings
