"""Raw MRI files through infer, train and compare."""

import csv
import shutil
import subprocess
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pydicom
import pytest
import torch
from scipy.ndimage import gaussian_filter

import ddl_torch
from ddl_torch.data import DataSettings
from ddl_torch.data.kspace import open_raw_scans
from ddl_torch.data.phantoms import generate_phantom, simulate_mr_contrast
from ddl_torch.io.arrays import cfl
from ddl_torch.messages import WarningMessage
from ddl_torch.operators import centred_fft, centred_ifft, crop_or_pad, resize
from ddl_torch.tasks import Mri
from ddl_torch.tasks.base import create_generator
from ddl_torch.tasks.mri.coils import simulate_sensitivity_maps
from ddl_torch.tasks.mri.sampling_masks import create_sampling_mask
from ddl_torch.training import ScanDataModule

GENERATOR_COMMAND = "ismrmrd_generate_cartesian_shepp_logan"
needs_generator = pytest.mark.skipif(
    not shutil.which(GENERATOR_COMMAND), reason="needs ismrmrd-tools"
)
COMMON_OVERRIDES = [
    "trainer.enable_progress_bar=false",
    "data.validation_slices=1",
    "task.calibration=12",
]
SMALL_MODL = ["method=modl", "method.widths=[6,8]", "method.rounds=2", "method.start_steps=5"]


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def compute_relative_error(image, expected):
    return float(np.linalg.norm(image - np.asarray(expected)) / np.linalg.norm(expected))


@pytest.fixture
def coil_image_factory(create_body_phantom):
    def create_coil_images(size=(48, 44), coils=6, seed=0):
        ramp = torch.exp(1j * torch.linspace(-1, 1.5, size[1]))
        return (
            simulate_sensitivity_maps(size, coils, create_generator(seed))
            * create_body_phantom(size, seed)[0, 0]
            * ramp
        )

    return create_coil_images


def simulate_kspace(images, acceleration=1, noise=1e-3, acs_size=16):
    noise = noise * torch.randn(
        images.shape, dtype=images.dtype, generator=create_generator(images.sum())
    )
    mask = create_sampling_mask(images.shape[-2:], "regular", acceleration, acs_size, None)
    return ((centred_fft(images) + noise) * mask).numpy()


@pytest.fixture
def raw_directory_factory(coil_image_factory):
    def create_raw_directory(acceleration, name="raw", subjects=3, slices=2):
        Path(name).mkdir()
        for subject in range(subjects):
            images = [coil_image_factory(seed=10 * subject + index) for index in range(slices)]
            with h5py.File(f"{name}/p{subject}.h5", "w") as file:
                file["kspace"] = 1e-5 * simulate_kspace(torch.stack(images), acceleration, 0.01, 12)
        return name

    return create_raw_directory


@pytest.mark.parametrize(
    ("method", "acceleration"), [("sense", 2), ("grappa", 2), ("zero_filled", 1)]
)
def test_maps_times_complex_image_equal_coil_images(ddl, coil_image_factory, method, acceleration):
    expected = coil_image_factory()
    np.save("k.npy", simulate_kspace(expected, acceleration))
    assert ddl("infer", method, "k.npy", "-o", "x.npy", "--complex", "--maps", "m.cfl").status == 0
    maps = cfl.open_cfl_pair(Path("m.cfl")).read().squeeze().transpose(2, 0, 1)
    assert compute_relative_error(maps * np.load("x.npy"), expected) < 0.04


def test_preserves_single_coil_phase_and_inter_echo_phase(ddl, coil_image_factory):
    image = coil_image_factory(coils=1)
    np.save("one.npy", simulate_kspace(image, noise=0))
    ddl("infer", "zero_filled", "one.npy", "-o", "x.npy", "--complex")
    assert compute_relative_error(np.load("x.npy"), image[0]) < 1e-4
    np.save(
        "two.npy", simulate_kspace(torch.stack([coil_image_factory(), 1j * coil_image_factory()]))
    )
    ddl("infer", "l1_espirit", "two.npy", "-o", "x.npy", "--complex")
    first, second = np.load("x.npy")
    assert compute_relative_error(second, 1j * first) < 0.02


def test_reports_acceleration_and_data_residual(ddl, coil_image_factory):
    np.save("k.npy", simulate_kspace(coil_image_factory(), 2, noise=0.01))
    notes = ddl("infer", "l1_espirit", "k.npy", "-o", "x.npy").err
    assert "acceleration 1.47" in notes  # 22 lines on the grid, and 8 more in the centre, of 44
    assert 0.02 < float(notes.split("||y|| is ")[1].split()[0]) < 0.07


