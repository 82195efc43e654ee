"""The registry of methods: built-in classes, registered plugins and installed entry points."""

import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import EntryPoints, entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from pkgutil import walk_packages
from typing import Any

from ddl_torch._utils.settings import create_unknown_name_error
from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method
from ddl_torch.tasks import Task

_ENTRY_POINT_GROUP, _PLUGIN_MODULE_PREFIX = "ddl_torch.methods", "ddl_plugin_"


def _discover_built_in() -> Iterator[type[Method]]:
    """Yield every `Method` subclass that defines `name`, searching sub-packages recursively."""
    for package_name in ("classical", "dictionary", "learned"):
        package = import_module(f"ddl_torch.methods.{package_name}")
        for module in walk_packages(package.__path__, f"{package.__name__}."):
            for cls in vars(import_module(module.name)).values():
                if isinstance(cls, type) and issubclass(cls, Method) and "name" in vars(cls):
                    yield cls


_BUILT_IN_METHODS = {
    c.name: c for c in sorted(_discover_built_in(), key=lambda c: (c.kind, c.name))
}
_registered: dict[str, type[Method]] = {}


def register(cls: type[Method]) -> type[Method]:
    """Register a method under its `name`. Use it as a class decorator.

    Args:
        cls: A `Method` subclass.

    Raises:
        InputError: If `cls.name` is not an identifier, or is that of a built-in method.
    """
    name = getattr(cls, "name", "")
    if not name.isidentifier() or name in _BUILT_IN_METHODS:
        raise InputError(
            f"{cls.__name__}.name={name!r} must be an identifier that no built-in method uses, "
            "such as name = 'my_net'."
        )
    _registered[name] = cls
    return cls


def run_plugin(path: Path) -> None:
    """Import a plugin file, and append its directory to `sys.path` for its sibling modules.

    Args:
        path: A Python file that the user has named.
    """
    spec = spec_from_file_location(_PLUGIN_MODULE_PREFIX + path.stem, path.resolve())
    if not path.is_file() or spec is None or spec.loader is None:
        raise InputError(f"{path}: no such Python file.")
    sys.path.append(str(path.resolve().parent))
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)


def compute_plugin_digest(method: Method) -> str | None:
    """Hash a plugin and the local modules that it imports, so that no run mixes two versions.

    Args:
        method: Any method.

    Returns:
        8 hex digits of SHA-256, or None if the method's class is not defined in a plugin file.
    """
    if not type(method).__module__.startswith(_PLUGIN_MODULE_PREFIX):
        return None
    plugin_directory = Path(inspect.getfile(type(method))).parent
    files = sorted(
        Path(file)
        for name, module in list(sys.modules.items())
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str)
        and file.startswith(str(plugin_directory))
        and "site-packages" not in file
        and name.partition(".")[0] not in ("ddl_torch", "__main__")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:8]


@cache
def _find_entry_points() -> EntryPoints:
    """Find the installed methods once, because the search is slower than some reconstructions."""
    return entry_points(group=_ENTRY_POINT_GROUP)


def is_built_in(name: str) -> bool:
    """Return whether a method is part of this package.

    Args:
        name: The method's name.
    """
    return name in _BUILT_IN_METHODS


def list_method_names() -> list[str]:
    """Return the names of the built-in methods, and then those of plugins."""
    plugin_names = _find_entry_points().names | set(_registered)
    return [*_BUILT_IN_METHODS, *sorted(plugin_names - set(_BUILT_IN_METHODS))]


def get_method_class(name: str) -> type[Method]:
    """Return the class of a built-in, registered or installed method.

    Args:
        name: One of `list_method_names()`.

    Raises:
        InputError: If no method has this name.
    """
    if cls := _BUILT_IN_METHODS.get(name) or _registered.get(name):
        return cls
    for entry_point in _find_entry_points().select(name=name):
        return entry_point.load()
    raise create_unknown_name_error("method", name, list_method_names())


def build_method(
    name: str, task: Task | None = None, settings: Mapping[str, Any] | None = None
) -> Method:
    """Build the unfitted method that `ddl train method=name task=...` builds.

    Args:
        name: One of `list_method_names()`.
        task: Decides the defaults. Only methods that learn from data need one, and stay bound
            to it.
        settings: Values that override the defaults.

    Example:
        >>> from ddl_torch.tasks import Mri
        >>> build_method("modl", Mri(), {"rounds": 4})
        Modl(task=mri, rounds=4)
    """
    return get_method_class(name).from_values(task, settings or {})
