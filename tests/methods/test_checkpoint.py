"""Saving and loading checkpoints, and the errors for invalid ones."""

import pytest
import torch

import ddl_torch
from ddl_torch.errors import InputError
from ddl_torch.methods import ImageNetwork, build_method, registry, save_checkpoint
from ddl_torch.tasks import SuperResolution


@pytest.fixture
def checkpoint_file(tmp_path):
    path = tmp_path / "jane doe.ckpt"
    save_checkpoint(build_method("vdsr", SuperResolution(), {"depth": 3}), path)
    return path


def test_checkpoint_omits_file_name(checkpoint_file):
    assert b"jane" not in checkpoint_file.read_bytes()


def test_rejects_pickled_object_without_executing_it(tmp_path):
    class FileCreatingPayload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"ddl_torch_format": 1, "weights": FileCreatingPayload()}, tmp_path / "model.ckpt")
    with pytest.raises(InputError, match="not a ddl checkpoint"):
        ddl_torch.load(tmp_path / "model.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("corruption", ["truncated", "flipped"])
def test_rejects_corrupt_checkpoint(checkpoint_file, corruption):
    data = bytearray(checkpoint_file.read_bytes())
    data[len(data) // 2] ^= 1
    checkpoint_file.write_bytes(data[: len(data) // 3] if corruption == "truncated" else data)
    with pytest.raises(InputError, match="damaged"):
        ddl_torch.load(checkpoint_file)


def test_rejects_newer_format_version(checkpoint_file):
    torch.save(torch.load(checkpoint_file) | {"ddl_torch_format": 99}, checkpoint_file)
    with pytest.raises(InputError, match="format 99 needs a newer"):
        ddl_torch.load(checkpoint_file)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("bicubik", {}, "did you mean bicubic"),
        ("lista", {}, "must be trained first"),
        ("tv", {"wieght": 1}, "did you mean weight"),
        ("tv", {"steps": "many"}, "must be a whole number"),
        ("tv", {"weight": -1}, "must be positive"),
        ("missing/model.ckpt", {}, "no such checkpoint"),
    ],
)
def test_load_rejects_invalid_model_or_settings(model, settings, message):
    with pytest.raises(InputError, match=message):
        ddl_torch.load(model, **settings)


def test_rejects_sparsity_above_atom_count():
    with pytest.raises(InputError, match="exceeds atoms"):
        build_method("dual_dictionary", SuperResolution(), {"atoms": 3, "sparsity": 4})


def test_allocation_limit_exempts_plugins(tmp_path, monkeypatch):
    class TruncatedBackbone(ImageNetwork):
        name = "trimmed"

        def build(self, channels):
            torch.empty(2**27)  # Stands for a backbone of which only one layer is stored.
            return torch.nn.Conv2d(channels, channels, 3, padding=1)

    monkeypatch.setitem(registry._registered, "trimmed", TruncatedBackbone)
    save_checkpoint(build_method("trimmed", SuperResolution()), tmp_path / "a.ckpt")
    assert isinstance(ddl_torch.load(tmp_path / "a.ckpt"), TruncatedBackbone)