def test_coil_compression_preserves_image(ddl, coil_image_factory):
    expected = coil_image_factory(coils=24)
    np.save("k.npy", simulate_kspace(expected, 2))
    assert "24 coils are compressed to 16" in ddl("infer", "sense", "k.npy", "-o", "a.npy").err
    ddl("infer", "sense", "k.npy", "-o", "b.npy", "--coils", "6")
    for name in ("a.npy", "b.npy"):
        assert compute_relative_error(np.load(name), expected.norm(dim=0)) < 0.03


def test_aliased_object_defaults_to_two_map_sets(ddl, coil_image_factory):
    unaliased = coil_image_factory((64, 96), 8)
    expected = torch.zeros(8, 64, 48, dtype=unaliased.dtype).index_add_(
        2, (torch.arange(96) - 24) % 48, unaliased
    )
    np.save("k.npy", simulate_kspace(expected, 2, acs_size=24))
    assert (
        "folded over" in ddl("infer", "l1_espirit", "k.npy", "-o", "two.npy", "--maps", "m.npy").err
    )
    ddl("infer", "l1_espirit", "k.npy", "-o", "one.npy", "--sets", "1")
    two_set_error, one_set_error = (
        compute_relative_error(np.load(name), expected.norm(dim=0))
        for name in ("two.npy", "one.npy")
    )
    assert two_set_error < min(0.03, one_set_error / 2)
    assert np.load("m.npy").shape == (2, 8, 64, 48)


@pytest.mark.parametrize("method", ["sense", "zero_filled"])
def test_magnitude_is_invariant_to_echo_shift_and_scale(ddl, coil_image_factory, method):
    expected = coil_image_factory((64, 60))
    np.save("k.npy", 1e-24 * np.roll(simulate_kspace(expected), -13, 1))
    assert ddl("infer", method, "k.npy", "-o", "x.npy", "--complex").status == 0
    image = np.load("x.npy").astype(complex) * 1e24
    assert compute_relative_error(np.abs(image), expected.norm(dim=0)) < 0.03
    phase_step = np.angle((image[1:] * image[:-1].conj()).sum())
    assert phase_step == pytest.approx(-2 * np.pi * 13 / 64, abs=0.05)


def test_nlinv_rejects_mask_without_adjacent_lines(ddl, coil_image_factory):
    np.save("k.npy", simulate_kspace(coil_image_factory()) * (np.arange(44) % 2 == 0))
    assert "neighbouring lines" in ddl("infer", "nlinv", "k.npy", "-o", "x.npy").err


def test_extrapolates_partial_fourier_but_not_zero_padding(ddl, coil_image_factory):
    expected = coil_image_factory()
    partial = simulate_kspace(expected)
    partial[..., :12] = 0
    np.save("partial.npy", partial)
    for method in ("zero_filled", "mri-modl"):
        ddl("infer", method, "partial.npy", "-o", f"{method}.npy")
    errors = [
        compute_relative_error(np.load(f"{name}.npy"), expected.norm(dim=0))
        for name in ("mri-modl", "zero_filled")
    ]
    assert errors[0] < 0.6 * errors[1]

    padded = crop_or_pad(torch.from_numpy(simulate_kspace(expected)), (48, 88))
    np.save("padded.npy", padded)
    assert "acceleration 1" not in ddl("infer", "l1_espirit", "padded.npy", "-o", "x.npy").err
    assert compute_relative_error(np.load("x.npy"), centred_ifft(padded).norm(dim=0)) < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--complex", "x.nii cannot hold complex values"),
        ("--voxel-mm 1,2", "three as slice,y,x"),
        ("--maps m.png", "for --maps"),
        ("--maps k.npy", "is the input"),
        ("--g-factor x.nii", "another output"),
        ("--coils 0", "at least 1"),
        ("--oversampling 0.5", "at least 1"),
        ("--maps m.cfl --g-factor g.nii weight=nan", "weight"),
    ],
)
def test_invalid_option_writes_no_output(ddl, coil_image_factory, options, message):
    np.save("k.npy", simulate_kspace(coil_image_factory(), 2))
    result = ddl("infer", "sense", "k.npy", "-o", "x.nii", *options.split())
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err
    assert [path.name for path in Path().iterdir()] == ["k.npy"]


