"""Run the examples in every docstring of the package."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest

import ddl_torch

PACKAGE_DIRECTORY = Path(ddl_torch.__file__).parent
MODULE_NAMES = [
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


def test_entry_points_have_examples():
    expected = {"ddl_torch", "ddl_torch.inference.reconstruct", "ddl_torch.tasks.mri.measurement"}
    assert expected <= set(MODULE_NAMES)


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_docstring_examples_pass(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = doctest.testmod(import_module(module_name))
    assert result.attempted
    assert not result.failed
