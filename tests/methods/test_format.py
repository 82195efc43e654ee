"""Small stored checkpoints, and their outputs on phantoms at the time that they were written.

Every release must load them. Never regenerate them.
"""

from pathlib import Path

import numpy as np
import pytest
import torch

import ddl_torch
from ddl_torch.inference.infer import infer
from ddl_torch.methods.checkpoint import FORMAT_VERSION
from ddl_torch.operators import Sense
from ddl_torch.tasks import MriMeasurement

STORED_CHECKPOINTS = sorted(Path(__file__).parent.glob("format_*/*.ckpt"))


def test_every_format_has_stored_checkpoints():
    assert {path.parent.name for path in STORED_CHECKPOINTS} == {
        f"format_{n + 1}" for n in range(FORMAT_VERSION)
    }


def reconstruct_stored_input(path, output_path):
    if not path.stem.startswith("mri"):
        input_path = path.with_name("sinogram.npz" if path.stem.startswith("ct") else "image.npy")
        infer(ddl_torch.load(path), input_path, output_path, device="cpu")
        return np.load(output_path)
    # The maps are stored too, so that the result does not depend on their estimator.
    with np.load(path.with_name("kspace.npz")) as file:
        kspace, maps = (torch.from_numpy(file[name]) for name in ("kspace", "maps"))
    sense, one = Sense(maps, (kspace != 0).any(1, keepdim=True)), torch.ones(1, 1, 1, 1)
    measurement = MriMeasurement(kspace, sense, scale=one, noise=0.01 * one)
    return ddl_torch.load(path)(measurement)[0, 0].numpy()


@pytest.mark.filterwarnings("ignore:.*but training covered")
@pytest.mark.parametrize(
    "path", STORED_CHECKPOINTS, ids=lambda path: f"{path.parent.name}/{path.stem}"
)
def test_stored_checkpoint_reproduces_stored_output(path, tmp_path):
    with np.load(path.with_name("results.npz")) as results:
        expected = results[path.stem]
    assert (
        np.abs(reconstruct_stored_input(path, tmp_path / "a.npy") - expected).max()
        < 1e-3 * abs(expected).max()
    )
