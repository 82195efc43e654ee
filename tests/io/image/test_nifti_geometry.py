"""NIfTI outputs as two independent readers, SimpleITK and nibabel, see them."""

import tracemalloc
import warnings
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from ddl_torch.inference.infer import infer
from ddl_torch.io import create_blank_scan, read_scan, write_scan
from ddl_torch.messages import DataWarning
from ddl_torch.methods import load_model

ROTATION = Rotation.from_euler("xyz", (20, -35, 10), degrees=True).as_matrix()
OBLIQUE = nibabel.affines.from_matvec(ROTATION * (-0.5, 0.75, 3), (30, -9, 11))
AXIAL = nibabel.affines.from_matvec(np.diag([0.5, 0.75, 3]), (-90, -126, -72))
GRADIENT = np.array([7.0, -11.0, 13.0])


def copy_scan(source, output):
    scan = read_scan(source)
    return write_scan(output, scan, scan.slices(), description="")


def enlarge_scan(source, output):
    return infer(load_model("bicubic"), source, output, scale=2.4)


def get_itk_corners(path):
    image = SimpleITK.ReadImage(path)
    indices = np.array(list(np.ndindex(2, 2, 2))) * image.GetSize() - 0.5
    return [image.TransformContinuousIndexToPhysicalPoint(index) for index in indices.tolist()]


def save_nifti(path, *, sform=None, sform_code=0, qform=None, qform_code=0):
    image = nibabel.Nifti1Image(np.arange(315, dtype=np.int16).reshape(7, 9, 5), None)
    image.header.set_zooms((0.5, 0.75, 3))
    image.header.set_qform(qform, qform_code)
    image.header.set_sform(sform, sform_code)
    image.to_filename(path)
    return path


@pytest.mark.parametrize("convert", [copy_scan, enlarge_scan])
@pytest.mark.parametrize(
    "forms",
    [
        {"sform": AXIAL, "sform_code": 2},
        {"qform": OBLIQUE, "qform_code": 1},
        {"sform": OBLIQUE, "sform_code": 1, "qform": OBLIQUE, "qform_code": 1},
        {"sform": AXIAL, "sform_code": 4, "qform": OBLIQUE, "qform_code": 1},
        {"sform": AXIAL + 0.1 * np.eye(4, k=1), "sform_code": 4, "qform": OBLIQUE, "qform_code": 1},
    ],
)
def test_preserves_qform_sform_and_codes(tmp_path, forms, convert):
    source = save_nifti(tmp_path / "a.nii", **forms)
    convert(source, output := tmp_path / "b.nii")
    np.testing.assert_allclose(get_itk_corners(output), get_itk_corners(source), atol=1e-3)
    result = nibabel.load(output)
    for name in ("sform", "qform"):
        affine, code = getattr(result, f"get_{name}")(coded=True)
        assert code == forms.get(f"{name}_code", 0)
        if code:
            corner = nibabel.affines.apply_affine(affine, np.subtract(result.shape, 0.5))
            expected = nibabel.affines.apply_affine(forms[name], (6.5, 8.5, 4.5))
            np.testing.assert_allclose(corner, expected, atol=1e-3)


def test_unknown_orientation_stays_unknown_and_is_not_mirrored(tmp_path):
    copy_scan(source := save_nifti(tmp_path / "a.nii"), output := tmp_path / "b.nii")
    header = nibabel.load(output).header
    assert (header["sform_code"], header["qform_code"]) == (0, 0)
    np.testing.assert_allclose(get_itk_corners(output), get_itk_corners(source))
    scan = read_scan(output)
    assert (scan.spacing_known, scan.orientation_known, scan.position_known) == (True, False, False)


@pytest.mark.parametrize("name", ["b.nii", "b.tif", "b.png"])
def test_placeholder_spacing_stays_unknown_after_enlarging(tmp_path, volume, name):
    np.save(tmp_path / "a.npy", np.abs(volume[0]))
    enlarge_scan(tmp_path / "a.npy", tmp_path / name)
    scan = read_scan(tmp_path / name)
    assert not any((scan.spacing_known, scan.orientation_known, scan.position_known))


def test_unknown_position_is_not_written_as_scanner_coordinates(tmp_path, volume):
    header = replace(create_blank_scan(volume.shape, (3, 1, 2)), position_known=False)
    write_scan(tmp_path / "a.nii", header, volume, description="")
    assert nibabel.load(tmp_path / "a.nii").header.get_value_label("sform_code") == "aligned"
    scan = read_scan(tmp_path / "a.nii")
    assert (scan.orientation_known, scan.position_known) == (True, False)


