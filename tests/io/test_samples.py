"""The sample files of pydicom and nibabel: each is read as other programs read it, or refused."""

import gzip
import shutil
import subprocess
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.pixels import apply_color_lut, apply_modality_lut

from ddl_torch.errors import InputError
from ddl_torch.io import find_scans, read_scan

PYDICOM_DATA, NIBABEL_ROOT = Path(pydicom.__file__).parent / "data", Path(nibabel.__file__).parent
UNSUPPORTED_PATTERNS = ("*.mnc", "*.PAR", "*.REC", "*.HEAD", "*.BRIK*", "*.mgz", "*.v", "*.hdr")
SAMPLES = [
    *PYDICOM_DATA.glob("*_files/*.dcm"),
    *(
        path
        for kind in ("*.dcm*", "*.nii*", *UNSUPPORTED_PATTERNS)
        for path in NIBABEL_ROOT.glob(f"**/data/{kind}")
    ),
]
# pydicom decodes the other transfer syntaxes itself or with Pillow.
DCMTK_DECODERS = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), "dcmdjpeg"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "dcmdjpls"),
}
# File name patterns by their expected error. Every other file must be read.
PATTERNS_BY_ERROR = {
    "packed file; unpack it": ("*.dcm.gz", "*.BRIK.gz"),
    "not read; convert it": UNSUPPORTED_PATTERNS,
    "not that of an image": ("*.dconn.nii",),
    "holds NaN": ("resampled_anat_moved.nii",),
    "and a compressed frame": ("JPEG2000-embedded-sequence-delimiter.dcm",),
    "less than expected": ("MR_truncated.dcm",),
    "no pixel data": ("csa_slice_norm.dcm", "chrJapMulti*", "chrKoreanMulti.dcm"),
    "dose, segmentation": ("rtdose*", "badVR.dcm", "liver*"),
    "without an image": (
        "rtplan*",
        "rtstruct*",
        "reportsi*",
        "test-SR*",
        "waveform*",
        "*LitEndNoMeta*",
    ),
    "no DICOM header": ("no_meta.dcm", "*BigEndNoMeta.dcm"),
    "header is incomplete": (
        *("chrSQ*", "UN_sequence.dcm", "*priv_SQ.dcm", "empty_charset_LEI.dcm"),
        *("meta_missing_tsyntax.dcm", "no_meta_group_length.dcm"),
    ),
}


def decode_with_peer(path, request):
    """Return the stored values from a decoder other than imagecodecs, and their header."""
    dataset = pydicom.dcmread(path)
    syntax = dataset.file_meta.TransferSyntaxUID
    if path.name == "GDCMJ2K_TextGBR.dcm":  # which Pillow cannot decode
        sitk = request.getfixturevalue("sitk")
        return sitk.GetArrayFromImage(sitk.ReadImage(path))[0], dataset
    if program := DCMTK_DECODERS.get(syntax):
        program = request.getfixturevalue("find_dcmtk_tool")(program)
        output = request.getfixturevalue("tmp_path") / "plain.dcm"
        subprocess.run([program, path, output], check=True, capture_output=True)
        dataset = pydicom.dcmread(output)
    return dataset.pixel_array, dataset


def read_reference_voxels(path, request):
    values, dataset = decode_with_peer(path, request)
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(values, dataset)
        values = colours * (255 / np.iinfo(colours.dtype).max)
    if dataset.PhotometricInterpretation.startswith("MONOCHROME"):
        return apply_modality_lut(values, dataset), dataset
    return values @ [0.299, 0.587, 0.114], dataset


def assert_matches_dicom(expected, dataset, scan):
    values = np.stack(list(scan.slices()))
    expected = expected.reshape(values.shape)
    tissue = expected > -1500  # padding becomes air
    np.testing.assert_allclose(values[tissue], expected[tissue], rtol=1e-6)
    if dataset.get("PixelSpacing"):
        np.testing.assert_allclose(scan.spacing_mm[1:], np.array(dataset.PixelSpacing, float))
    if dataset.get("ImagePositionPatient"):
        np.testing.assert_allclose(scan.origin, np.array(dataset.ImagePositionPatient, float))
        in_plane_directions = scan.directions[:, :0:-1].T.ravel()
        cosines = np.array(dataset.ImageOrientationPatient, float)
        np.testing.assert_allclose(in_plane_directions, cosines, atol=1e-4)