def test_writes_voxel_size_option_to_nifti_and_dicom(ddl, coil_image_factory):
    np.save("k.npy", simulate_kspace(coil_image_factory()))
    assert "--voxel-mm" in ddl("infer", "zero_filled", "k.npy", "-o", "x.nii").err
    for output in ("x.nii", "dicom"):
        result = ddl("infer", "zero_filled", "k.npy", "-o", output, "--voxel-mm", "5,0.5,0.75")
        assert "1 mm" not in result.err
    assert nibabel.load("x.nii").header.get_zooms() == (0.75, 0.5, 5)
    image = pydicom.dcmread("dicom/00001.dcm")
    assert (image.SliceThickness, image.PixelSpacing) == (5, [0.5, 0.75])


def test_sampled_fraction_excludes_zero_padding(ddl, coil_image_factory):
    kspace = simulate_kspace(coil_image_factory())
    kspace[..., 1:12:2] = kspace[..., 33:43:2] = 0
    np.save("k.npy", np.pad(kspace, [(0, 0), (0, 0), (22, 22)]))
    assert "75.0% was measured" in ddl("inspect", "k.npy").out
    assert "acceleration 1.33" in ddl("infer", "zero_filled", "k.npy", "-o", "x.npy").err


@pytest.mark.parametrize(
    ("input_path", "message"),
    [("raw", "takes one file of k-space"), ("raw/p0", "did you mean p0.h5?")],
)
def test_reports_directory_input_and_missing_suffix(
    ddl, raw_directory_factory, input_path, message
):
    raw_directory_factory(1, subjects=1)
    assert message in ddl("infer", "sense", input_path, "-o", "x.npy").err


def test_failed_method_writes_no_maps(ddl, coil_image_factory):
    mask = create_sampling_mask((48, 44), "poisson", 3, 16, create_generator(0))
    np.save("k.npy", simulate_kspace(coil_image_factory()) * mask.numpy())
    assert ddl("infer", "auto_smash", "k.npy", "-o", "x.npy", "--maps", "new/m.cfl").status == 2
    assert [path.name for path in Path().iterdir()] == ["k.npy"]


def test_g_factor_is_one_without_undersampling(ddl, coil_image_factory):
    np.save("k.npy", simulate_kspace(coil_image_factory()))
    ddl("infer", "sense", "k.npy", "-o", "x.npy", "--g-factor", "g.npy")
    np.testing.assert_allclose(np.load("g.npy")[np.load("x.npy") > 0.1], 1, atol=0.02)


@pytest.mark.parametrize("flag", ["--maps", "--g-factor"])
def test_auxiliary_output_does_not_overwrite_existing_file(ddl, coil_image_factory, flag):
    np.save("k.npy", simulate_kspace(coil_image_factory()))
    Path("mine.npy").write_bytes(b"mine")
    result = ddl("infer", "sense", "k.npy", "-o", "x.nii", flag, "mine.npy")
    assert (result.status, f"{flag} writes" in result.err) == (2, True)
    assert (Path("mine.npy").read_bytes(), Path("x.nii").exists()) == (b"mine", False)


@pytest.mark.parametrize("name", ["m.npy", "m.cfl"])
def test_maps_inherit_source_permissions(ddl, coil_image_factory, name):
    np.save("k.npy", simulate_kspace(coil_image_factory()))
    Path("k.npy").chmod(0o600)
    assert ddl("infer", "zero_filled", "k.npy", "-o", "x.npy", "--maps", name).status == 0
    assert not Path(name).stat().st_mode & 0o077


@pytest.mark.parametrize("method", ["tv", "grappa"])
def test_reconstruction_is_robust_to_spikes_and_rounding_error(ddl, coil_image_factory, method):
    kspace = simulate_kspace(coil_image_factory(), 2)
    np.save("clean.npy", kspace)
    assert "warning" not in ddl("infer", method, "clean.npy", "-o", "expected.npy").err
    peak = abs(kspace).max()
    kspace[:, 40, 8] += 1.5 * peak
    kspace[2, 28, 19] += 0.5j * peak
    np.save("k.npy", np.fft.fft2(np.fft.ifft2(kspace)))
    result = ddl("infer", method, "k.npy", "-o", "x.npy")
    assert "warning: spikes in k-space are left out (samples: 2)" in result.err
    assert compute_relative_error(np.load("x.npy"), np.load("expected.npy")) < 0.01


