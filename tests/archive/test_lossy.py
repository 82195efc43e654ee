import gc
import shutil
import subprocess
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.fileset import FileSet

from ddl_torch.archive import pack, unpack
from ddl_torch.archive.codecs import downscaling
from ddl_torch.errors import InputError

PYDICOM_SAMPLE_DIRECTORY = Path(pydicom.__file__).parent / "data" / "test_files"


@pytest.fixture
def run_round_trip(tmp_path):
    def pack_and_unpack(**quality):
        packed = pack(tmp_path / "in", tmp_path / "a.ddla", **quality)
        unpack(tmp_path / "a.ddla", tmp_path / "out")
        return packed

    return pack_and_unpack


def get_restored_path(path):
    return Path(str(path).replace("/in/", "/out/"))


def read_pixels(paths):
    return np.stack([pydicom.dcmread(path).pixel_array for path in paths]).astype(float)


@pytest.fixture
def metal_phantom(create_phantom):
    """A phantom with padding in its corners, and a metal implant."""
    volume = create_phantom((9, 96, 96))
    volume[:, np.hypot(*np.mgrid[-1:1:96j, -1:1:96j]) > 1] = -3024
    volume[3:6, 40:43, 40:43] = 30000
    return volume


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.JPEGLSLossless])
def test_max_error_holds_with_metal_and_padding(
    syntax, metal_phantom, save_series, run_round_trip, tmp_path
):
    paths = save_series(tmp_path / "in", metal_phantom, syntax)
    (reported,) = run_round_trip(max_error=5).errors
    errors = read_pixels(map(get_restored_path, paths)) - metal_phantom
    assert np.abs(errors).max() == reported.worst_error == 5
    assert not errors[metal_phantom == -3024].any()
    assert reported.rmse == pytest.approx(np.sqrt(np.mean(errors[metal_phantom != -3024] ** 2)))


def test_max_error_holds_in_rescaled_values(create_phantom, save_series, run_round_trip, tmp_path):
    paths = save_series(tmp_path / "in", volume := create_phantom(), RescaleSlope=2.5)
    (reported,) = run_round_trip(max_error=6).errors
    assert (
        2.5 * np.abs(read_pixels(map(get_restored_path, paths)) - volume).max()
        == reported.worst_error
        == 5
    )


@pytest.mark.parametrize("psnr_db", [36, 55])
def test_every_slice_meets_psnr_with_peak_excluding_metal(
    psnr_db, metal_phantom, save_series, run_round_trip, tmp_path
):
    paths = save_series(tmp_path / "in", metal_phantom)
    (reported,) = run_round_trip(psnr=psnr_db).errors
    errors, foreground = (
        read_pixels(map(get_restored_path, paths)) - metal_phantom,
        metal_phantom != -3024,
    )
    peak = np.ptp(np.percentile(metal_phantom[foreground], [0.1, 99.9]))
    scores = 10 * np.log10(peak**2 * foreground.sum(axis=(1, 2)) / (errors**2).sum(axis=(1, 2)))
    assert psnr_db <= scores.min() <= scores.mean() < psnr_db + 1
    assert reported.lowest_psnr == pytest.approx(scores.min(), abs=0.05)


def test_upscaling_with_embedded_weights_outperforms_bicubic(
    create_phantom, save_nifti, monkeypatch, tmp_path
):
    from PIL import Image

    path = save_nifti(tmp_path / "in" / "a.nii.gz", volume := create_phantom((3, 64, 70), noise=1))
    pack(path, tmp_path / "a.ddla", scale=2)
    monkeypatch.delattr(downscaling, "load_model")
    unpack(tmp_path / "a.ddla", tmp_path / "out")
    before, after = nibabel.load(path), nibabel.load(get_restored_path(path))
    assert (after.affine == before.affine).all()
    assert b"lossy --scale 2" in after.header["descrip"].item()
    images = [Image.fromarray(plane.astype(np.float32)) for plane in volume]
    bicubic = np.stack([image.resize((35, 32)).resize((70, 64)) for image in images])
    assert np.std(after.get_fdata().T - volume) < 0.8 * np.std(bicubic - volume)


