from contextlib import nullcontext

import nibabel
import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

from ddl_torch.errors import InputError
from ddl_torch.inference.infer import infer
from ddl_torch.inference.simulate import simulate
from ddl_torch.inference.slabs import iterate_slabs
from ddl_torch.inference.source import Source
from ddl_torch.io import read_scan
from ddl_torch.messages import DataWarning
from ddl_torch.methods import load_model
from ddl_torch.tasks import Deblur, Denoise, FewViewCt, Inpaint, Mri


@pytest.fixture(autouse=True)
def _change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def volume(create_body_phantom):
    values = (
        900 * torch.cat([create_body_phantom(seed=seed) for seed in range(3)])[:, 0].numpy() + 0.37
    )
    np.save("clean.npy", values)
    return values


def read_values(path):
    return np.stack(list(read_scan(path).slices()))


@pytest.mark.parametrize(
    ("training_task", "options", "family"),
    [
        (None, {}, "sr"),
        (None, {"noise": 3}, "denoise"),
        (None, {"task": "denoise"}, "denoise"),
        (None, {"blur": 1, "noise": 3}, "deblur"),
        (Denoise(), {}, "denoise"),
        (Deblur(), {}, "deblur"),
    ],
)
def test_selects_task_from_options_then_model(spy, volume, training_task, options, family):
    method = spy(task=training_task)
    with pytest.warns(DataWarning, match="training covered") if training_task else nullcontext():
        infer(method, "clean.npy", "out.npy", **options)
    assert method.measurements[0].family == family


def test_blur_defaults_to_training_value_and_warns_on_mismatch(spy, volume):
    method = spy(task=Deblur(blur=2.5))
    noise = 0.01 * volume.max()  # as in training
    assert "the model's, 2.5" in "".join(infer(method, "clean.npy", "out.npy", noise=noise))
    assert method.measurements[0].get_acquisition_parameters()["blur"] == 2.5
    with pytest.warns(DataWarning, match=r"blur is 1\.0, but training covered 2\.5"):
        infer(method, "clean.npy", "out.npy", blur=1, noise=noise)


def test_reads_point_spread_function_from_png(spy, volume):
    psf = np.array([[0, 10, 0, 0, 0], [0, 0, 200, 40, 0], [0, 0, 0, 0, 5]], np.uint8)
    Image.fromarray(psf).save("psf.png")
    infer(method := spy(), "clean.npy", "out.npy", blur="psf.png")
    blurred = method.measurements[0].operator(torch.from_numpy(volume)[:, None])[0, 0]
    np.testing.assert_allclose(blurred, ndimage.convolve(volume[0], psf / 255), atol=1e-3)


def test_estimated_and_specified_noise_use_file_units(
    spy, tmp_path, create_body_phantom, write_nifti
):
    source = write_nifti(tmp_path / "ct.nii", 2000 * create_body_phantom((151, 122))[0] - 1000)
    assert "deviation of 100" in "".join(simulate(Denoise(), source, "noisy.nii"))
    (note,) = (n for n in infer(spy(), "noisy.nii", "a.nii", task="denoise") if "estimated" in n)
    assert float(note.split(" HU")[0].split()[-1]) == pytest.approx(100, rel=0.05)
    assert "estimated" not in "".join(infer(method := spy(), "noisy.nii", "a.nii", noise=40))
    assert method.measurements[0].noise.item() == pytest.approx(40 / 2000)
    np.testing.assert_allclose(
        read_values("a.nii"), read_values("noisy.nii").clip(-1024), atol=1e-3
    )
    np.testing.assert_array_equal(read_scan("a.nii").affine, read_scan(source).affine)


def test_deblurring_replaces_ct_padding_with_air(spy, create_body_phantom):
    hu = 2000 * create_body_phantom()[0].numpy() - 1000
    hu[:, :9] = -3024
    np.save("ct.npy", hu)
    infer(method := spy(), "ct.npy", "out.npy", blur=1)
    assert method.measurements[0].data.min().item() == pytest.approx(-24 / 2000)


def test_simulated_blur_matches_scipy(volume):
    simulate(Deblur(blur=2, noise=0), "clean.npy", "out.npy")
    expected = ndimage.gaussian_filter(volume, (0, 2, 2))
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=1e-3)


@pytest.mark.parametrize("mask", ["mask.png", "mask.nii.gz", "mask.npy"])
def test_simulate_and_infer_preserve_known_pixels(spy, volume, mask):
    simulate(Inpaint(missing=0.3, hole=2), "clean.npy", "holes.npy", mask=mask)
    known = read_values(mask)[0] == 0
    np.testing.assert_array_equal(np.load("holes.npy"), volume * known)
    notes = infer(spy(lambda images: images + 1), "holes.npy", "out.npy", mask=mask)
    np.testing.assert_array_equal(np.load("out.npy")[:, known], volume[:, known])
    assert f"the mask marks {1 - known.mean():.1%} of the pixels as missing" in notes


