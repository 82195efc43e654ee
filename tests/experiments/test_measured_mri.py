"""Measured k-space, against BART and against the full scans."""

import shutil
import subprocess

import h5py
import numpy as np
import pytest
import scipy.io
import torch

import ddl_torch
from ddl_torch.errors import InputError
from ddl_torch.inference.infer import infer
from ddl_torch.inference.mri.options import KspaceOptions
from ddl_torch.io import open_kspace, write_kspace
from ddl_torch.io.arrays import cfl
from ddl_torch.io.mri.spikes import SpikeFilter
from ddl_torch.messages import DataWarning, WarningMessage
from ddl_torch.operators import centred_ifft
from ddl_torch.tasks import MriMeasurement

BRAIN_SCAN, ALIASED_SCAN = "espirit_brain8/full.cfl", "lustig_alias8/brain_alias_8ch.mat"


@pytest.fixture
def read_full_kspace(real_data):
    def read_kspace(name):
        ((kspace, _),) = open_kspace(real_data / "kspace" / name).slices()
        return kspace

    return read_kspace


def compute_rss_image(kspace):
    return np.linalg.norm(centred_ifft(torch.from_numpy(kspace)), axis=0)


def compute_undersampled_psnr(model, full_kspace, directory, **options):
    """Keep every 4th and 24 central lines; score above 10% of the peak, least-squares scaled."""
    lines = np.arange(full_kspace.shape[-1]) - full_kspace.shape[-1] // 2
    np.save(directory / "k.npy", full_kspace * ((lines % 4 == 0) | (abs(lines + 0.5) < 12)))
    infer(
        ddl_torch.load(model),
        directory / "k.npy",
        directory / "x.npy",
        kspace=KspaceOptions(**options),
    )
    reference = compute_rss_image(full_kspace)
    head_mask = reference > 0.1 * reference.max()
    image, truth = np.load(directory / "x.npy")[head_mask], reference[head_mask]
    error = image * (image @ truth) / (image @ image) - truth
    return 20 * np.log10(reference.max() / np.sqrt(np.mean(error**2)))


@pytest.mark.parametrize(
    ("name", "min_gain_db"), [("l1_espirit", 0), ("mri-lista", 1.5), ("mri-modl", 1.5)]
)
def test_defaults_outperform_bart_l1_wavelet(read_full_kspace, tmp_path, name, min_gain_db):
    """BART 0.8 at its best weight reaches 34.4 dB on this scan, mask and measure."""
    assert (
        compute_undersampled_psnr(name, read_full_kspace(BRAIN_SCAN), tmp_path) > 34.4 + min_gain_db
    )


def test_second_map_set_resolves_aliasing(read_full_kspace, tmp_path):
    single_set_psnr = compute_undersampled_psnr(
        "l1_espirit", read_full_kspace(ALIASED_SCAN), tmp_path, sets=1
    )
    assert compute_undersampled_psnr("l1_espirit", read_full_kspace(ALIASED_SCAN), tmp_path) > max(
        34, single_set_psnr + 5
    )


@pytest.mark.skipif(not shutil.which("bart"), reason="needs BART")
def test_espirit_agrees_with_bart_up_to_phase(read_full_kspace, tmp_path):
    full_kspace = read_full_kspace(BRAIN_SCAN)
    write_kspace(tmp_path / "k.cfl", (1, *full_kspace.shape), [full_kspace])
    subprocess.run(
        ["bart", "ecalib", "-m1", "k", "m"], cwd=tmp_path, check=True, capture_output=True
    )
    bart_maps = cfl.open_cfl_pair(tmp_path / "m.cfl").read().squeeze().transpose(2, 0, 1)
    maps = (
        MriMeasurement.from_kspace(torch.from_numpy(full_kspace)[None]).operator.maps[0, 0].numpy()
    )
    overlap = np.abs((maps.conj() * bart_maps).sum(0))[
        compute_rss_image(full_kspace) > 0.1 * compute_rss_image(full_kspace).max()
    ]
    assert np.percentile(overlap, 1) > 0.999


