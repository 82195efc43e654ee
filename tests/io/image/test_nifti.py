import tracemalloc

import nibabel
import numpy as np
import pytest

from ddl_torch.errors import InputError
from ddl_torch.io import create_blank_scan, read_scan, write_scan

SAGITTAL = np.array([[0, 0, 3, 5], [-0.5, 0, 0, 6], [0, 0.75, 0, -7], [0, 0, 0, 1]])


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_scaled_big_endian_data_with_a_trailing_axis_match_nibabel(
    tmp_path, volume, image_class, name
):
    image = image_class(
        volume.T[..., None] / 7, SAGITTAL, image_class.header_class(endianness=">"), dtype="i2"
    )
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"moves the data"))
    image.to_filename(tmp_path / name)
    scan = read_scan(tmp_path / name)
    assert (scan.shape, scan.spacing_mm, scan.units) == ((3, 5, 7), (3, 0.75, 0.5), None)
    expected = nibabel.load(tmp_path / name).get_fdata()[..., 0].T
    np.testing.assert_allclose(list(scan.slices()), expected, rtol=1e-6)


def test_resizing_keeps_volume_centre(tmp_path, volume):
    nibabel.Nifti1Image(volume.T, SAGITTAL).to_filename(tmp_path / "a.nii")
    header = read_scan(tmp_path / "a.nii").resize_grid(12, 21)
    write_scan(tmp_path / "b.nii", header, np.zeros((3, 12, 21)), description="")
    image = nibabel.load(tmp_path / "b.nii")
    for affine in (image.get_sform(), image.get_qform()):
        np.testing.assert_allclose(affine @ [10, 5.5, 1, 1], SAGITTAL @ [3, 2, 1, 1], atol=1e-5)
    assert image.header.get_zooms() == pytest.approx((0.5 / 3, 0.75 / 2.4, 3))


def test_converts_microns_to_millimetres(tmp_path, volume):
    image = nibabel.Nifti1Image(volume[0].T, np.diag([20, 30, 40, 1]))
    image.header.set_xyzt_units("micron")
    image.to_filename(tmp_path / "a.nii")
    assert read_scan(tmp_path / "a.nii").spacing_mm == pytest.approx((0.04, 0.03, 0.02))


@pytest.mark.parametrize("outer_shape", [(2,), (1, 3), (2, 3)])
def test_axes_after_the_third_are_volumes(tmp_path, outer_shape):
    values = np.random.default_rng(0).random((7, 5, 3, *outer_shape), np.float32)
    nibabel.Nifti1Image(values, SAGITTAL).to_filename(tmp_path / "a.nii")
    scan = read_scan(tmp_path / "a.nii")
    assert (scan.volumes, scan.slices_per_volume) == (np.prod(outer_shape), 3)
    np.testing.assert_array_equal(list(scan.slices()), values.T.reshape(-1, 5, 7))
    np.testing.assert_array_equal(scan.positions[-3:, 0], [-5, -8, -11])


def test_axis_beyond_16_bits_is_written_as_nifti_2(tmp_path):
    values = np.arange(80000, dtype=np.float32).reshape(1, 2, 40000)
    write_scan(
        tmp_path / "a.nii", create_blank_scan(values.shape, (1, 1, 1)), values, description=""
    )
    np.testing.assert_array_equal(nibabel.load(tmp_path / "a.nii").get_fdata().T, values)


def test_rejects_wrong_gzip_checksum(tmp_path):
    noise = np.random.default_rng(0).random((65, 63, 9))
    nibabel.Nifti1Image(noise, np.eye(4)).to_filename(tmp_path / "a.nii.gz")
    data = bytearray((tmp_path / "a.nii.gz").read_bytes())
    data[-6] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(data)
    with pytest.raises(InputError, match="CRC"):
        list(read_scan(tmp_path / "a.nii.gz").slices())


def test_copying_volume_has_bounded_peak_memory(tmp_path):
    header = create_blank_scan((300, 127, 129), (1, 1, 1))  # 20 MB
    write_scan(tmp_path / "a.nii.gz", header, [np.ones((127, 129))] * 300, description="")
    scan = read_scan(tmp_path / "a.nii.gz")
    tracemalloc.start()
    write_scan(tmp_path / "b.nii.gz", scan, scan.slices(), description="")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2e6
