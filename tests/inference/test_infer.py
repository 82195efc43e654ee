import nibabel
import numpy as np
import pytest
import torch
from PIL import Image

import ddl_torch
from ddl_torch.errors import InputError
from ddl_torch.inference.infer import infer
from ddl_torch.inference.inspect import inspect
from ddl_torch.inference.simulate import simulate
from ddl_torch.io import read_scan
from ddl_torch.tasks import FewViewCt, Mri, SuperResolution


def read_values(path):
    return np.stack(list(read_scan(path).slices()))


def compute_rms(error):
    return np.sqrt(np.mean(np.abs(error) ** 2))


@pytest.mark.parametrize("suffix", [".nii.gz", ".npy", ".tif", ""])
def test_upscaling_preserves_hounsfield_units_in_every_format(ct_directory, tmp_path, suffix):
    source, output = ct_directory / "adams.nii.gz", tmp_path / f"large{suffix}"
    infer(ddl_torch.load("bicubic"), source, output, scale=3)
    # At scale 3, every third sample of a bicubic enlargement is an original one.
    np.testing.assert_allclose(read_values(output)[:, 1::3, 1::3], read_values(source), atol=0.6)


def test_fractional_rescaling_preserves_physical_extent(ct_directory, tmp_path):
    def compute_corners(path):
        image = nibabel.load(path)
        return nibabel.affines.apply_affine(image.affine, np.array([(0, 0, 0), image.shape]) - 0.5)

    source, small, large = ct_directory / "adams.nii.gz", tmp_path / "a.nii", tmp_path / "b.nii"
    simulate(SuperResolution(scale=2.4), source, small)
    infer(ddl_torch.load("bicubic"), small, large, scale=2.4)
    assert nibabel.load(small).shape == (20, 22, 3)
    for path in (small, large):
        np.testing.assert_allclose(compute_corners(path), compute_corners(source), atol=1e-4)


def test_clips_overshoot_in_png_output(tmp_path):
    Image.fromarray(np.repeat([[0] * 8 + [255] * 7], 9, 0).astype(np.uint8)).save(
        tmp_path / "a.png"
    )
    infer(ddl_torch.load("bicubic"), tmp_path / "a.png", tmp_path / "b.png")
    row = np.asarray(Image.open(tmp_path / "b.png"))[5].astype(int)
    assert (row[0], row[-1], np.diff(row).min()) == (0, 255, 0)


@pytest.mark.parametrize("beam", ["fan", "parallel"])
@pytest.mark.parametrize("model", ["fbp", "tv"])
def test_reconstructs_simulated_sinogram_in_hounsfield_units(
    tmp_path, create_body_phantom, write_nifti, beam, model
):
    hu = 2000 * create_body_phantom((48, 48))[0].numpy() - 1000
    task = FewViewCt(size=48, views=120, beam=beam, photons=1e7)
    simulate(task, write_nifti(tmp_path / "ct.nii", hu, (4, 4, 1)), tmp_path / "scan.npz")
    infer(ddl_torch.load(model), tmp_path / "scan.npz", tmp_path / "out.nii")
    error = read_values(tmp_path / "out.nii") - hu
    assert np.median(np.abs(error[hu == 0])) < 15
    # Edge blur causes less than half the error of a one-pixel shift.
    assert compute_rms(error) < compute_rms(np.roll(hu, 1, 1) - hu) / 2
    assert read_scan(tmp_path / "out.nii").spacing_mm == pytest.approx((1, 4, 4))


def test_reconstructs_astra_sinogram(tmp_path, load_peer_output):
    astra = load_peer_output("astra_letter")
    letter, angles, sinogram = astra["image"], astra["angles_deg"], astra["sinogram"]
    geometry = {"angles_deg": angles, "detector_mm": 1, "pixel_mm": 1, "size": (45, 57)}
    np.savez(tmp_path / "scan.npz", sinogram=sinogram, **geometry)
    infer(ddl_torch.load("tv"), tmp_path / "scan.npz", tmp_path / "out.npy")
    assert compute_rms(np.load(tmp_path / "out.npy") - letter) < 0.05 * compute_rms(letter)


@pytest.mark.parametrize("suffix", [".npy", ".cfl"])
def test_reconstructs_simulated_kspace_in_source_units(
    tmp_path, create_body_phantom, write_nifti, suffix
):
    image = (
        900 * torch.cat([create_body_phantom((75, 62), seed) for seed in range(2)])[:, 0].numpy()
    )
    kspace = tmp_path / f"kspace{suffix}"
    simulate(Mri(acceleration=2), write_nifti(tmp_path / "mr.nii", image), kspace)
    infer(ddl_torch.load("tv"), kspace, tmp_path / "out.npy")
    assert compute_rms(np.load(tmp_path / "out.npy") - image) < 0.03 * compute_rms(image)
    assert "2 slices, 8 coils, 75 x 62" in "".join(inspect(kspace))


def test_axes_option_reads_coil_last_kspace(tmp_path, create_body_phantom):
    kspace = np.fft.fftshift(
        np.fft.fft2(np.fft.ifftshift(create_body_phantom()[0, 0]), norm="ortho")
    )
    np.save(tmp_path / "k.npy", np.stack([0.6 * kspace, 0.8j * kspace], -1))
    infer(ddl_torch.load("zero_filled"), tmp_path / "k.npy", tmp_path / "a.npy", axes="y,x,coil")
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), create_body_phantom()[0, 0], atol=1e-5)


def test_upscaling_is_independent_of_ct_padding_value(tmp_path, create_body_phantom, write_nifti):
    hu = 2000 * create_body_phantom()[0].numpy() - 1000
    for padding in (-1024, -3024):
        hu[:, :2] = padding
        source = write_nifti(tmp_path / "ct.nii", hu)
        infer(ddl_torch.load("sr-vdsr"), source, tmp_path / f"{-padding}.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "3024.npy"), np.load(tmp_path / "1024.npy"))


def test_rejects_uncentred_kspace_and_zero_fills_without_calibration(tmp_path, create_body_phantom):
    kspace = np.fft.fft2(create_body_phantom((44, 38))[0].numpy(), norm="ortho")
    np.save(tmp_path / "k.npy", kspace)
    with pytest.raises(InputError, match=r"k\.npy: the peak of k-space is not at its centre"):
        infer(ddl_torch.load("sense"), tmp_path / "k.npy", tmp_path / "a.npy")
    kspace[..., 1::2] = 0
    np.save(tmp_path / "k.npy", np.fft.fftshift(kspace))
    infer(ddl_torch.load("zero_filled"), tmp_path / "k.npy", tmp_path / "a.npy")
    expected = np.fft.fftshift(np.abs(np.fft.ifft2(kspace[0], norm="ortho")))
    np.testing.assert_allclose(np.load(tmp_path / "a.npy"), expected, atol=1e-5)