@pytest.mark.parametrize(
    "name",
    [
        "chiew_brain16/raw_data.mat",
        "iraki_prescan16/preScanRefData.npy",
        "larson_sag1/se_t1_sag_data.mat",
        "twix_phantom2/gre.dat",
    ],
)
@pytest.mark.filterwarnings("ignore:.*but training covered")
def test_fully_sampled_scan_is_preserved(real_data, read_full_kspace, tmp_path, name):
    infer(ddl_torch.load("mri-modl"), real_data / "kspace" / name, tmp_path / "x.npy")
    reference = compute_rss_image(read_full_kspace(name))
    object_mask = reference > 0.2 * reference.max()
    error = (np.load(tmp_path / "x.npy") - reference)[object_mask]
    assert np.linalg.norm(error) < 0.02 * np.linalg.norm(reference[object_mask])


def load_stored_samples(path):
    """Return the samples of an array file, by a reader other than ours."""
    if path.suffix != ".mat":
        return np.load(path) if path.suffix == ".npy" else np.fromfile(path, "<c8")
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            pairs = max(file.values(), key=lambda dataset: dataset.size)[()]
        return pairs["real"] + 1j * pairs["imag"]
    return max(filter(np.iscomplexobj, scipy.io.loadmat(path).values()), key=np.size)


@pytest.mark.parametrize(
    "name",
    [
        "kspace/chiew_brain16/raw_data.mat",
        f"kspace/{BRAIN_SCAN}",
        "kspace/graz_t2_brain4/t2brainRawdata.mat",
        "kspace/iraki_prescan16/preScanRefData.npy",
        "kspace/ismrmrd_phantom14/meas_MID00349_FID09273_SNR_R3.h5",
        "kspace/larson_sag1/se_t1_sag_data.mat",
        f"kspace/{ALIASED_SCAN}",
        "kspace/sigpy_brain8_poisson/cartesian_ksp.npy",
        "kspace/twix_phantom2/gre.dat",
        "measured/mri/larson_knee1.mat",
    ],
)
def test_spike_filter_preserves_clean_scan_without_warning(real_data, tmp_path, name):
    path = real_data / name
    scan = open_kspace(path)
    ((kspace, _),), ((filtered, _),) = scan.slices(), SpikeFilter(scan).slices()
    np.testing.assert_array_equal(filtered, kspace)
    if path.suffix not in (".h5", ".dat"):
        stored = load_stored_samples(path).astype(np.complex64)
        np.testing.assert_array_equal(np.sort(kspace.real, None), np.sort(stored.real, None))
    messages = infer(ddl_torch.load("sense"), path, tmp_path / "x.npy")
    assert not [message for message in messages if isinstance(message, WarningMessage)]


def test_spike_in_calibration_lines_is_removed(read_full_kspace, tmp_path):
    lines = np.arange(64) - 32
    kspace = read_full_kspace("iraki_prescan16/preScanRefData.npy") * (
        (lines % 3 == 0) | (abs(lines) < 8)
    )
    np.save(tmp_path / "k.npy", kspace)
    infer(ddl_torch.load("tv"), tmp_path / "k.npy", tmp_path / "expected.npy")
    kspace[:, 37, 29] += 1.5 * abs(kspace).max()
    np.save(tmp_path / "k.npy", kspace)
    with pytest.warns(DataWarning, match="spikes"):
        infer(ddl_torch.load("tv"), tmp_path / "k.npy", tmp_path / "x.npy")
    expected = np.load(tmp_path / "expected.npy")
    assert np.linalg.norm(np.load(tmp_path / "x.npy") - expected) < 0.01 * np.linalg.norm(expected)


def test_rejects_radial_trajectory(real_data):
    with pytest.raises(InputError, match="radial"):
        open_kspace(real_data / "measured/mri/rrsg_brain_radial12.h5")
