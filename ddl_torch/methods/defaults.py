"""Every default that depends on the task. All others are field defaults of a `Settings` class.

The family "generic" is a user's own operator. The values are near the best on validation images
and subjects. The files in `configs/method/` read them through the resolvers
`method_default` and `recipe_default`.
"""

from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

from ddl_torch.tasks import Task

# Rows by key. The row of a task's name overrides that of its family, which overrides "default".
type Table = Mapping[str, Mapping[str, Any]]

# Methods that need no training look their defaults up for each measurement, by its family.

# TV's weight, as a multiple of the effective sigma. `newton` and `map` start from it too.
TV_WEIGHTS = {
    "generic": 0.06,
    "sr": 0.002,
    "denoise": 0.7,
    "deblur": 0.1,
    "inpaint": 0.05,
    "ct": 0.177,
    "mri": 0.125,
}
# The factor on TV's weight for each prior of `map`.
MAP_PRIOR_FACTORS: Table = {
    "default": {"tikhonov": 1.0, "tv": 1.0, "tgv": 1.0, "wavelet": 1.1, "dictionary": 0.6},
    "mri": {"tikhonov": 0.1},
}
# The residual at which least squares stops, as a multiple of the noise. The noise estimates of CT
# and MRI include some signal; elsewhere the residual may never reach a multiple below 1.
DISCREPANCIES = {
    "generic": 1.05,
    "sr": 1.05,
    "denoise": 1.05,
    "deblur": 1.05,
    "inpaint": 1.05,
    "ct": 0.85,
    "mri": 0.85,
}

# Fields of `UnrolledSettings` for `pnp` and `dictionary`.
_PNP_ADMM = {"start": "tv", "rounds": 12, "admm": True, "spin": True, "averaged": 4}
PNP_LOOPS: Table = {
    "generic": _PNP_ADMM | {"rounds": 24, "first_error": 0.1, "prior_weight": 0.6},
    "sr": _PNP_ADMM | {"rounds": 8, "first_level": 12, "last_level": 5},
    "denoise": {"cg_steps": 0},
    "deblur": _PNP_ADMM | {"rounds": 8, "first_level": 1.4, "prior_weight": 0.5},
    "inpaint": _PNP_ADMM | {"start": "direct", "first_level": 30, "last_level": 5},
    "ct": _PNP_ADMM | {"first_level": 3.5, "last_level": 1.6, "prior_weight": 0.6, "cg_steps": 4},
    "mri": _PNP_ADMM
    | {"start_steps": 80, "first_error": 0.06, "prior_weight": 0.15}
    | {"margin": 6, "faithful_to": 2.0},
}
_TV_START, _TV_ADMM = {"start": "tv", "rounds": 3}, {"start": "tv", "rounds": 8, "admm": True}
DICTIONARY_LOOPS: Table = {
    "generic": _TV_ADMM | {"rounds": 12, "first_error": 0.06, "prior_weight": 0.17},
    "sr": _TV_START | {"first_level": 8, "last_level": 3, "prior_weight": 0.02},
    "denoise": {"prior_weight": 20},
    "deblur": _TV_START | {"first_level": 1.2, "last_level": 0.8, "prior_weight": 0.15},
    "inpaint": {"rounds": 12, "admm": True, "first_level": 20, "last_level": 3},
    "ct": _TV_ADMM | {"first_level": 2, "prior_weight": 0.6},
    "mri": _TV_ADMM | {"rounds": 6, "first_level": 1.5, "last_level": 0.8, "prior_weight": 0.3},
}
# coder: OMP removes all contrast below its residual bound, which in CT includes soft tissue.
# density_power: the default λ follows this power of `compute_density_factor`.
DICTIONARY_PRIORS: Table = {
    "default": {"coder": "omp", "density_power": 0.0},
    "generic": {"density_power": 0.65},
    "ct": {"coder": "lasso", "density_power": 0.6},
}
# In these families the levels of `pnp` and `dictionary` scale only the model error.
NOISE_DISCOUNTING_FAMILIES = ("inpaint",)

# Methods that learn from data take their defaults from their task, when they are built.

