"""Images with several volumes, through `infer` and `simulate`."""

from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import torch

from ddl_torch.errors import InputError
from ddl_torch.inference.guide import align_guide
from ddl_torch.inference.infer import infer
from ddl_torch.inference.simulate import simulate
from ddl_torch.io import create_blank_scan, read_scan, write_scan
from ddl_torch.io.metadata import VolumeMetadata
from ddl_torch.tasks import FewViewCt, Inpaint, LowDoseCt, Mri

AFFINE = nibabel.affines.from_matvec(np.diag([-0.5, 0.7, 2]), [30, -9, 11])


@pytest.fixture
def volumes(tmp_path, monkeypatch, create_body_phantom):
    """(2, 3, rows, columns), saved as a.nii with a time step of 800 ms."""
    monkeypatch.chdir(tmp_path)
    values = 900 * torch.cat([create_body_phantom(seed=seed) for seed in range(6)]).numpy().reshape(
        2, 3, 45, 38
    )
    image = nibabel.Nifti1Image(values.T, AFFINE)
    image.header.set_zooms((0.5, 0.7, 2, 800))
    image.header.set_xyzt_units("mm", "msec")
    image.to_filename("a.nii")
    return values


def read_bart(path):
    dims = [int(n) for n in Path(path).with_suffix(".hdr").read_text().split()[2:]]
    assert [dim for dim, length in enumerate(dims) if length > 1] == [0, 1, 10, 13]
    return np.fromfile(path, "<c8").reshape(dims, order="F").squeeze().transpose(2, 3, 0, 1)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("b.nii.gz", lambda path: nibabel.load(path).get_fdata().T),
        ("b.tif", tifffile.imread),
        ("b.npy", np.load),
        ("b.cfl", read_bart),
    ],
)
def test_every_format_preserves_volume_axis(spy, volumes, name, read):
    infer(method := spy(depth=2), "a.nii", name, noise=0)
    assert [len(measurement.data) for measurement in method.measurements] == [3, 3]
    np.testing.assert_allclose(read(name), volumes, atol=1e-3, strict=False)
    assert read(name).shape == volumes.shape
    if name != "b.cfl":
        assert read_scan(name).volumes == 2
        np.testing.assert_array_equal(list(read_scan(name).slices()), np.vstack(read(name)))


def test_nifti_and_tiff_preserve_time_step(spy, volumes):
    for source, output in (("a.nii", "b.nii"), ("a.nii", "c.tif"), ("c.tif", "d.nii")):
        infer(spy(), source, output)
    for name, step, unit in (("b.nii", 800, "msec"), ("d.nii", 0.8, "sec")):
        header = nibabel.load(name).header
        assert (header.get_zooms()[3], header.get_xyzt_units()[1]) == (pytest.approx(step), unit)


@pytest.mark.parametrize("name", ["a.nii", "a.tif"])
def test_echoes_of_one_slice_keep_their_metadata(tmp_path, name):
    echoes = tuple(VolumeMetadata(echo_number=n, echo_time_ms=2.5 * n) for n in (1, 2))
    header = replace(create_blank_scan((2, 5, 7), (1, 1, 1)), volumes=2, volume_metadata=echoes)
    write_scan(tmp_path / name, header, np.ones((2, 5, 7)), description="")
    assert read_scan(tmp_path / name).volume_metadata == echoes


@pytest.mark.parametrize("volume_index", [0, slice(None)])
def test_reoriented_mask_covers_one_volume_or_all(spy, volumes, volume_index):
    missing = (np.random.default_rng(0).random(volumes.shape) < 0.3)[volume_index]
    mask = nibabel.Nifti1Image(missing.T.astype(np.uint8), AFFINE)
    mask.as_reoriented(np.array([[2, -1], [0, 1], [1, 1]])).to_filename("mask.nii")
    infer(spy(lambda images: images + 1), "a.nii", "b.npy", mask="mask.nii")
    expected = np.broadcast_to(missing, volumes.shape)
    np.testing.assert_array_equal(np.load("b.npy") != volumes, expected)


def test_single_volume_guide_is_repeated_for_every_volume(volumes):
    hounsfield = (2 * volumes[0] - 1000).astype(np.float32)
    nibabel.Nifti1Image(hounsfield.T, AFFINE).to_filename("ct.nii")
    guide = align_guide(read_scan("ct.nii"), replace(read_scan("a.nii"), modality="MR"))
    np.testing.assert_array_equal(list(guide.slices()), [*hounsfield, *hounsfield])


def test_simulated_missing_pixels_match_mask_in_every_volume(volumes):
    simulate(Inpaint(), "a.nii", "b.nii", mask="mask.nii")
    known = nibabel.load("mask.nii").get_fdata().T == 0
    np.testing.assert_array_equal(nibabel.load("b.nii").get_fdata().T, volumes * known)


def test_simulated_kspace_has_an_outer_axis(volumes):
    simulate(Mri(coils=2, acceleration=1, noise=0), "a.nii", "k.npy")
    coil_images = np.fft.fftshift(np.fft.ifft2(np.load("k.npy"), norm="ortho"), (-2, -1))
    np.testing.assert_allclose(np.linalg.norm(coil_images, axis=2), volumes, atol=1)


@pytest.mark.parametrize("task", [FewViewCt, LowDoseCt])
def test_writes_one_sinogram_file_per_volume(volumes, task):
    task = task(size=24, views=9, photons=1e12)
    nibabel.Nifti1Image(volumes[1].T, AFFINE).to_filename("second.nii")
    simulate(task, "second.nii", "expected.npz", units="hu")
    simulate(task, "a.nii", "scan.npz", units="hu")
    with np.load("scan_2.npz") as result, np.load("expected.npz") as expected:
        for key in ("sinogram", "centre_mm"):
            np.testing.assert_allclose(result[key], expected[key], atol=1e-4)
    with pytest.raises(InputError, match=r"scan_1\.npz exists"):
        simulate(task, "a.nii", "scan.npz")
