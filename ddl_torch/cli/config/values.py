"""Conversion of Hydra's configs to validated built-in containers."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from ddl_torch._utils.settings import convert_integral_floats
from ddl_torch.cli.config.keys import check_method_keys, validate_top_level_keys
from ddl_torch.cli.config.structure import check_config_types, check_method_types
from ddl_torch.errors import InputError


def resolve_config(config: DictConfig) -> dict[str, Any]:
    """Convert a config to dictionaries and lists, with its interpolations resolved.

    Args:
        config: The composed config.

    Returns:
        The values. An integral float `seed`, such as 1e3, becomes an int.
    """
    values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    if "seed" in values:
        values["seed"] = convert_integral_floats(values["seed"])
    return values


def resolve_job_config(config: DictConfig, command: str) -> dict[str, Any]:
    """Resolve and validate the config of one job.

    Args:
        config: The composed config.
        command: `train` or `compare`.

    Returns:
        The settings, without the top-level keys that only interpolations read.
    """
    keys, values = validate_top_level_keys(config, command), resolve_config(config)
    check_config_types(values, command)
    return {key: values[key] for key in keys}


def add_fixed_settings(method: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Validate a method's config, and exclude the settings that the user has set from tuning.

    Args:
        method: The method's resolved config.
        names: The settings to exclude.

    Returns:
        A copy of `method`, with `names` appended to `fixed`.
    """
    check_method_types(method, "method.")
    check_method_keys(method)
    return method | {"fixed": [*method.get("fixed", []), *names]}


def get_positive_integer(values: dict[str, Any], key: str) -> int | None:
    """Return an optional positive integer of a config, or None if it is absent or null.

    Args:
        values: The resolved config.
        key: The top-level key. An integral float, such as 1e1, is accepted.

    Raises:
        InputError: If the value is not an integer of at least 1.
    """
    value = convert_integral_floats(values.get(key))
    if value is not None and (type(value) is not int or value < 1):
        raise InputError(f"{key}={value} must be a whole number from 1, or null.")
    return value
