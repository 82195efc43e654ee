"""The files and directories that the config of `train` or `compare` names as inputs."""

from __future__ import annotations  # `inspect.signature` must not evaluate the deferred names

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ddl_torch.data import DataSettings


def list_inputs(values: dict[str, Any], settings: DataSettings) -> list[Path]:
    """Return the data, split file, plugins, checkpoints, NIQE model and external reconstructions.

    Args:
        values: The resolved config.
        settings: Its `data` group.
    """
    from ddl_torch.data.settings import parse_paths
    from ddl_torch.methods.loading import resolve_checkpoint_path

    methods = [values.get("method"), *values.get("settings", {}).values()]
    models = [*values.get("methods", [])]
    models += [
        _get_nested_value(method, key) for method in methods for key in ("weights", "denoiser")
    ]
    checkpoints = [resolve_checkpoint_path(str(model)) for model in models if model is not None]
    names = [
        *(values.get("plugins") or []),
        settings.split_file,
        _get_nested_value(values, "scoring", "niqe"),
    ]
    for directories in (
        values.get("reconstructions"),
        _get_nested_value(values, "sweep", "test", "anatomy"),
    ):
        names += directories.values() if isinstance(directories, dict) else []
    paths = parse_paths([str(name) for name in names if name is not None])
    paths += parse_paths(settings.path) + parse_paths(settings.test_path)
    return paths + [path for path in checkpoints if path is not None]


def _get_nested_value(config: Any, *keys: str) -> Any:
    """Return the nested value under `keys`, or None if there is none."""
    for key in keys:
        config = config.get(key) if isinstance(config, dict) else None
    return config
