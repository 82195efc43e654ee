import h5py
import numpy as np
import pytest
import scipy.io

from ddl_torch.io import SinogramOptions, detect_input_kind, read_projections
from ddl_torch.io.arrays.containers import open_arrays, select_array


def write_flats(path, flats):
    with h5py.File(path, "w") as file:
        file["exchange/data"], file["exchange/data_white"] = flats[:3] / 2, flats
        file["exchange/data_dark"] = np.full_like(flats[:1], 100)
    return path


def test_photon_estimate_is_invariant_to_gain_and_drift(tmp_path):
    generator = np.random.default_rng(0)
    drift, gain = np.linspace(0.95, 1.05, 6)[:, None, None], generator.uniform(2, 4, (5, 401))
    flats = 100 + gain * generator.poisson(8000 * drift, (6, 5, 401))
    estimated_photons = read_projections(write_flats(tmp_path / "a.h5", flats)).settings.photons
    assert estimated_photons == pytest.approx(8000, rel=0.07)
    for degenerate_flats in (flats[:3], flats[[0] * 6]):
        assert (
            read_projections(write_flats(tmp_path / "b.h5", degenerate_flats)).settings.photons
            is None
        )


def test_reads_large_file_in_blocks(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        data = file.create_dataset("exchange/data", (900, 2000, 1000), "u1", chunks=(900, 1, 1000))
        data[:, :2] = np.ones((900, 2, 1000), "u1") * np.uint8([[1], [2]])
    scan = read_projections(tmp_path / "a.h5")
    first_block = next(scan.blocks())
    assert scan.shape == (2000, 900, 1000)
    assert first_block.nbytes < 2**28
    assert first_block[:3, 5, 7].tolist() == [1, 2, 0]


def test_reads_strided_rows_of_chunked_file(tmp_path):
    values = np.arange(5 * 8 * 7, dtype=np.float32).reshape(5, 8, 7)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("exchange/data", data=values, chunks=(5, 2, 7), compression="gzip")
    options = SinogramOptions(rows=slice(1, None, 3), flats="none")
    (block,) = read_projections(tmp_path / "a.h5", options).blocks()
    np.testing.assert_array_equal(block, values[:, 1::3].swapaxes(0, 1))


def test_reads_complex_matlab_arrays_as_kspace(tmp_path):
    values = np.arange(24).reshape(2, 3, 4) * (1 + 2j)
    scipy.io.savemat(tmp_path / "v5.mat", {"raw": values, "mask": np.ones((2, 3))})
    with h5py.File(tmp_path / "v73.mat", "w", userblock_size=512) as file:
        file["raw"] = np.ascontiguousarray(values.T).view([("real", "f8"), ("imag", "f8")])
        file["raw"].attrs["MATLAB_class"] = b"double"
    for path in (tmp_path / "v5.mat", tmp_path / "v73.mat"):
        assert detect_input_kind(path) == "kspace"
        raw = select_array(path, open_arrays(path), "raw")
        np.testing.assert_array_equal(raw.read(slice(1, 2), slice(0, 2)), values[1:, :2])
    assert detect_input_kind(tmp_path / "v5.mat", key="mask") == "sinogram"


def test_detects_real_matlab_and_ismrmrd_files_as_kspace(real_data):
    raw = real_data / "kspace/chiew_brain16/raw_data.mat"
    assert select_array(raw, open_arrays(raw), None).shape == (96, 96, 1, 16)
    mri_paths = [
        path for suffix in ("mat", "h5") for path in real_data.glob(f"kspace/*/*.{suffix}")
    ]
    assert {detect_input_kind(path) for path in mri_paths} == {"kspace"}