def assert_same_volume(scan, image):
    """Compare values and affines, regardless of the order and direction of the axes."""
    values = np.stack(list(scan.slices())).reshape(scan.volumes, -1, *scan.shape[1:]).T
    actual = nibabel.Nifti1Image(values if scan.volumes > 1 else values[..., 0], scan.affine)
    actual, expected = map(nibabel.as_closest_canonical, (actual, image))
    np.testing.assert_allclose(actual.affine, expected.affine, atol=2e-3)
    np.testing.assert_allclose(actual.get_fdata(), expected.get_fdata(), rtol=1e-6)


@pytest.mark.parametrize("path", sorted(SAMPLES), ids=lambda path: path.name)
def test_sample_matches_peer_or_is_rejected_with_cause(path, request):
    cause = next((c for c, names in PATTERNS_BY_ERROR.items() if any(map(path.match, names))), None)
    if cause:
        with pytest.raises(InputError, match=cause) as error_info:
            list(read_scan(path).slices())
        assert path.name in str(error_info.value)
        return
    scan = read_scan(path)
    with warnings.catch_warnings(action="ignore"):  # The peers warn about non-standard files.
        if ".nii" in path.name:
            assert_same_volume(scan, nibabel.load(path))
        else:
            assert_matches_dicom(*read_reference_voxels(path, request), scan)


def convert_with_dcm2niix(directory, tmp_path):
    program = shutil.which("dcm2niix") or pytest.skip("needs dcm2niix")
    (tmp_path / "nifti").mkdir()
    subprocess.run([program, "-o", tmp_path / "nifti", directory], check=True, capture_output=True)
    return [nibabel.load(path) for path in sorted((tmp_path / "nifti").glob("*.nii"))]


@pytest.mark.parametrize(
    "name", ["CT_small.dcm", "MR_small_bigendian.dcm", "dicomdirtests/98892001/CT5N"]
)
def test_series_geometry_matches_dcm2niix(name, tmp_path):
    source, directory = PYDICOM_DATA / "test_files" / name, tmp_path / "dicom"
    directory.mkdir()
    for file in source.iterdir() if source.is_dir() else [source]:
        shutil.copy(file, directory)
    (image,) = convert_with_dcm2niix(directory, tmp_path)
    assert_same_volume(read_scan(directory), image)


def test_mosaic_volumes_match_dcm2niix(tmp_path):
    (directory := tmp_path / "dicom").mkdir()
    for number, name in enumerate(("siemens_dwi_0", "siemens_dwi_1000")):
        with gzip.open(NIBABEL_ROOT / f"nicom/tests/data/{name}.dcm.gz") as file:
            dataset = pydicom.dcmread(file)
        # The samples' pixels are blanked.
        noise = np.random.default_rng(number).integers(4096, size=dataset.Rows * dataset.Columns)
        dataset.PixelData = noise.astype("<u2").tobytes()
        dataset.save_as(directory / name)
    (image,) = convert_with_dcm2niix(directory, tmp_path)
    for scan, volume in zip(find_scans(directory).scans, nibabel.four_to_three(image), strict=True):
        assert scan.shape == (48, 128, 128)
        assert_same_volume(scan, volume)
    assert_same_volume(read_scan(directory), image)


def test_mosaic_without_private_header_is_one_slice(tmp_path):
    with gzip.open(NIBABEL_ROOT / "nicom/tests/data/siemens_dwi_0.dcm.gz") as file:
        dataset = pydicom.dcmread(file)
    dataset.remove_private_tags()
    dataset.save_as(tmp_path / "a.dcm")
    scan = read_scan(tmp_path / "a.dcm")
    assert scan.shape == (1, dataset.Rows, dataset.Columns)
    assert any("mosaic is read as one slice" in note for note in scan.notes)