@pytest.mark.parametrize(
    "orientation",
    [[[0, 1], [1, -1], [2, 1]], [[0, 1], [1, 1], [2, -1]], [[2, -1], [0, 1], [1, 1]], None],
)
def test_aligns_mask_by_affine_unless_placeholder(spy, volume, orientation):
    missing = np.random.default_rng(0).random(volume.shape) < 0.3
    affine = nibabel.affines.from_matvec(np.diag([-0.5, 0.7, 2]), [30, -9, 11])
    nibabel.save(nibabel.Nifti1Image(volume.T, affine), "a.nii")
    mask = nibabel.Nifti1Image(missing.T.astype(np.uint8), affine if orientation else np.eye(4))
    nibabel.save(mask.as_reoriented(np.array(orientation)) if orientation else mask, "mask.nii")
    with nullcontext() if orientation else pytest.warns(DataWarning, match="applied as stored"):
        infer(spy(lambda images: images + 1), "a.nii", "out.npy", mask="mask.nii")
    np.testing.assert_array_equal(np.load("out.npy") != volume, missing)


def test_ignores_masked_values_and_rejects_unmasked_nan(spy, volume):
    missing = np.random.default_rng(0).random(volume.shape) < 0.3
    np.save("mask.npy", missing)
    results = []
    for fill_value in (0, -1000, 1e9, np.nan, np.inf):
        np.save("holes.npy", np.where(missing, fill_value, volume))
        infer(spy(torch.square), "holes.npy", "out.npy", mask="mask.npy")
        results.append(np.load("out.npy"))
    assert not np.ptp(results, axis=0).any()
    np.save("mask.npy", missing[0])
    with pytest.raises(InputError, match=r"holes\.npy holds NaN"):
        infer(spy(), "holes.npy", "out.npy", mask="mask.npy")


@pytest.mark.parametrize("count", [1, 2, 7, 8, 23])
@pytest.mark.parametrize(("size", "overlap"), [(0, 0), (3, 0), (1, 1), (5, 2), (0, 3)])
def test_slab_cores_cover_stream_once_with_overlap(count, size, overlap):
    core_slices = []
    for slab, core in iterate_slabs(iter(range(count)), size, overlap):
        core_slices += slab[core]
        assert slab == [
            *range(max(0, slab[core][0] - overlap), min(count, core_slices[-1] + overlap + 1))
        ]
        assert len(slab) <= max(size, 2 * overlap, 1) + 2 * overlap
    assert core_slices == list(range(count))


@pytest.mark.parametrize(
    ("task", "name"), [(Denoise(), "a.npy"), (FewViewCt(size=32, views=12), "a.npz")]
)
def test_result_is_independent_of_batch_size(volume, monkeypatch, task, name):
    np.save("clean.npy", volume * [[[0.1]], [[1]], [[3]]])
    simulate(task, "clean.npy", name)
    options = {"task": "denoise"} if name == "a.npy" else {}
    infer(load_model("tv", steps=10), name, "together.npy", **options)
    monkeypatch.setattr(Source, "batch_pixel_count", 0)
    infer(load_model("tv", steps=10), name, "apart.npy", **options)
    per_slice = np.load("apart.npy")
    np.testing.assert_allclose(np.load("together.npy"), per_slice, atol=1e-4 * per_slice.max())


@pytest.mark.parametrize(
    ("task", "file"),
    [(Denoise(), "y.npy"), (FewViewCt(size=21, views=9), "y.npz"), (Mri(coils=2), "y.npy")],
)
@pytest.mark.filterwarnings("ignore:the data residual")  # The method mixes unrelated slices.
def test_multislice_method_receives_neighbours_across_slab_boundaries(
    spy, create_body_phantom, monkeypatch, task, file
):
    def average_across_slices(images):
        means = ndimage.uniform_filter1d(images.abs().cpu(), 3, axis=0)
        return torch.from_numpy(means).to(images.device)

    np.save("clean.npy", torch.cat([create_body_phantom(seed=seed) for seed in range(7)])[:, 0])
    simulate(task, "clean.npy", file)
    monkeypatch.setattr(Source, "batch_pixel_count", 0)
    infer(spy(torch.abs), file, "apart.npy")
    infer(method := spy(average_across_slices, depth=2), file, "slabs.npy")
    assert [len(measurement.data) for measurement in method.measurements] == [3, 4, 4]
    expected = ndimage.uniform_filter1d(np.load("apart.npy"), 3, axis=0)
    np.testing.assert_allclose(np.load("slabs.npy"), expected, atol=1e-4 * np.ptp(expected))


def test_estimates_and_removes_correlated_ct_noise(tmp_path, write_nifti):
    y, x = np.ogrid[:151, :122]
    clean = np.where(np.hypot(y - 70, x - 60) < 55, 40.0, -1000.0) + 150 * (abs(x - 50) < 6)
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=clean.shape), 0.8)
    source = write_nifti(tmp_path / "ct.nii", (clean + 17 * noise / noise.std())[None])
    (note,) = (n for n in infer(load_model("dictionary"), source, "a.nii") if "estimated" in n)
    assert float(note.split(" HU")[0].split()[-1]) == pytest.approx(17, rel=0.15)
    assert (read_values("a.nii")[0] - clean)[clean > 0].std() < 17 / 2
