"""Opening a file never executes code that it contains."""

import io
import pickle
import zipfile

import numpy as np
import pytest
import scipy.io
import torch
from PIL import EpsImagePlugin

import ddl_torch
from ddl_torch.cli.main import main
from ddl_torch.errors import InputError
from ddl_torch.io import open_kspace, read_scan
from ddl_torch.methods import build_method, save_checkpoint
from ddl_torch.tasks import SuperResolution


class FileCreatingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    "command",
    [
        "inspect objects.npy",
        "inspect pickle.npy",
        "inspect objects.zip",
        "inspect objects.npz",
        "inspect pickle.mat",
        "inspect plain.npy --angles objects.npy",
        "inspect plain.npy --angles 0:180 --flats objects.npy",
        "infer tv plain.npy -o out.npy --mask objects.npy",
        "infer tv plain.npy -o out.npy --blur objects.npy",
        "infer pickle.mat plain.npy -o out.npy",
    ],
)
def test_no_pickle_is_loaded(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    objects = np.full((5, 7), FileCreatingPayload(tmp_path / "ran"))
    np.save("plain.npy", np.zeros((5, 7)))
    np.save("objects.npy", objects, allow_pickle=True)
    np.savez("objects.npz", sinogram=objects, angles_deg=objects, detector_mm=1, pixel_mm=1, size=5)
    with zipfile.ZipFile("objects.zip", "w") as file:
        file.write("objects.npy")
    for name in ("pickle.npy", "pickle.mat"):
        (tmp_path / name).write_bytes(pickle.dumps(objects))
    assert main(command.split()) == 2
    assert capsys.readouterr().err.count("\n") == 1
    assert not (tmp_path / "ran").exists()
    np.load("objects.npy", allow_pickle=True)
    assert (tmp_path / "ran").exists()


def test_matlab_objects_and_cells_are_skipped(tmp_path):
    fields = np.array([("system('touch ran')",)], [("expr", object)])
    others = {"f": scipy.io.matlab.MatlabObject(fields, "inline"), "c": np.array(["a", 1], object)}
    scipy.io.savemat(tmp_path / "a.mat", {"k": np.full((5, 7), 1j)} | others)
    assert open_kspace(tmp_path / "a.mat").shape == (1, 1, 5, 7)


def test_postscript_named_png_is_not_interpreted(tmp_path, monkeypatch):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *_, **__: pytest.fail("it ran"))
    EpsImagePlugin.Image.new("L", (7, 5)).save(file := io.BytesIO(), "EPS")
    (tmp_path / "a.png").write_bytes(file.getvalue())
    with pytest.raises(InputError, match="not a picture"):
        list(read_scan(tmp_path / "a.png").slices())


@pytest.mark.parametrize(
    "method_override",
    [
        {"name": "pathlib.Path.touch"},
        {"settings": {"_target_": "pathlib.Path.touch"}},
        {"settings": {"depth": "${oc.decode:3}"}},
    ],
)
def test_checkpoint_strings_are_not_imported_or_interpolated(tmp_path, method_override):
    path = tmp_path / "a.ckpt"
    save_checkpoint(build_method("vdsr", SuperResolution(), {"depth": 3}), path)
    contents = torch.load(path)
    contents["method"] |= method_override
    torch.save(contents, path)
    with pytest.raises(InputError, match=r"not one of ours|Unknown vdsr setting|whole number"):
        ddl_torch.load(path)
