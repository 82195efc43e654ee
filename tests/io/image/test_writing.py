import errno

import numpy as np
import pytest
import tifffile

from ddl_torch.errors import InputError
from ddl_torch.io import check_output, create_blank_scan, read_scan, write_atomically, write_scan

HEADER = create_blank_scan((3, 5, 7), (2, 0.5, 0.75), modality="CT", units="HU")


@pytest.mark.parametrize("suffix", ["", ".nii", ".nii.gz", ".tif", ".TIFF", ".png"])
def test_values_units_and_spacing_round_trip(tmp_path, volume, suffix):
    volume = volume[:1] if suffix == ".png" else volume
    header = create_blank_scan(volume.shape, (2, 0.5, 0.75), modality="CT", units="HU")
    write_scan(tmp_path / f"a{suffix}", header, iter(volume), description="größer")
    scan = read_scan(tmp_path / f"a{suffix}")
    assert (scan.spacing_mm, scan.modality, scan.units) == ((2, 0.5, 0.75), "CT", "HU")
    np.testing.assert_array_equal(list(scan.slices()), volume)


def test_complex_stays_complex_in_arrays_and_is_magnitude_elsewhere(tmp_path, volume):
    values = (volume * (3 + 4j)).astype(np.complex64)
    for name in ("a.npy", "a.cfl", "a.tif"):
        write_scan(tmp_path / name, HEADER, values, description="")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), values, strict=True)
    np.testing.assert_allclose(tifffile.imread(tmp_path / "a.tif"), 5 * np.abs(volume), rtol=1e-6)
    assert (tmp_path / "a.hdr").read_text() == f"# Dimensions\n5 7 {'1 ' * 11}3 1 1\n"
    column_major = np.fromfile(tmp_path / "a.cfl", np.complex64).reshape(5, 7, 3, order="F")
    np.testing.assert_array_equal(column_major, values.transpose(1, 2, 0))


def test_single_slice_npy_is_2d_and_replaces_existing_file(tmp_path, volume):
    (tmp_path / "a.npy").write_text("older")
    write_scan(
        tmp_path / "a.npy", create_blank_scan((1, 5, 7), (1, 1, 1)), volume[:1], description=""
    )
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), np.float32(volume[0]), strict=True)


@pytest.mark.parametrize("suffix", ["", ".nii.gz", ".npy", ".tif", ".cfl"])
def test_interruption_removes_created_parent_directories(tmp_path, volume, suffix):
    def generate_slices():
        yield from volume[:2]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_scan(tmp_path / "x" / "y" / f"a{suffix}", HEADER, generate_slices(), description="")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("suffix", [".nii", ".tif"])
@pytest.mark.parametrize(
    "slices",
    [np.ones((2, 5, 7)), np.ones((4, 5, 7)), np.ones((3, 7, 5)), np.full((3, 5, 7), np.nan)],
)
def test_invalid_slices_preserve_existing_file(tmp_path, slices, suffix):
    (tmp_path / f"a{suffix}").write_text("older")
    with pytest.raises(ValueError, match="slice"):
        write_scan(tmp_path / f"a{suffix}", HEADER, slices, description="")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.jpg", "unknown ending"),
        ("a.png", r"3 slices; use \.nii\.gz"),
        ("full", "not an empty directory"),
        ("in.npy", "is the input"),
        ("link.npy", "is the input"),
        ("in.npy/a.nii", "is a file"),
    ],
)
def test_rejects_invalid_destination_before_writing(tmp_path, volume, name, message):
    np.save(tmp_path / "in.npy", volume)
    (tmp_path / "link.npy").symlink_to(tmp_path / "in.npy")
    (tmp_path / "full" / "thing").mkdir(parents=True)
    with pytest.raises(InputError, match=message):
        check_output(tmp_path / name, read_scan(tmp_path / "in.npy"))


@pytest.mark.parametrize(("name", "columns"), [("dicom", 65536), ("a.png", 1_000_001)])
def test_rejects_side_above_format_limit_before_writing(tmp_path, name, columns):
    with pytest.raises(InputError, match=f"cannot hold {columns} rows or columns"):
        check_output(tmp_path / name, create_blank_scan((1, 2, columns), (1, 1, 1)))


def test_writes_dicom_to_empty_directory_with_dot_in_name(tmp_path, volume):
    (tmp_path / "x1.5").mkdir()
    write_scan(tmp_path / "x1.5", HEADER, volume, description="")
    assert len(list((tmp_path / "x1.5").glob("*.dcm"))) == 3


def test_full_disk_error_names_output(tmp_path):
    def write_to_full_disk():
        with write_atomically(tmp_path / "a.nii.gz") as temporary:
            assert temporary.name.endswith(".nii.gz")
            temporary.write_text("half")
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(InputError, match=r"a\.nii\.gz cannot be written \(No space"):
        write_to_full_disk()
    assert list(tmp_path.iterdir()) == []
