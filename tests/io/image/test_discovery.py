import shutil
import subprocess
import sys

import numpy as np
import pytest

from ddl_torch.errors import InputError
from ddl_torch.io import create_blank_scan, detect_input_kind, find_scans, read_scan, write_scan

SUFFIXES = [".nii", ".nii.gz", ".npy", ".png", ".tif"]


@pytest.mark.parametrize("function", [find_scans, read_scan, detect_input_kind])
def test_rejects_missing_path(tmp_path, function):
    with pytest.raises(InputError, match="nowhere does not exist"):
        function(tmp_path / "nowhere")


def test_directory_without_images_reports_cause(tmp_path):
    with pytest.raises(InputError, match="empty"):
        find_scans(tmp_path)
    np.save(tmp_path / "k.npy", np.ones((5, 7), complex))
    with pytest.raises(InputError, match="k-space"):
        find_scans(tmp_path)


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".dcm", ".jpg", ".zip"])
@pytest.mark.parametrize("content", [b"", b"not an image\n" * 50])
def test_invalid_file_among_valid_files_gives_one_line_error(series, suffix, content):
    (series / f"bad{suffix}").write_bytes(content)
    with pytest.raises(InputError, match=rf"\A.*bad{suffix} cannot be read.*\Z"):
        find_scans(series)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_rejects_truncated_file(tmp_path, suffix):
    noise = np.random.default_rng(0).random((1 if suffix == ".png" else 3, 33, 31))
    path = tmp_path / f"a{suffix}"
    write_scan(path, create_blank_scan(noise.shape, (1, 1, 1)), noise, description="")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"a{suffix} cannot be read"):
        list(read_scan(path).slices())


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_every_format_is_read_inside_a_zip(tmp_path, volume, suffix):
    header = create_blank_scan((1, 5, 7), (1, 1, 1))
    write_scan(tmp_path / "in" / f"a{suffix}", header, volume[:1], description="")
    scan = read_scan(shutil.make_archive(tmp_path / "z", "zip", tmp_path / "in"))
    np.testing.assert_array_equal(list(scan.slices()), volume[:1])


@pytest.mark.parametrize("order", ["C", "F"])
def test_npy_is_slice_y_x_in_either_memory_order(tmp_path, volume, order):
    np.save(tmp_path / "a.npy", volume.astype(">f8", order=order))
    np.testing.assert_array_equal(list(read_scan(tmp_path / "a.npy").slices()), volume)


@pytest.mark.parametrize("channels", [1, 3])
def test_rejects_channels_last_npy(tmp_path, channels):
    np.save(tmp_path / "a.npy", np.zeros((45, 38, channels)))
    with pytest.raises(InputError, match="channels or slices last"):
        read_scan(tmp_path / "a.npy")


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300])
def test_non_finite_error_names_file(tmp_path, value):
    np.save(tmp_path / "a.npy", np.full((5, 7), value))
    with pytest.raises(InputError, match=r"a\.npy holds NaN"):
        list(read_scan(tmp_path / "a.npy").slices())


@pytest.mark.parametrize("function", [read_scan, detect_input_kind])
def test_rejects_pickled_arrays(tmp_path, function):
    np.save(tmp_path / "a.npy", np.full((5, 7), None))
    with pytest.raises(InputError, match="object"):
        function(tmp_path / "a.npy")


def test_symlink_cycle_yields_no_duplicates(series):
    (series / "again").symlink_to(series)
    discovery = find_scans(series)
    assert (len(discovery.scans), discovery.skipped) == (1, [])


def test_input_kind_follows_suffix_and_dtype(tmp_path):
    np.save(tmp_path / "real.npy", np.ones((5, 7)))
    np.save(tmp_path / "complex.npy", np.ones((5, 7), complex))
    (tmp_path / "a.npz").touch()
    (tmp_path / "a.cfl").touch()
    kinds = [
        detect_input_kind(tmp_path / name)
        for name in ("", "real.npy", "complex.npy", "a.cfl", "a.npz")
    ]
    assert kinds == ["image", "image", "kspace", "kspace", "sinogram"]


def test_reading_an_array_imports_no_other_library(tmp_path, volume):
    np.save(tmp_path / "a.npy", volume)
    code = "import sys, ddl_torch.io as io; io.read_scan(sys.argv[1]); print(*sys.modules)"
    loaded_modules = subprocess.check_output(
        [sys.executable, "-c", code, tmp_path], text=True
    ).split()
    assert not {"torch", "pydicom", "nibabel", "PIL", "tifffile"} & set(loaded_modules)
