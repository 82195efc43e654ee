"""Default handling of units, stuck pixels, noise and outputs by `infer` and `simulate`."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

from ddl_torch.errors import InputError
from ddl_torch.inference.infer import infer
from ddl_torch.inference.simulate import simulate
from ddl_torch.io import find_scans, read_scan
from ddl_torch.messages import DataWarning
from ddl_torch.methods import load_model
from ddl_torch.preprocessing.intensity_window import find_window
from ddl_torch.preprocessing.stuck_pixels import replace_stuck_pixels
from ddl_torch.tasks import Denoise, Inpaint, Mri, estimate_noise

SHAPE = (121, 98)
RAMP = np.linspace(-1, 1, SHAPE[0] * SHAPE[1]).reshape(SHAPE)


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def phantom(create_body_phantom):
    return ndimage.gaussian_filter(1000 * create_body_phantom(SHAPE)[0, 0].numpy(), 1)


def draw_noise(sigma, seed=0):
    return np.random.default_rng(seed).normal(0, sigma, SHAPE)


def compute_rmse(error):
    return np.sqrt(np.mean(np.square(error)))


@pytest.mark.parametrize(
    "values",
    [
        4095 * RAMP,
        1100 * RAMP,
        1050 * np.sin(9 * np.pi * RAMP),
        draw_noise(500),
        np.where(abs(RAMP) < 0.5, 0, draw_noise(1500)),
        -1400 * abs(RAMP),
    ],
    ids=["phase", "narrow_phase", "sinusoid", "difference", "masked", "negative"],
)
def test_signed_image_keeps_its_values(spy, write_nifti, values):
    messages = infer(spy(), write_nifti(Path("a.nii"), values[None]), "b.nii", noise=0)
    np.testing.assert_allclose(next(read_scan("b.nii").slices()), values, atol=0.01)
    assert read_scan("b.nii").units is None
    assert any("taken as relative" in text and "--units hu" in text for text in messages)


@pytest.mark.parametrize("sigma", [0, 30, 200])
def test_ct_is_recognised_under_noise_and_padding(spy, phantom, sigma):
    values = 2 * phantom - 1000 + draw_noise(sigma)
    values[:30] = -3024
    np.save("a.npy", values)
    messages = infer(spy(), "a.npy", "b.nii")
    assert read_scan("b.nii").units == "HU"
    assert any("taken as HU" in text and "--units relative" in text for text in messages)


def test_detects_cropped_ct_without_air_peak():
    values = 40 + draw_noise(30)
    values[:20] = np.linspace(-1000, 0, SHAPE[1])  # partial volumes at the edge of a lung
    np.save("a.npy", values)
    assert find_window(read_scan("a.npy")).hounsfield


def test_real_scans_have_correct_units_and_no_stuck_pixels(real_data):
    for directory in ("ct/slices", "diverse/ct/test", "diverse/mri/test", "sr/Set14"):
        for scan in find_scans(real_data / directory).scans:
            window = find_window(scan)
            assert window.hounsfield == ("ct" in directory), scan.path
            for plane in scan.slices():
                assert not replace_stuck_pixels(plane, scan_span=window.span)[1].size, scan.path


def test_stuck_pixels_do_not_affect_window_or_denoising(phantom):
    clean = phantom + 200
    noisy = np.rint(clean + draw_noise(50)).clip(0).astype(np.uint16)
    indices = np.random.default_rng(1).choice(noisy.size, 20, replace=False)
    faulty = noisy.copy()
    faulty.flat[indices] = 65535
    Image.fromarray(faulty).save("a.tif")
    assert find_window(read_scan("a.tif")).span == pytest.approx(np.quantile(noisy, 0.999), 0.01)
    with pytest.warns(DataWarning, match="stuck pixels.*: 20$"):
        infer(load_model("denoise-unet"), "a.tif", "b.npy")
    assert compute_rmse(np.load("b.npy") - clean) < compute_rmse(noisy - clean) / 2


@pytest.mark.parametrize(
    ("index", "value"),
    [
        (np.s_[60, 40], 4095),
        (np.s_[0, 0], 65535),
        (np.s_[60:62, 40:42], 65535),
        (np.s_[:, 40], 65535),
        (np.s_[[5, 50, 90], [7, 70, 30]], [3500, 9000, 50000]),
        (np.s_[[5, 50, 90], [7, 70, 30]], -32768),
        (np.s_[[5, 9, 115], [7, 90, 4]], 1500),
    ],
    ids=["single", "corner", "cluster", "column", "various", "negative", "saturated"],
)
def test_stuck_pixels_are_found_and_filled(phantom, index, value):
    noisy = (phantom + draw_noise(10)).astype(np.float32)
    faulty = noisy.copy()
    faulty[index] = value
    repaired, indices = replace_stuck_pixels(faulty)
    np.testing.assert_array_equal(np.sort(indices), np.flatnonzero(faulty != noisy))
    assert np.abs(repaired - noisy).max() < 150


def test_bright_objects_and_noise_are_not_stuck_pixels(phantom):
    points = np.zeros(SHAPE)
    points[[20, 60, 100], [15, 50, 80]] = 60000
    metal = phantom.copy()
    metal[50:54, 40:44] = 30000
    images = {
        "impulses": points,
        "beads": phantom + ndimage.gaussian_filter(points, 0.5),
        "metal": metal,
        "clipped noise": np.rint(phantom / 4 + draw_noise(50)).clip(0, 255),
        "low counts": np.random.default_rng(0).poisson(phantom / 5000),
    }
    for name, image in images.items():
        assert not replace_stuck_pixels(image.astype(np.float32))[1].size, name


def test_dots_of_burned_in_text_are_not_stuck_pixels():
    image = Image.fromarray(np.pad(40 + draw_noise(4), 70, "reflect").astype(np.uint8))
    drawing = ImageDraw.Draw(image)
    drawing.fontmode = "1"
    drawing.text((5, 5), "1.5 mm, 12:30 i.v.", fill=255)
    assert not replace_stuck_pixels(np.asarray(image, np.float32))[1].size


def test_counts_stuck_pixels_in_masked_colour_image(spy, phantom):
    colour = np.dstack([phantom / 10 + draw_noise(2, seed) + 20 for seed in range(3)])
    faulty = colour.astype(np.uint8)
    faulty[[5, 9, 20, 115], [7, 90, 4, 90], 1] = 255
    Image.fromarray(faulty).save("a.png")
    np.save("mask.npy", RAMP > 0.5)
    with pytest.warns(DataWarning, match="stuck pixels.*: 3$"):
        infer(spy(), "a.png", "b.png", mask="mask.npy")
    assert np.asarray(Image.open("b.png"))[:90].max() < 130


@pytest.mark.parametrize("coil_count", [1, 8])
@pytest.mark.parametrize("sigma", [20, 60])
def test_estimates_tissue_noise_sigma_of_magnitude_image(spy, phantom, sigma, coil_count):
    coils = [
        phantom / np.sqrt(coil_count) + draw_noise(sigma, 2 * n) + 1j * draw_noise(sigma, 2 * n + 1)
        for n in range(coil_count)
    ]
    np.save("a.npy", np.linalg.norm(coils, axis=0))
    messages = "".join(infer(spy(), "a.npy", "b.npy", task="denoise"))
    assert float(re.search(r"estimated at ([\d.]+)", messages)[1]) == pytest.approx(sigma, rel=0.1)


def test_gaussian_noise_on_a_dark_background_is_not_inflated(phantom):
    image = torch.tensor(phantom + 100 + draw_noise(20))[None, None]
    assert estimate_noise(image).item() == pytest.approx(20, rel=0.05)


@pytest.mark.parametrize(
    ("task", "output", "mask"),
    [
        (Mri(), "images/0.npy", None),
        (Denoise(), "new/../images/0.npy", None),
        (Inpaint(), "b.npy", "images/0.npy"),
        (Inpaint(), "b.npy", "mine.npy"),
    ],
)
def test_simulate_rejects_overwriting_input_or_existing_mask(phantom, task, output, mask):
    Path("images").mkdir()
    for name in ("images/0.npy", "mine.npy"):
        np.save(name, phantom)
    with pytest.raises(InputError, match=r"is the input|--mask writes"):
        simulate(task, "images", output, mask=mask)
    for name in ("images/0.npy", "mine.npy"):
        np.testing.assert_array_equal(np.load(name), phantom)
    assert not Path("b.npy").exists()