_DICTIONARY_PAIR_DEFAULTS: Table = {
    "default": {"start": "tv", "rounds": 2, "prior_weight": 0.002, "cg_steps": 6, "patch": 8},
    "generic": {"prior_weight": 0.1},
    "sr": {"start": "direct", "rounds": 1},
    "denoise": {"cg_steps": 0},
    "deblur": {"prior_weight": 0.1},
    "inpaint": {"start": "direct"},
    "ct": {"rounds": 3, "prior_weight": 2.0, "cg_steps": 4},
    "mri": {"start_weight": 0.125, "rounds": 3, "prior_weight": 0.3, "cg_steps": 5, "patch": 6},
}
_ADMM = {"rounds": 8, "admm": True}
_CT_ADMM = _ADMM | {"first_level": 3.5, "last_level": 1.3, "prior_weight": 0.6}
_MRI_ADMM = _ADMM | {"first_level": 2.0, "last_level": 0.7, "prior_weight": 0.3}
_POSTPROCESSING_DEFAULTS: Table = {
    "denoise": {"error": 1.0},
    "deblur": {"error": 2.0},
    "ct_low_dose": {"error": 1.0},
}
_SETTINGS: Mapping[str, Table] = {
    "dual_dictionary": _DICTIONARY_PAIR_DEFAULTS,
    "ista": _DICTIONARY_PAIR_DEFAULTS,
    "lista": {
        **_DICTIONARY_PAIR_DEFAULTS,
        "sr": {**_DICTIONARY_PAIR_DEFAULTS["sr"], "rounds": 2},
        "ct": {**_DICTIONARY_PAIR_DEFAULTS["ct"], **_CT_ADMM, "shared_pair": True},
        "mri": {**_DICTIONARY_PAIR_DEFAULTS["mri"], **_MRI_ADMM, "shared_pair": True},
    },
    "modl": {
        "default": {"start": "tv", "rounds": 2, "prior_weight": 0.1},
        "generic": _MRI_ADMM,
        "denoise": {"start": "direct", "rounds": 1, "cg_steps": 0},
        "deblur": {"first_level": 2.0},
        "inpaint": {"start": "direct", "first_level": 10.0, "last_level": 5.0},
        "ct": _CT_ADMM | {"cg_steps": 4},
        "mri": _MRI_ADMM | {"start_weight": 0.125},
    },
    "unet": _POSTPROCESSING_DEFAULTS,
    "resnet": _POSTPROCESSING_DEFAULTS,
}

# Fields of the training `Recipe`, by the name in `Method.recipe`.
_CROP_BATCH, _SLICE_BATCH = {"batch_size": 16}, {"batch_size": 1}
_BATCH_SIZES: Table = {"default": _CROP_BATCH, "ct": _SLICE_BATCH, "mri": _SLICE_BATCH}
_WITH_PRETRAINING: Table = dict.fromkeys(("ct", "mri"), _SLICE_BATCH | {"pretraining_share": 0.9})
_END_TO_END = _CROP_BATCH | {"pretraining_share": 0.0}
_RECIPES: Mapping[str, Table] = {
    "lista": {"default": _END_TO_END | {"learning_rate": 0.03}, **_WITH_PRETRAINING},
    "modl": {"default": _END_TO_END | {"learning_rate": 0.02}, **_WITH_PRETRAINING},
    "unet": _BATCH_SIZES,
    "supervised": _BATCH_SIZES,
    "varnet": {"default": {"learning_rate": 0.005}},
    "vdsr": {"default": _CROP_BATCH | {"steps": 2000}},
}


def select_row(table: Table, *keys: str) -> dict[str, Any]:
    """Merge the "default" row of a table with its rows for `keys`.

    Args:
        table: Rows of settings by key.
        *keys: Family or task names. Later rows override earlier ones; missing rows are skipped.
    """
    rows = (table.get(key, {}) for key in ("default", *keys))
    return {name: value for row in rows for name, value in row.items()}


def get_task_defaults(name: str, task: Task | None) -> dict[str, Any]:
    """Return a method's task-dependent default settings.

    Args:
        name: The method's name.
        task: The task that it is built for. None gives an empty dict.
    """
    return select_row(_SETTINGS.get(name, {}), task.family, task.name) if task else {}


def get_recipe_defaults(name: str, task: Task | None) -> dict[str, Any]:
    """Return a recipe's task-dependent defaults for the fields of `Recipe`.

    Args:
        name: The value of `Method.recipe`.
        task: The training task. None gives an empty dict.
    """
    return select_row(_RECIPES.get(name, {}), task.family, task.name) if task else {}


def get_default_settings(name: str, settings_class: type, task: Task | None) -> dict[str, Any]:
    """Return a method's default for each setting that has one.

    Args:
        name: The method's name.
        settings_class: Its `Settings` dataclass.
        task: The task that it is built for. None gives the defaults of the fields.
    """
    defaults = {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(settings_class)
        if field.init and (field.default is not MISSING or field.default_factory is not MISSING)
    }
    return defaults | get_task_defaults(name, task)
