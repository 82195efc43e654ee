"""Load a method by its name, or from a checkpoint."""

from os import PathLike
from pathlib import Path
from typing import Any

from ddl_torch._utils.resources import list_config_names, list_shipped_checkpoints
from ddl_torch._utils.settings import create_unknown_name_error
from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method
from ddl_torch.methods.checkpoint import find_checkpoint_file, read_checkpoint, restore_method
from ddl_torch.methods.registry import (
    build_method,
    get_method_class,
    is_built_in,
    list_method_names,
)


def load_checkpoint(path: Path, **settings: Any) -> Method:
    """Load the method in a checkpoint, on the CPU and in evaluation mode.

    Args:
        path: The checkpoint file.
        **settings: Values that override the stored settings.
    """
    contents = read_checkpoint(path)
    if (name := contents["method"]["name"]) not in list_method_names():
        raise InputError(
            f"{path}: its method {name!r} is not one of ours; name the Python file that "
            "defines it with --plugin FILE or plugins=[FILE]."
        )
    # A plugin may allocate more than it stores, such as a backbone that it then truncates.
    return restore_method(
        get_method_class(name), contents, path, settings, limit_allocation=is_built_in(name)
    )


def resolve_checkpoint_path(model: str | PathLike[str]) -> Path | None:
    """Resolve a model to its checkpoint file, unless it is the name of a method.

    Args:
        model: As for `load_model`.

    Returns:
        The file's path, or None for a method's name or any other bare word.
    """
    return None if str(model) in list_method_names() else find_checkpoint_file(model)


def load_model(model: str | PathLike[str], **settings: Any) -> Method:
    """Load a method that is ready to apply.

    The weights of a checkpoint are frozen; call `requires_grad_()` to train them further.

    Args:
        model: A checkpoint file, a run directory, the name of a shipped checkpoint, or the name
            of a method that needs no training.
        **settings: Values that override its settings.

    Example:
        >>> load_model("tv", weight=0.1)
        TotalVariation(weight=0.1)
    """
    if (path := resolve_checkpoint_path(model)) is not None:
        return load_checkpoint(path, **settings).requires_grad_(False)
    if str(model) not in list_method_names():
        if str(model) in list_config_names("method"):
            raise InputError(
                f"{model} is a preset: run `ddl train method={model}` and use its model.ckpt, or "
                f"give the settings of configs/method/{model}.yaml as key=value."
            )
        raise create_unknown_name_error(
            "model", model, [*list_method_names(), *list_shipped_checkpoints()]
        )
    return build_method(str(model), settings=settings).eval()
