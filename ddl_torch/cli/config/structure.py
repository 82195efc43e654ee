"""Refuse config values that are missing or have the wrong structure."""

from collections.abc import Mapping
from typing import Any

from ddl_torch.errors import InputError

_TYPE_NAMES = {
    dict: "a mapping, as in {key}.KEY=VALUE",
    list: "a list, as in {key}=[A,B]",
    str: "a name",
    bool: "true or false",
}
_COMMON_TYPES = {"task": dict, "data": dict, "trainer": dict, "seed": object, "out": object}
_REQUIRED_TYPES = {
    "train": _COMMON_TYPES | {"method": dict},
    "compare": _COMMON_TYPES | {"methods": list, "settings": dict, "scoring": dict},
}


def check_types(values: Mapping[str, Any], types: Mapping[str, type], prefix: str = "") -> None:
    """Check the type of each value that is present.

    Args:
        values: A mapping of the config.
        types: The expected type of each key.
        prefix: The dotted path that precedes the key in the error.

    Raises:
        InputError: If a value has another type.
    """
    for key, expected in types.items():
        if key in values and not isinstance(value := values[key], expected):
            description = _TYPE_NAMES[expected].format(key=prefix + key)
            raise InputError(
                f"{prefix}{key}={'null' if value is None else value} must be {description}."
            )


def check_config_types(values: Mapping[str, Any], command: str) -> None:
    """Check that a config has its required top-level keys, with valid values.

    Args:
        values: The resolved config.
        command: `train` or `compare`.

    Raises:
        InputError: If a key is missing, or its value is invalid.
    """
    for key in sorted(_REQUIRED_TYPES[command].keys() - values.keys()):
        raise InputError(f"the config has no {key}; remove the override ~{key}, or set {key}.")
    check_types(values, _REQUIRED_TYPES[command])
    check_types(values["trainer"], {"logger": bool}, "trainer.")
    if "name" not in values["task"]:
        raise InputError("the config has no task.name; choose a task, as in task=sr.")
    if type(seed := values["seed"]) is not int or abs(seed) >= 2**62:
        raise InputError(f"seed={seed} must be a whole number below 2**62.")
    for key in ("out", "export"):
        if values.get(key) == "" or (key == "out" and values[key] is None):
            raise InputError(f"{key} is empty; name a directory, as in {key}=runs/first.")


def check_method_types(method: Mapping[str, Any], prefix: str) -> None:
    """Check the types of `name`, `recipe` and `fixed`, which no `Settings` class validates.

    Args:
        method: A method's config, or overrides of it.
        prefix: The dotted path that precedes the key in the error, such as `method.`.
    """
    check_types(method, {"name": str, "recipe": dict, "fixed": list}, prefix)