@pytest.mark.parametrize("fault", ["spike", "shift", "partial_fourier"])
def test_keep_kspace_disables_corrections(ddl, coil_image_factory, fault):
    images = coil_image_factory((64, 60))
    kspace = simulate_kspace(torch.fft.fftshift(images, (1, 2)) if fault == "shift" else images)
    if fault == "spike":
        kspace[:, 40, 8] += 1.5 * abs(kspace).max()
    elif fault == "partial_fourier":
        kspace = kspace[:, 16:]
    np.save("k.npy", kspace)
    expected = centred_ifft(torch.from_numpy(kspace)).norm(dim=0).numpy()
    assert "--keep-kspace" in ddl("infer", "zero_filled", "k.npy", "-o", "corrected.npy").err
    result = ddl("infer", "zero_filled", "k.npy", "-o", "x.npy", "--keep-kspace")
    assert result.err.count("warning:") == (fault != "spike")
    assert compute_relative_error(np.load("x.npy"), expected) < 1e-4


def test_removes_spikes_from_training_data(ddl, coil_image_factory):
    kspace = simulate_kspace(torch.stack([coil_image_factory(seed=seed) for seed in range(3)]))
    np.save("clean.npy", kspace)
    kspace[:, :, 30, 15] += 1.5 * abs(kspace).max()
    np.save("k.npy", kspace)
    clean, repaired = (
        ScanDataModule(Mri(), DataSettings(name)).split.train[0].slices[0].load_pixels()
        for name in ("clean.npy", "k.npy")
    )
    assert compute_relative_error(repaired, clean) < 0.01
    (scan,) = open_raw_scans(Path("k.npy"), DataSettings("k.npy"))
    assert isinstance(scan.notes[-1], WarningMessage)
    assert "(samples: 3)" in scan.notes[-1]


def test_warns_when_residual_exceeds_noise_level(ddl, coil_image_factory):
    np.save("noisy.npy", simulate_kspace(coil_image_factory(), noise=0.1))
    assert "warning" not in ddl("infer", "sense", "noisy.npy", "-o", "x.npy").err
    # Unrelated slices on the coil axis. They are blurred, so the outer samples hold only noise.
    slices = resize(
        torch.from_numpy(np.stack([generate_phantom(i)[:1] for i in range(6)])), (64, 60)
    )
    images = gaussian_filter(slices[:, 0], (0, 0.7, 0.7)).astype(np.complex64)
    np.save("k.npy", simulate_kspace(torch.from_numpy(np.stack([images, 0 * images]))))
    assert "warning: the data residual" in ddl("infer", "sense", "k.npy", "-o", "x.npy").err


def test_warns_of_dc_offset(ddl, coil_image_factory):
    np.save("k.npy", np.roll(simulate_kspace(coil_image_factory((64, 60))), -13, 1))
    result = ddl("infer", "zero_filled", "k.npy", "-o", "x.npy")
    assert "warning: the peak of k-space is off the centre" in result.err
    assert "-13 samples along y" in result.err


@pytest.mark.parametrize("gap_axes", [(1,), (1, 2)])
def test_writes_undersampled_3d_scan_on_original_axes(ddl, coil_image_factory, gap_axes):
    images = coil_image_factory((20, 18), 3)[:, None] * torch.linspace(0.5, 1.5, 12)[:, None, None]
    kspace = centred_fft(images, (1, 2, 3)).numpy()
    for axis in gap_axes:
        np.moveaxis(kspace, axis, 0)[1] = 0
    np.save("k.npy", kspace)
    options = ["--axes", "coil,z,y,x", "--voxel-mm", "6,3,2"]
    assert ddl("infer", "zero_filled", "k.npy", "-o", "x.nii", *options).status == 0
    expected = centred_ifft(torch.from_numpy(kspace), (1, 2, 3)).norm(dim=0)
    assert nibabel.load("x.nii").header.get_zooms() == (2, 3, 6)
    assert compute_relative_error(nibabel.load("x.nii").get_fdata().T, expected) < 1e-4


