import os
from pathlib import Path

import pytest

from ddl_torch.errors import InputError
from ddl_torch.io.files.output_guard import Output, guard_outputs


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans/deep").mkdir(parents=True)
    for name in ("in.npy", "old.npy", "scans/deep/0.npy", "analyze.hdr"):
        Path(name).write_text(name)
    Path("bart.hdr").write_text("# Dimensions\n4 4\n")
    Path("symbolic.npy").symlink_to("in.npy")
    Path("alias").symlink_to("scans")
    Path("scans/link.npy").symlink_to("../old.npy")
    os.link("in.npy", "hard.npy")


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        (["in.npy"], "is the input"),
        (["missing/../in.npy"], "is the input"),
        (["symbolic.npy"], "is the input"),
        (["hard.npy"], "is the input"),
        (["missing/../scans"], "is the input"),
        (["scans/deep/0.npy"], "input directory"),
        (["alias/deep/0.npy"], "input directory"),
        (["scans/link.npy"], "input directory"),
        (["missing/../old.npy/out.npy"], "is a file"),
        (["analyze.cfl"], "not a BART header"),
        (["a.npy", "missing/../a.npy"], "another output"),
        (["series", "series/maps.npy"], "another output"),
        (["series/image.npy", "series"], "another output"),
    ],
)
def test_rejects_destructive_output(outputs, cause):
    with pytest.raises(InputError, match=cause):
        guard_outputs([Output(Path(name)) for name in outputs], ["in.npy", "scans"])


def test_rejects_sidecar_that_is_an_input():
    with pytest.raises(InputError, match=r"bart\.hdr is the input"):
        guard_outputs([Output(Path("bart.cfl"))], ["bart.hdr"])


@pytest.mark.parametrize("name", ["old.npy", "bart.cfl"])
def test_only_the_main_output_replaces_a_file(name):
    guard_outputs(
        [Output(Path(name)), Output(Path("scans/new.npy"), "--maps")], ["in.npy", "scans"]
    )
    with pytest.raises(InputError, match="--maps writes a file"):
        guard_outputs([Output(Path(name), "--maps")], ["in.npy"])
