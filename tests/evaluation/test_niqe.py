import math
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pydicom.data import get_testdata_file
from scipy.io import savemat
from scipy.ndimage import gaussian_filter
from scipy.stats import gennorm

from ddl_torch.errors import InputError
from ddl_torch.evaluation.niqe import Niqe, NiqeModel
from ddl_torch.evaluation.niqe_features import _fit_asymmetric_gaussian, extract_block_features
from ddl_torch.io import read_scan
from ddl_torch.operators import resize


def generate_texture(seed, size=(200, 301), blur=1.0):
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=size), blur)
    return torch.from_numpy(0.5 + 0.1 * noise / noise.std())


def test_reference_image_matches_published_score(real_data):
    rgb = np.asarray(Image.open(real_data / "niqe/baboon.png").convert("RGB"))
    luma = torch.from_numpy(np.round(16 + rgb @ [65.481, 128.553, 24.966] / 255))[None, None]
    metric = Niqe(real_data / "niqe/modelparameters.mat", data_range=255)
    assert float(metric(luma)) == pytest.approx(5.7296, abs=0.001)


@pytest.mark.parametrize("shape", [0.7, 2.0])
def test_recovers_generalised_gaussian_parameters(shape):
    samples = gennorm.rvs(shape, scale=0.3, size=(1, 500, 500), random_state=0)
    estimates = [
        float(parameter) for parameter in _fit_asymmetric_gaussian(torch.from_numpy(samples))
    ]
    assert estimates == pytest.approx([shape, 0.3, 0.3], rel=0.03)


def test_builtin_model_penalises_blur_and_noise():
    scan = read_scan(get_testdata_file("J2K_pixelrep_mismatch.dcm", download=False))
    image = (next(scan.slices()).clip(-1000) + 1000) / 3000
    noisy = image + np.random.default_rng(0).normal(0, 0.03, image.shape)
    score = NiqeModel.load().score
    clean, *degraded = (
        score(torch.from_numpy(x)) for x in (image, gaussian_filter(image, 3), noisy)
    )
    assert clean + 1 < min(degraded)


def test_builtin_model_is_reproducible_and_monotonic_in_scale(real_data):
    directory, script = real_data / "ct/slices", Path(__file__).parents[2] / "scripts/fit_niqe.py"
    slices = runpy.run_path(str(script))["iterate_scaled_slices"]
    names = "4dlung_113", "cmb_01068", "lungdx_a0002"
    model, refitted = (
        NiqeModel.load(),
        NiqeModel.fit(slices([directory / f"{n}.nii.gz" for n in names])),
    )
    torch.testing.assert_close(vars(model), vars(refitted), atol=1e-3, rtol=0)

    image = list(slices([directory / "crlm_1004.nii.gz"]))[10][None, None]
    copies = (resize(resize(image, (512 // scale,) * 2), (512, 512)) for scale in (1, 2, 3, 4))
    assert min(np.diff([model.score(copy[0, 0]) for copy in copies])) > 1


def test_skips_flat_blocks_without_nan():
    tissue = torch.zeros(96, 480)
    tissue[:, :180] = generate_texture(0, (96, 180))
    assert len(extract_block_features(tissue).features) == 2
    metric, air = Niqe(), torch.zeros(1, 1, 96, 480)
    assert (float(metric(air)), float(metric(air[..., :50] + 0.3))) == (0, 0)
    metric.update(torch.cat([air + 0.4, tissue[None, None]]))
    assert int(metric.scored) == 1
    assert float(metric.compute()) == pytest.approx(metric.model.score(tissue[:, :192]), rel=1e-5)
    assert math.isfinite(metric.model.score(tissue[:, :96]))


def test_fitted_model_prefers_training_texture_and_round_trips(tmp_path):
    model = NiqeModel.fit(generate_texture(seed) for seed in range(10))
    matching, blurred = generate_texture(11), generate_texture(11, blur=2)
    assert model.score(blurred) > 3 * model.score(matching)
    model.save(tmp_path / "m.npz")
    arrays = {"mu_prisparam": model.mean.numpy(), "cov_prisparam": model.covariance.numpy()}
    savemat(tmp_path / "m.mat", arrays)
    for name in ("m.npz", "m.mat"):
        assert NiqeModel.load(tmp_path / name).score(matching) == pytest.approx(
            model.score(matching)
        )
    with pytest.raises(InputError, match="give more"):
        NiqeModel.fit([matching])


def test_rejects_invalid_model_without_executing_it(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "pickle.npz").write_bytes(pickle.dumps(Payload()))
    np.savez(tmp_path / "object.npz", mu_prisparam=np.array([Payload()]), cov_prisparam=0)
    np.savez(tmp_path / "short.npz", mu_prisparam=np.zeros(5), cov_prisparam=np.eye(5))
    np.save(tmp_path / "array.npy", np.zeros(36))
    (tmp_path / "empty.mat").touch()
    (tmp_path / "text.mat").write_text("no matrix " * 30)
    for path in [*tmp_path.iterdir(), tmp_path / "absent.mat"]:
        with pytest.raises(InputError, match=path.name):
            NiqeModel.load(path)
    assert not (tmp_path / "ran").exists()
