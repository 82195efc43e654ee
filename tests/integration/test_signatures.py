"""Editors and `help` evaluate annotations, which must not name deferred imports."""

import inspect
from importlib import import_module
from pkgutil import walk_packages

import ddl_torch


def test_load_has_a_signature():
    assert list(inspect.signature(ddl_torch.load).parameters) == ["model", "settings"]


def test_annotations_of_all_public_definitions_evaluate():
    names = [module.name for module in walk_packages(ddl_torch.__path__, "ddl_torch.")]
    unresolved = []
    for name in names:
        if name.endswith(("__main__", "triton")):
            continue
        for value in vars(import_module(name)).values():
            if getattr(value, "__module__", None) != name:
                continue
            members = vars(value).values() if inspect.isclass(value) else []
            for definition in (value, *filter(inspect.isfunction, members)):
                try:
                    getattr(definition, "__annotations__", None)
                except NameError as error:
                    unresolved.append(f"{name}.{definition.__qualname__}: {error}")
    assert not unresolved