def test_marks_dicom_as_lossy_and_preserves_history(
    create_phantom, save_series, run_round_trip, tmp_path
):
    history = {
        "LossyImageCompression": "01",
        "LossyImageCompressionRatio": 7,
        "LossyImageCompressionMethod": "ISO_10918_1",
    }
    paths = save_series(tmp_path / "in", create_phantom(), **history)
    run_round_trip(max_error=3)
    originals, derived_images = (
        list(map(pydicom.dcmread, item)) for item in (paths, map(get_restored_path, paths))
    )
    for original, derived in zip(originals, derived_images, strict=True):
        assert derived.ImageType == ["DERIVED", "PRIMARY", "AXIAL"]
        assert derived.LossyImageCompressionMethod == ["ISO_10918_1", "DDL_ARCHIVE"]
        assert derived.LossyImageCompressionRatio[0] == 7
        assert derived.SOPInstanceUID == derived.file_meta.MediaStorageSOPInstanceUID
        assert derived.SourceImageSequence[0].ReferencedSOPInstanceUID == original.SOPInstanceUID
        for keyword in ("ImagePositionPatient", "PixelSpacing", "PatientID", "StudyInstanceUID"):
            assert derived[keyword] == original[keyword]
    assert len({item.SOPInstanceUID for item in originals + derived_images}) == 20
    assert len({item.SeriesInstanceUID for item in originals + derived_images}) == 2


