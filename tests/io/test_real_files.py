import nibabel
import numpy as np
import pydicom
import pytest

from ddl_torch.errors import InputError
from ddl_torch.io import find_scans, open_kspace, read_scan, write_scan


def test_every_nifti_matches_nibabel(real_data):
    paths = sorted(real_data.rglob("*.nii.gz"))
    assert paths
    for path in paths:
        scan, image = read_scan(path), nibabel.load(path)
        np.testing.assert_allclose(scan.affine, image.affine, atol=1e-6)
        assert scan.shape == image.shape[::-1]
        np.testing.assert_allclose(next(scan.slices()), image.dataobj[:, :, 0].T, rtol=1e-6)


@pytest.mark.parametrize(
    ("first_name", "second_name"), [("CT1_JPLL", "CT1_J2KR"), ("CT2_JLSL", "CT2_RLE")]
)
def test_lossless_encodings_of_one_slice_agree(real_data, first_name, second_name):
    scans = [
        read_scan(real_data / f"dicom/awkward/wg04_{name}.dcm")
        for name in (first_name, second_name)
    ]
    np.testing.assert_array_equal(*(next(scan.slices()) for scan in scans))


@pytest.mark.parametrize(
    ("offset", "content"),
    [(105_000, b"\xff\xd9"), (105_000, bytes(4096)), (6, b"\xff"), (16, b"\0")],
    ids=["end marker", "zeros", "precision", "huffman table"],
)
def test_rejects_corrupt_lossless_jpeg(real_data, tmp_path, offset, content):
    data = bytearray((real_data / "dicom/awkward/wg04_CT1_JPLL.dcm").read_bytes())
    start = data.index(b"\xff\xd8\xff") + offset
    data[start : start + len(content)] = content
    (tmp_path / "a.dcm").write_bytes(data)
    with pytest.raises(InputError, match=r"a\.dcm cannot be read"):
        list(read_scan(tmp_path).slices())


def test_edge_case_dicom_files_round_trip_as_hu_without_padding(real_data, tmp_path):
    discovery = find_scans(real_data / "dicom/awkward")
    assert (len(discovery.scans), [reason for _, reason in discovery.skipped]) == (
        7,
        ["a DICOM scout"],
    )
    for number, scan in enumerate(discovery.scans):
        values = np.stack(list(scan.slices()))
        assert scan.units == "HU"
        assert -1500 < values.min() <= -1000
        write_scan(tmp_path / f"{number}", scan, values, description="copy")
        image = pydicom.dcmread(tmp_path / f"{number}" / "00001.dcm")
        np.testing.assert_array_equal(image.pixel_array, values[0])
        assert ("LossyImageCompression" in image) == ("J2KI" in scan.path.name)


def test_tilted_head_reports_tilt_uneven_steps_and_padding(real_data):
    scan = read_scan(real_data / "dicom/ge_head_tilt")
    assert scan.shape == (28, 512, 512)
    assert all(word in " ".join(scan.notes) for word in ("18.5°", "uneven", "padding"))
    assert next(scan.slices())[0, 0] == -1000


@pytest.mark.parametrize(
    ("name", "slice_count", "step"),
    [("catphan_dicom", 64, 2.5), ("pancreas_001_cb07_dicom", 134, 3)],
)
def test_zipped_cone_beam_scans_are_one_series(real_data, name, slice_count, step):
    scan = read_scan(real_data / f"cbct/{name}.zip")
    assert (scan.shape, scan.spacing_mm[0]) == ((slice_count, 512, 512), pytest.approx(step))
    assert min(plane.min() for plane in scan.slices()) == -1000


def test_measured_kspace_peaks_at_its_centre(real_data):
    ((kspace, _),) = open_kspace(real_data / "kspace/espirit_brain8/full.cfl").slices()
    assert kspace.shape == (8, 230, 180)
    peak = np.unravel_index(np.abs(kspace).sum(0).argmax(), (230, 180))
    assert peak == pytest.approx((115, 90), abs=2)