@pytest.mark.parametrize(
    "dims",
    [(1, 30, 26, 4), (30, 26, 9, 4), (30, 26, 1, 4, 1, 2, 1, 1, 1, 1, 3, 1, 1, 2)],
    ids=["readout_first", "3d", "volumes"],
)
def test_maps_match_bart_input_dimensions(ddl, coil_image_factory, dims):
    images = coil_image_factory((30, 26), 4).permute(1, 2, 0).numpy()
    spatial_dims = [dim for dim in range(3) if dims[dim] > 1]
    in_plane = [dims[dim] if dim in (*spatial_dims[:2], 3) else 1 for dim in range(len(dims))]
    # Each slice and volume has distinct coil gains, so that a wrong order fails the comparison.
    gain_shape = [1 if dim in spatial_dims[:2] else length for dim, length in enumerate(dims)]
    images = images.reshape(in_plane) * np.random.default_rng(0).uniform(0.3, 1, gain_shape)
    kspace = centred_fft(torch.from_numpy(images), spatial_dims).numpy().astype("<c8")
    Path("k.cfl").write_bytes(kspace.tobytes(order="F"))
    Path("k.hdr").write_text(f"# Dimensions\n{' '.join(map(str, dims))}\n")
    assert ddl("infer", "zero_filled", "k.cfl", "-o", "x.cfl", "--maps", "m.cfl").status == 0
    assert Path("m.hdr").read_text().split()[2:] == [*map(str, dims), *"1" * (16 - len(dims))]
    maps = np.fromfile("m.cfl", "<c8").reshape(dims, order="F")
    image = np.fromfile("x.cfl", "<c8").reshape((*dims[:3], 1, *dims[4:]), order="F")
    assert compute_relative_error(abs(maps * image), abs(images)) < 0.03


def generate_shepp_logan(options):
    command = f"{GENERATOR_COMMAND} -m 64 -c 6 -n 0.002 -o k.h5 {options}"
    subprocess.run(command.split(), check=True, capture_output=True)


@needs_generator
@pytest.mark.parametrize("options", ["-C", "-a 2 -w 24", "-a 2"])
def test_reconstructs_ismrmrd_shepp_logan_phantom(ddl, options):
    generate_shepp_logan(options)
    with h5py.File("k.h5") as file:
        phantom_image, maps = (
            file[f"dataset/{name}"][0].view(np.complex64) for name in ("phantom", "csm")
        )
    assert ddl("infer", "l1_espirit", "k.h5", "-o", "x.npy").status == 0
    for image in np.load("x.npy").reshape(-1, 64, 64):
        assert compute_relative_error(image, np.linalg.norm(maps * phantom_image, axis=0)) < 0.05


@needs_generator
def test_repetition_axis_and_readout_orientation(ddl):
    generate_shepp_logan("-r 3")
    ddl("infer", "zero_filled", "k.h5", "-o", "x.nii")
    assert nibabel.load("x.nii").shape == (64, 64, 1, 3)
    (slice_record, *_) = ScanDataModule(Mri(), DataSettings("k.h5")).split.train[0].slices
    image = centred_ifft(torch.tensor(slice_record.load_pixels())).norm(dim=0)
    # NIfTI's first axis is the readout, which lies along the columns that a mask keeps whole.
    expected = nibabel.load("x.nii").get_fdata()[..., 0, 0]
    assert (
        compute_relative_error(image.numpy() / float(image.max()), expected / expected.max()) < 0.02
    )


def test_trains_and_compares_on_fully_sampled_kspace(ddl, raw_directory_factory):
    data = [
        "task=mri",
        "task.acceleration=3",
        f"data.path={raw_directory_factory(1)}",
        *COMMON_OVERRIDES,
    ]
    assert "subjects: 3" in ddl("inspect", "raw").out
    training = [*SMALL_MODL, "method.recipe.batch_size=2", "method.recipe.loss=ssim"]
    assert ddl("train", *training, "trainer.max_steps=3", *data, "out=net").status == 0
    assert (
        ddl(
            "compare", "folds=1", "seeds=1", "methods=[zero_filled,sense,net,pnp]", *data, "out=run"
        ).status
        == 0
    )
    zero_filled, sense, _, pnp = (float(row["psnr"]) for row in read_csv_rows("run/summary.csv"))
    assert "coils is" not in ddl("infer", "net", "raw/p0.h5", "-o", "raw/x.nii").err
    assert "both raw files and images" in ddl("train", "method=tv", *data, "out=no").err
    assert 15 < zero_filled < sense - 3 < pnp - 3


