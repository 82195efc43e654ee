"""Refused outputs, exhausted resources and the severity of messages."""

from pathlib import Path

import numpy as np
import pytest
import torch

import ddl_torch
from ddl_torch._utils.resources import list_shipped_checkpoints
from ddl_torch.errors import InputError
from ddl_torch.inference.infer import infer
from ddl_torch.messages import DataWarning
from ddl_torch.methods import save_checkpoint
from ddl_torch.methods.classical.direct import Bicubic


@pytest.fixture
def image_path(ddl, create_body_phantom, write_nifti):
    return write_nifti(Path("scan.nii.gz"), 100 * create_body_phantom()[0] + torch.rand(1, 45, 38))


@pytest.fixture
def limit_file_size():
    """Return a function that runs a call in which writes beyond 2 kB fail, as on a full disk."""
    resource = pytest.importorskip("resource")
    previous = resource.getrlimit(resource.RLIMIT_FSIZE)

    def call_with_limit(function, *arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, previous[1]))
        try:
            return function(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, previous)

    return call_with_limit


def read_files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    "command",
    [
        "infer bicubic scan.nii.gz -o new/../scan.nii.gz",
        "infer tv scan.nii.gz --blur psf.npy -o new/../psf.npy",
        "infer fbp sinogram.npy --angles angles.npy -o angles.npy",
        "infer run scan.nii.gz -o link.npy",
        "infer bicubic scan.nii.gz -o brain.cfl",
        "simulate mri scans -o scans/0.npy",
        "simulate mri scan.nii.gz -o brain.cfl",
        "simulate inpaint scan.nii.gz -o holes.npy --mask psf.npy",
    ],
)
def test_rejects_output_that_overwrites_input(ddl, image_path, command):
    for directory in ("scans", "run"):
        Path(directory).mkdir()
    np.save("scans/0.npy", np.eye(40))
    np.save("psf.npy", np.ones((3, 3)))
    np.save("angles.npy", np.arange(0, 180, 10.0))
    np.save("sinogram.npy", np.tile(np.hanning(16), (18, 1)))
    Path("brain.hdr").write_bytes(bytes(348))
    Path("run/model.ckpt").write_bytes(list_shipped_checkpoints()["sr-vdsr"].read_bytes())
    Path("link.npy").symlink_to("run/model.ckpt")
    before = read_files()
    result = ddl(*command.split())
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert any(cause in result.err for cause in ("input", "BART header", "--mask writes"))
    assert read_files() == before


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.tif", "a.png", "a.npy", "a.cfl", "a"])
def test_full_disk_gives_one_line_with_the_path(ddl, image_path, limit_file_size, name):
    result = limit_file_size(ddl, "infer", "bicubic", image_path, "-o", f"new/{name}")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert result.err.startswith("ddl: new/a")
    assert "cannot be written" in result.err
    assert list(Path().iterdir()) == [image_path]


def test_full_disk_while_saving_a_checkpoint(tmp_path, limit_file_size):
    with pytest.raises(InputError, match=r"model\.ckpt cannot be written"):
        limit_file_size(save_checkpoint, ddl_torch.load("sr-vdsr"), tmp_path / "model.ckpt")


@pytest.mark.parametrize("library", [np, torch])
def test_failed_allocation_gives_one_line_with_the_path(ddl, image_path, monkeypatch, library):
    monkeypatch.setattr(Bicubic, "reconstruct", lambda *_: library.empty(1 << 56))
    result = ddl("infer", "bicubic", image_path, "-o", "large.nii")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert "scan.nii.gz: out of memory while allocating" in result.err
    assert list(Path().iterdir()) == [image_path]


@pytest.mark.parametrize("name", ["a.nii", "a.cfl", "a"])
def test_result_of_a_private_scan_is_private(ddl, image_path, name):
    image_path.chmod(0o600)
    assert ddl("infer", "bicubic", image_path, "-o", name).status == 0
    assert Path(name).stat().st_mode & 0o077 == 0


def test_stuck_pixels_can_be_kept(ddl, image_path):
    values = np.random.default_rng(0).normal(1000, 20, (40, 40))
    values[[5, 17, 30], [9, 22, 31]] = 65535
    np.save("stuck.npy", values)
    for options, is_kept in (([], False), (["--keep-stuck-pixels"], True)):
        result = ddl("infer", "unrestored", "stuck.npy", "-o", "a.npy", *options)
        assert (np.load("a.npy").max() > 60000, "warning" in result.err) == (is_kept, not is_kept)


def test_warning_differs_from_note_on_the_terminal_and_in_python(ddl, image_path):
    lines = ddl("infer", "sr-vdsr", image_path, "-o", "a.npy", "--scale", 6).err.splitlines()
    assert lines[0].startswith("note: ")
    assert lines[-1].startswith("warning: scale is 6")
    with pytest.warns(DataWarning, match="scale is 6") as caught:
        messages = infer(ddl_torch.load("sr-vdsr"), image_path, "a.npy", scale=6.0)
    assert [warning.filename for warning in caught] == [__file__]
    assert [f"{message.severity}: {message}" for message in messages] == lines


def test_unknown_model_error_lists_alternatives(ddl, image_path):
    assert "called fbp" in ddl("infer", "fdk", image_path, "-o", "a.npy").err
    assert "called fbp" in ddl("train", "method=fdk", "out=run").err
    for command in (["train", "method=qqq"], ["compare", "methods=[qqq]"]):
        names = ddl(*command, "out=run").err.partition("choose from ")[2].split(", ")
        assert len(names) == len(set(names)) > 20