def measure_gradient_error(path, points):
    """Sample the image at LPS `points` through ITK, and subtract the linear function there."""
    image = SimpleITK.ReadImage(path)
    return [image.EvaluateAtPhysicalPoint(p.tolist()) - (2000 + p @ GRADIENT) for p in points]


@pytest.mark.parametrize("convert", [copy_scan, enlarge_scan])
@pytest.mark.parametrize(
    ("rotation", "tilt", "heights", "expected_messages"),
    [
        (np.eye(3), 0, [0, 2, 4, 6, 8], []),
        (ROTATION, 0, [0, 2, 4, 6, 8], []),
        (ROTATION, 0.33, [0, 2, 4, 6, 8], ["tilted slices are shifted"]),
        (np.eye(3), 0, [0, 1, 2, 5, 8], ["interpolated linearly to 9"]),
        (ROTATION, -0.33, [0, 1.3, 2.6, 5, 8], ["tilted slices are shifted", "interpolated"]),
    ],
)
def test_itk_positions_match_dicom_source(
    tmp_path, save_dicom, rotation, tilt, heights, expected_messages, convert
):
    row_direction, column_direction, normal = rotation.round(6).T
    rows, columns = np.indices((23, 19))[..., None]
    points = []
    for index, height in enumerate(heights):
        corner = ((5, -7, 3) + height * (normal + tilt * column_direction)).round(5)
        positions = corner + 0.5 * rows * column_direction + 0.75 * columns * row_direction
        tags = {"Modality": "MR", "ImagePositionPatient": corner.tolist()}
        tags["ImageOrientationPatient"] = [*row_direction.tolist(), *column_direction.tolist()]
        pixels = np.rint(2000 + positions @ GRADIENT).astype(np.int16)
        save_dicom(tmp_path / "series" / f"{index}.dcm", pixels, **tags)
        points += [positions[8, 5], positions[14, 12]]
    with warnings.catch_warnings(action="ignore", category=DataWarning):  # about uneven steps
        messages = convert(tmp_path / "series", tmp_path / "a.nii")
    # An error of 1 is a displacement of about 0.1 mm.
    assert np.abs(measure_gradient_error(tmp_path / "a.nii", points)).max() < 1
    resampled = "".join(message for message in messages if "resampled" in message)
    assert bool(resampled) == bool(expected_messages)
    assert all(text in resampled for text in expected_messages)


def test_sheared_nifti_without_a_qform_is_resampled_for_itk(tmp_path):
    affine = AXIAL.copy()
    affine[1, 2], affine[:3, 3] = 1.1, 0
    positions = nibabel.affines.apply_affine(affine, np.indices((19, 23, 5)).T) * (-1, -1, 1)
    nibabel.Nifti1Image((2000 + positions @ GRADIENT).T, affine).to_filename(tmp_path / "a.nii")
    copy_scan(tmp_path / "a.nii", tmp_path / "b.nii")
    assert np.abs(measure_gradient_error(tmp_path / "b.nii", positions[:, 11, 9])).max() < 0.01


def test_resampling_streams_and_keeps_volumes_separate(tmp_path):
    header = replace(create_blank_scan((200, 127, 129), (2, 1, 1), units="HU"), volumes=2)  # 13 MB
    offsets = np.zeros((200, 3))
    offsets[50:100, 2] = 2  # one missing slice
    offsets[:100, 1] = np.linspace(0, 10.5, 100)
    header = replace(header, offsets=offsets)
    write_scan(tmp_path / "warm.nii", header, np.zeros(header.shape), description="")  # imports
    slices = (np.full((127, 129), 100.0 * (index // 100)) for index in range(200))
    tracemalloc.start()
    write_scan(tmp_path / "a.nii", header, slices, description="")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2e6
    values = nibabel.load(tmp_path / "a.nii").get_fdata()
    assert values.shape == (129, 137, 101, 2)
    np.testing.assert_array_equal(values[60, 60], np.tile([0, 100], (101, 1)))
    assert values[60, -1, 0, 0] == -1000


def test_real_tilted_head_matches_source_slice_positions(tmp_path, real_data):
    directory = real_data / "dicom" / "ge_head_tilt"
    copy_scan(directory, tmp_path / "a.nii")
    result = SimpleITK.ReadImage(tmp_path / "a.nii")
    for path in sorted(directory.glob("*.dcm"))[2::6]:
        source = SimpleITK.ReadImage(path)
        sampled = SimpleITK.Resample(result, source)
        pair = [SimpleITK.GetArrayFromImage(x).clip(-1000).ravel() for x in (source, sampled)]
        assert np.corrcoef(pair)[0, 1] > 0.98