def test_scores_undersampled_files_by_residual_without_remasking(ddl, raw_directory_factory):
    data = ["task=mri", f"data.path={raw_directory_factory(2)}", *COMMON_OVERRIDES]
    for acceleration in (2, 8):
        methods = "methods=[zero_filled,l1_espirit]", f"task.acceleration={acceleration}"
        assert (
            ddl("compare", "folds=1", "seeds=1", *methods, *data, f"out=r{acceleration}").status
            == 0
        )
    rows = read_csv_rows("r2/results.csv")
    assert [row["residual"] for row in rows] == [
        row["residual"] for row in read_csv_rows("r8/results.csv")
    ]
    assert not any(row["psnr"] for row in rows)
    zero_filled, sparse = (float(row["residual"]) for row in read_csv_rows("r2/summary.csv"))
    assert sparse < 0.8 * zero_filled
    assert "l1_espirit has the highest held-out fit" in Path("r2/report.html").read_text("utf-8")
    assert "training covered" not in Path("r2/report.html").read_text("utf-8")
    assert "no clean image" in ddl("train", "method=lista", *data, "out=no").err
    assert (
        "keep one kind"
        in ddl(
            "train", *data, f"data.path=[raw,{raw_directory_factory(1, 'full')}]", "method=tv"
        ).err
    )


def test_fine_tunes_checkpoint_on_one_undersampled_slice(ddl, raw_directory_factory):
    data = ["task=mri", f"data.path={raw_directory_factory(2, subjects=1, slices=1)}"]
    result = ddl("train", "method=finetune", "trainer.max_steps=2", *data, "out=run")
    assert (result.status, "measured samples alone" in result.err) == (0, True)
    before, after = ddl_torch.load("mri-modl"), ddl_torch.load("run")
    assert after.settings == before.settings
    assert 0 < (after.denoiser.tail.weight - before.denoiser.tail.weight).abs().max() < 0.01


def test_multi_slice_dual_dictionary_outperforms_zero_filling(ddl, write_nifti):
    for subject in range(3):
        volume = resize(torch.from_numpy(generate_phantom(subject))[:, None], (48, 48))[:, 0]
        write_nifti(Path(f"scans/p{subject}.nii"), volume)
    data = ["task=mri", "task.slices=4", "task.coils=4", "data.path=scans", *COMMON_OVERRIDES]
    small_settings = [
        f"settings.dual_dl_mri.{s}" for s in ("atoms=48", "rounds=2", "prior_weight=0.4")
    ]
    methods = "methods=[zero_filled,dual_dl_mri]", "data.fit_megapixels=0.03"
    assert (
        ddl("compare", "folds=1", "seeds=1", *methods, *small_settings, *data, "out=run").status
        == 0
    )
    zero_filled, pairs = (float(row["psnr"]) for row in read_csv_rows("run/summary.csv"))
    assert pairs > zero_filled + 3
    ddl("simulate", "mri", "scans/p0.nii", "-o", "k.npy", "coils=4", "calibration=12")
    assert ddl("infer", "run/methods/dual_dl_mri", "k.npy", "-o", "x.npy").status == 0
    assert np.load("x.npy").shape == (6, 48, 48)


def test_ct_guided_mri_adds_mismatched_control_and_requires_guide(ddl, write_nifti):
    for subject in range(3):
        volume = resize(torch.from_numpy(generate_phantom(subject))[:2, None], (48, 48))[
            :, 0
        ].numpy()
        write_nifti(Path(f"scans/p{subject}/ct.nii"), 1100 * volume.clip(0) ** 0.3 - 1000)
        write_nifti(Path(f"scans/p{subject}/mr.nii"), 500 * simulate_mr_contrast(volume))
    data = [
        "task=mri_from_ct",
        "task.size=48",
        "data.path=scans",
        "data.fit_megapixels=0.02",
        *COMMON_OVERRIDES,
    ]
    assert (
        ddl(
            "compare",
            "folds=1",
            "seeds=1",
            "methods=[unet]",
            "trainer.max_steps=2",
            *data,
            "out=run",
        ).status
        == 0
    )
    assert [row["method"] for row in read_csv_rows("run/summary.csv")] == [
        "unet",
        "unet (wrong CT)",
    ]
    ddl("simulate", "mri_from_ct", "scans/p0/mr.nii", "-o", "k.npy", "size=48")
    command = ["infer", "run/methods/unet", "k.npy", "-o", "x.npy"]
    assert "--guide" in ddl(*command).err
    assert "subject's CT scan" in ddl(*command, "--guide", "scans/p0/mr.nii").err
    assert ddl(*command, "--guide", "scans/p0/ct.nii").status == 0
