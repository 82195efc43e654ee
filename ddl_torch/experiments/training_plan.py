"""A method and its training settings, all validated before any data are read."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ddl_torch._utils.settings import build_settings
from ddl_torch.errors import InputError
from ddl_torch.experiments.tuning import DEFAULT_MAX_TRIALS
from ddl_torch.methods import ImageNetwork, Method, build_method, load_checkpoint
from ddl_torch.methods.checkpoint import compute_file_digest
from ddl_torch.methods.defaults import get_recipe_defaults
from ddl_torch.methods.loading import resolve_checkpoint_path
from ddl_torch.methods.registry import compute_plugin_digest
from ddl_torch.methods.unrolled import Unrolled
from ddl_torch.tasks import Task
from ddl_torch.training import Recipe

_NON_IDENTITY_TRAINER_OPTIONS = ("accelerator", "enable_progress_bar", "max_time")


@dataclass
class TrainingPlan:
    """An unfitted method, and the settings with which to train and tune it.

    Attributes:
        method: The method, with its initial weights.
        recipe: The settings of gradient training, or None if the method takes no gradient steps.
        trainer_options: Keyword arguments of Lightning's `Trainer`, without `max_steps`.
        fixed_settings: The names of the tunable settings that tuning must not change.
        weights_path: The checkpoint that supplied the initial weights, if any.
        max_trials: The maximum number of settings that tuning may score.
        with_seed: Builds the same plan with initial weights drawn from another seed.
    """

    method: Method
    recipe: Recipe | None
    trainer_options: dict[str, Any]
    fixed_settings: list[str]
    weights_path: Path | None
    max_trials: int
    with_seed: Callable[[int], TrainingPlan] = field(repr=False)

    @classmethod
    def from_config(
        cls,
        config: Mapping[str, Any],
        task: Task,
        trainer_options: Mapping[str, Any],
        seed: int,
        max_trials: int = DEFAULT_MAX_TRIALS,
    ) -> TrainingPlan:
        """Build a plan from a method's config, and validate every setting.

        Args:
            config: The method's `name` and settings, its `recipe` if gradients train it, any
                checkpoint whose `weights` it starts from, and the names of the settings that are
                `fixed` during tuning. Without `name`, the method and its other settings are the
                checkpoint's.
            task: The task to train for.
            trainer_options: The config's `trainer` group. Its `max_steps` overrides `recipe.steps`.
            seed: The seed of the initial weights.
            max_trials: The maximum number of settings that tuning may score.

        Returns:
            The validated plan.

        Raises:
            InputError: If a setting is invalid, or does not suit `task`.
        """
        settings, options = dict(config), dict(trainer_options)
        requested_fixed, weights = settings.pop("fixed", []), settings.pop("weights", None)
        recipe_settings = settings.pop("recipe", {})
        if "name" not in settings:
            source = load_checkpoint(_resolve_weights_path(weights))
            settings = {"name": source.name} | asdict(source.settings) | settings
        name = settings.pop("name")
        if (steps := options.pop("max_steps", None)) is not None:
            recipe_settings = recipe_settings | {"steps": steps}
        torch.manual_seed(seed)
        method = build_method(name, task, settings)
        if method.depth > 1 and task.depth == 1:
            raise InputError(
                f"{name} with depth={method.depth} needs neighbouring slices, which only "
                "task=mri with task.slices=8, or task=ct_low_dose with task.beam=cone, draws."
            )
        if isinstance(method, ImageNetwork):
            recipe_settings = get_recipe_defaults(ImageNetwork.recipe, task) | recipe_settings
        recipe = build_settings(Recipe, recipe_settings, "recipe") if method.recipe else None
        if recipe and recipe.self_supervised and task.family != "mri":
            raise InputError(f"recipe.self_supervised is for MRI, and not for {task.name}.")
        has_denoising_pretraining = (
            recipe and recipe.pretraining == "denoising" and recipe.pretraining_share
        )
        if (
            has_denoising_pretraining
            and isinstance(method, Unrolled)
            and (method.guided or method.depth > 1)
        ):
            raise InputError(
                "denoising pre-training needs a prior of single, unguided slices; "
                "set recipe.pretraining_share=0."
            )
        fixed_settings = sorted(set(requested_fixed) & set(method.search_space()))
        weights_path = (
            None
            if weights is None
            else _load_initial_weights(method, _resolve_weights_path(weights))
        )
        with_seed = partial(cls.from_config, config, task, trainer_options, max_trials=max_trials)
        return cls(method, recipe, options, fixed_settings, weights_path, max_trials, with_seed)

    def get_identity(self) -> dict[str, Any]:
        """Return the settings and file digests that a resumed run must match."""
        identity: dict[str, Any] = {
            "method": {"name": self.method.name} | asdict(self.method.settings)
        }
        identity["method"]["fixed"] = self.fixed_settings
        identity["tuning_trials"] = self.max_trials
        if code := compute_plugin_digest(self.method):
            identity["code"] = code
        if self.weights_path is not None:
            identity["weights"] = compute_file_digest(self.weights_path)
        if self.recipe is not None:
            identity["method"]["recipe"] = asdict(self.recipe)
            identity["trainer"] = {
                key: value
                for key, value in self.trainer_options.items()
                if key not in _NON_IDENTITY_TRAINER_OPTIONS
            }
        return identity


def _resolve_weights_path(model: object) -> Path:
    if model is None or (path := resolve_checkpoint_path(str(model))) is None:
        raise InputError(f"method.weights={model} must name a checkpoint.")
    return path


def _load_initial_weights(method: Method, path: Path) -> Path:
    """Copy a checkpoint's weights and provenance into `method`, and return `path`."""
    if method.recipe is None:
        raise InputError(f"{path}: only a method that gradients train can start from weights.")
    source = load_checkpoint(path)
    try:
        method.load_weights_from(source)
    except RuntimeError:
        raise InputError(
            f"{path} does not fit this {method.name}; give it the checkpoint's method and sizes."
        ) from None
    pretraining = f"a checkpoint of {source.provenance.steps} steps"
    method.provenance = replace(
        source.provenance, steps=0, pretraining=pretraining, trials=0, edges=[]
    )
    return path
