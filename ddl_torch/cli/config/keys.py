"""Detection of misspelt config keys that no settings dataclass validates."""

import inspect
import re
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from ddl_torch._utils.resources import CONFIG_DIRECTORY
from ddl_torch._utils.settings import create_unknown_name_error, list_field_names, require_known
from ddl_torch.errors import InputError

_COMMAND_GROUPS = {
    "train": ("task", "data", "trainer", "method"),
    "compare": ("task", "data", "trainer"),
}


def validate_top_level_keys(config: DictConfig, command: str) -> list[str]:
    """Check the top-level and `trainer` keys of a config.

    A top-level key must be a setting of the command, or be read by an interpolation.

    Args:
        config: The composed config.
        command: `train` or `compare`.

    Returns:
        The top-level keys that are settings.

    Raises:
        InputError: If a key is unknown, or a config group is chosen outside `defaults`.
    """
    from lightning.pytorch import Trainer

    if "experiment" in config:
        raise InputError("An experiment's file needs the first line `# @package _global_`.")
    for group in _COMMAND_GROUPS[command]:
        if isinstance(name := config.get(group), str):
            raise InputError(
                f"A file chooses a {group} under `defaults:`, as `- override /{group}: {name}`."
            )
    known_keys = {
        *_COMMAND_GROUPS[command],
        *_load_config_keys("common"),
        *_load_config_keys(command),
    }
    interpolated_keys = re.findall(
        r"\$\{\.*(?:oc\.select:)?([\w-]+)", str(OmegaConf.to_container(config))
    )
    require_known(
        "setting",
        (key for key in config if key not in interpolated_keys),
        {*known_keys, "defaults"},
    )
    options = [*inspect.signature(Trainer).parameters, *_load_config_keys("trainer/default")]
    if isinstance(trainer := config.get("trainer"), DictConfig):
        require_known("trainer setting", trainer, options)
    return [str(key) for key in config if key in known_keys]


def check_method_keys(method: dict[str, Any]) -> None:
    """Check that a method's config has `name` or `weights`, and that a named method has its keys.

    Args:
        method: The method's resolved config.

    Raises:
        InputError: If both are missing, or a key or an entry of `fixed` is unknown.
    """
    from ddl_torch.methods import get_method_class

    if "name" in method:
        settings = list_field_names(get_method_class(method["name"]).Settings)
        kind = f"{method['name']} setting"
        require_known(kind, method, [*settings, "name", "fixed", "weights", "recipe"])
        require_known(f"{kind} under fixed", method.get("fixed", []), settings)
    elif "weights" not in method:
        raise InputError(f"A method's config needs a name, and this one has {', '.join(method)}.")


def explain_override_error(error: Exception) -> InputError | None:
    """Translate Hydra's rejection of an override into an error that suggests the nearest key.

    Args:
        error: The exception from composing the config.

    Returns:
        The error to raise, or None if `error` has another cause.
    """
    groups = [path.name for path in CONFIG_DIRECTORY.iterdir() if path.is_dir()]
    match = re.search(r"Could not override '(\w+)'\. No match in the defaults list\.$", str(error))
    if match and match[1] not in groups:
        return create_unknown_name_error("config group", match[1], groups)
    cause = error.__cause__
    if not (isinstance(cause, OmegaConfBaseException) and cause.parent_node is not None):
        return None
    if not isinstance(cause, ConfigAttributeError | ConfigKeyError):
        override = str(error).splitlines()[0].removeprefix("Error merging override ")
        return InputError(f"{override} cannot be applied: {str(cause).splitlines()[0]}.")
    prefix = str(cause.full_key).removesuffix(str(cause.key))
    known_keys = [f"{key}" for key in cause.parent_node]
    if not prefix:
        known_keys += groups
    message = create_unknown_name_error(
        f"{prefix[:-1]} setting".strip(), cause.key, set(known_keys)
    )
    hint = f" +{cause.full_key} adds one that the config leaves out."
    return InputError(f"{message}{hint}") if prefix else message


def _load_config_keys(name: str) -> list[str]:
    return [
        str(key) for key in OmegaConf.load(CONFIG_DIRECTORY / f"{name}.yaml") if key != "defaults"
    ]