def test_scouts_labels_and_non_images_stay_lossless(
    create_phantom, save_series, save_nifti, run_round_trip, hash_tree, tmp_path
):
    source = tmp_path / "in"
    save_series(
        source / "scout", create_phantom()[:1], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]
    )
    save_nifti(source / "labels.nii", create_phantom() // 400)
    shutil.copy(PYDICOM_SAMPLE_DIRECTORY / "rtstruct.dcm", source)
    packed = run_round_trip(psnr=30)
    assert hash_tree(tmp_path / "out") == hash_tree(source)
    assert not packed.errors
    assert all(word in str(packed.notes) for word in ("scouts", "label maps", "lossless"))


@pytest.mark.parametrize(("intent", "region_size"), [("label", 1), ("none", 4)])
def test_large_atlas_stays_lossless(run_round_trip, hash_tree, tmp_path, intent, region_size):
    labels = np.random.default_rng(0).integers(2000, size=(12, 12, 12), dtype=np.int16)
    image = nibabel.Nifti1Image(np.kron(labels, np.ones([region_size] * 3, np.int16)), np.eye(4))
    image.header.set_intent(intent)
    (tmp_path / "in").mkdir()
    nibabel.save(image, tmp_path / "in" / "atlas.nii")
    assert "label maps" in str(run_round_trip(max_error=5).notes)
    assert hash_tree(tmp_path / "out") == hash_tree(tmp_path / "in")


def test_series_and_its_excerpt_get_separate_uids(
    create_phantom, save_series, run_round_trip, tmp_path
):
    paths = save_series(tmp_path / "in" / "scan", create_phantom())
    (tmp_path / "in" / "for referral").mkdir()
    copies = [shutil.copy(path, tmp_path / "in" / "for referral") for path in paths[2:4]]
    run_round_trip(max_error=5)
    full_series_uids, excerpt_uids = (
        {pydicom.dcmread(get_restored_path(path)).SeriesInstanceUID for path in group}
        for group in (paths, copies)
    )
    assert len(full_series_uids) == len(excerpt_uids) == 1
    assert full_series_uids != excerpt_uids


def test_psnr_excludes_undeclared_padding_above_minimum(
    create_phantom, save_series, run_round_trip, tmp_path
):
    volume, foreground = create_phantom((4, 96, 96)), np.hypot(*np.mgrid[-1:1:96j, -1:1:96j]) < 0.6
    volume[:, ~foreground], volume[0, 48, 48] = -1000, -1001
    paths = save_series(tmp_path / "in", volume)
    run_round_trip(psnr=40)
    errors = (read_pixels(map(get_restored_path, paths)) - volume)[:, foreground]
    peak = np.ptp(np.percentile(volume[:, foreground], [0.1, 99.9]))
    assert (errors**2).mean(1).max() <= peak**2 / 1e4


@pytest.mark.parametrize(
    ("fault", "expected_reason"),
    [
        ("frames", "more frames or bits"),
        ("compressed frames", "more frames or bits"),
        ("bits", "more frames or bits"),
        ("padding", "padding value lies among"),
        ("near-lossless", "already lossy"),
    ],
)
def test_ineligible_dicom_stays_lossless(
    fault, expected_reason, create_phantom, save_series, run_round_trip, hash_tree, tmp_path
):
    (path,) = save_series(tmp_path / "in", create_phantom()[:1])
    dataset = pydicom.dcmread(path)
    if "frames" in fault:
        dataset.set_pixel_data(create_phantom()[:3], "MONOCHROME2", 16)
        if "compressed" in fault:
            dataset.compress(uid.RLELossless)
        del dataset.NumberOfFrames
    elif fault == "bits":
        dataset.BitsStored, dataset.HighBit = 10, 9
    elif fault == "padding":
        dataset.add_new("PixelPaddingValue", "SS", 0)
    else:
        dataset.set_pixel_data((create_phantom()[0] + 2000).view(np.uint16), "MONOCHROME2", 16)
        dataset.compress(uid.JPEGLSNearLossless, jls_error=2)
    dataset.save_as(path)
    assert expected_reason in run_round_trip(max_error=2).notes[0]
    assert hash_tree(tmp_path / "out") == hash_tree(tmp_path / "in")


@pytest.mark.filterwarnings("ignore:Implicitly cleaning up")  # pydicom's FileSet
def test_dicomdir_references_new_uids(create_phantom, save_series, run_round_trip, tmp_path):
    file_set = FileSet()
    study = {"StudyDate": "20200101", "StudyTime": "12", "StudyID": "1", "SeriesNumber": 1}
    paths = save_series(tmp_path / "loose", create_phantom(), **study)
    scout = pydicom.dcmread(paths[4])  # which shares the series
    scout.ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    scout.save_as(paths[4])
    for path in paths:
        file_set.add(path)
    file_set.write(tmp_path / "in")
    run_round_trip(max_error=3)
    records = list(FileSet(tmp_path / "out" / "DICOMDIR"))
    assert len(records) == 10
    for record in records:
        image = record.load()
        assert ("LossyImageCompression" in image) == (image.ImageType[2] != "LOCALIZER")
        assert record.SOPInstanceUID == image.SOPInstanceUID
        assert record.SeriesInstanceUID == image.SeriesInstanceUID
    del file_set, records, record
    gc.collect()  # so that FileSet's warning is issued under this test's filter


@pytest.mark.parametrize(
    "quality",
    [{"psnr": 40, "scale": 2}, {"max_error": -1}, {"psnr": float("nan")}, {"scale": 1}],
)
def test_rejects_invalid_quality(quality, source_directory, tmp_path):
    with pytest.raises(InputError, match="--"):
        pack(source_directory, tmp_path / "a.ddla", **quality)


def run_program(program, *arguments):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return subprocess.run([program, *arguments], capture_output=True, errors="replace", check=False)


def assert_no_new_errors(paths):
    for path in paths:
        before, after = (
            {
                line
                for line in run_program("dciodvfy", version).stderr.splitlines()
                if "Error" in line
            }
            for version in (path, get_restored_path(path))
        )
        assert pydicom.dcmread(get_restored_path(path)).LossyImageCompression == "01"
        assert after <= before, path.name


def assert_same_geometry(tmp_path):
    geometries = []
    for name in ("in", "out"):
        (directory := tmp_path / f"nifti-{name}").mkdir()
        run_program("dcm2niix", "-z", "n", "-f", "%s", "-o", directory, tmp_path / name)
        images = map(nibabel.load, sorted(directory.glob("*.nii")))
        geometries.append([(image.shape, image.affine.tolist()) for image in images])
    assert geometries[0] == geometries[1] != []


def test_validators_find_no_new_errors_in_sample_files(run_round_trip, tmp_path):
    (source := tmp_path / "in").mkdir()
    for name in ("CT_small.dcm", "MR_small_bigendian.dcm", "MR_small_RLE.dcm"):
        shutil.copy(PYDICOM_SAMPLE_DIRECTORY / name, source)
    enhanced = Path(nibabel.__file__).parent / "nicom" / "tests" / "data" / "philips_mprage.dcm.gz"
    with nibabel.openers.Opener(enhanced) as file:
        (source / "enhanced.dcm").write_bytes(file.read())
    run_round_trip(max_error=3)
    assert_no_new_errors(source.iterdir())


def test_dcm2niix_geometry_is_unchanged(create_phantom, save_series, run_round_trip, tmp_path):
    save_series(tmp_path / "in", create_phantom(), SeriesNumber=2)
    run_round_trip(scale=2.5)
    assert_same_geometry(tmp_path)


def test_real_series_pass_both_validators(real_data, run_round_trip, tmp_path):
    source = tmp_path / "in"
    with zipfile.ZipFile(real_data / "cbct" / "pancreas_001_cb07_dicom.zip") as scan:
        scan.extractall(source / "cbct", sorted(scan.namelist())[40:46])
    (source / "tilted").mkdir()
    for path in sorted((real_data / "dicom" / "ge_head_tilt").glob("*.dcm"))[:4]:
        shutil.copy(path, source / "tilted")
    assert len(run_round_trip(max_error=5).errors) == 2
    assert_no_new_errors(path for path in source.rglob("*") if path.is_file())
    assert_same_geometry(tmp_path)
