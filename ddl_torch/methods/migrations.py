"""Bring the settings of older checkpoints up to date.

A checkpoint stores every setting of its method, so a missing one was added after the file was
written. It gets the value that reproduces the behaviour of that time, whatever the default is now.
Every new setting needs such a value here.
"""

from collections.abc import Mapping
from typing import Any

_ADDED_TO_LOOP = {
    "data_step": "cg",
    "adaptive": False,
    "guided": False,
    "first_error": None,
    "spin": False,
    "averaged": 1,
    "margin": 0,
    "faithful_to": None,
}
_ADDED_TO_PAIRS = _ADDED_TO_LOOP | {
    "learner": "ksvd",
    "coder": "omp",
    "depth": 1,
    "min_distance": 0.1,
    "coupling": "regression",
    "features": "detail",
    "artefact_atoms": 0,
    "by_level": False,
    "bound": None,
    "misregistration": 0.0,
    "shuffled_share": 0.0,
}
_ADDED_SETTINGS: Mapping[str, Mapping[str, Any]] = {
    "modl": _ADDED_TO_LOOP,
    "dual_dictionary": _ADDED_TO_PAIRS,
    "ista": _ADDED_TO_PAIRS,
    "lista": _ADDED_TO_PAIRS | {"learn_atoms": True, "tied": False, "convolutional": False},
}


def migrate_settings(name: str, stored_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Complete stored settings with those that were added after the checkpoint was written.

    Args:
        name: The method's name.
        stored_settings: The settings in the checkpoint.
    """
    return {**_ADDED_SETTINGS.get(name, {}), **stored_settings}
