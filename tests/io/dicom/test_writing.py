import warnings
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.pixels import apply_rescale

from ddl_torch.io import create_blank_scan, read_scan, write_scan
from ddl_torch.io.metadata import VolumeMetadata


def write_and_read_series(output_directory, header, slices):
    write_scan(output_directory, header, slices, description="Gerät " * 20)
    return [pydicom.dcmread(path) for path in sorted(output_directory.iterdir())]


def test_writes_derived_series_in_source_study(tmp_path, series, volume):
    images = write_and_read_series(tmp_path / "out", read_scan(series), volume)
    sources = [pydicom.dcmread(series / name) for name in ["IM2", "IM3", "IM1"]]
    assert len({image.SOPInstanceUID for image in images + sources}) == 6
    assert len({image.SeriesInstanceUID for image in images + sources}) == 2
    for image, source, plane in zip(images, sources, volume, strict=True):
        assert image.file_meta.MediaStorageSOPInstanceUID == image.SOPInstanceUID
        assert (image.SOPClassUID, image.ImageType[0]) == (uid.CTImageStorage, "DERIVED")
        assert image.SourceImageSequence[0].ReferencedSOPInstanceUID == source.SOPInstanceUID
        for key in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID", "ImagePositionPatient"):
            assert image[key].value == source[key].value
        np.testing.assert_array_equal(apply_rescale(image.pixel_array, image), plane)


def test_upscaling_preserves_outer_corner(tmp_path, series):
    image = write_and_read_series(
        tmp_path / "out", read_scan(series).resize_grid(10, 21), np.zeros((3, 10, 21))
    )[1]
    assert image.PixelSpacing == [0.25, 0.25]
    assert image.ImagePositionPatient == [-10 - 0.375 + 0.125, 20 - 0.25 + 0.125, 32]


def test_preserves_non_latin_name_and_lossy_history(tmp_path, volume, save_dicom):
    preserved_tags = {
        "PatientName": "Иванов^Иван",
        "LossyImageCompression": "01",
        "LossyImageCompressionRatio": [10, 2.5],
        "LossyImageCompressionMethod": ["ISO_10918_1", "ISO_15444_1"],
    }
    save_dicom(tmp_path / "a", volume[0], SpecificCharacterSet="ISO_IR 144", **preserved_tags)
    (image,) = write_and_read_series(tmp_path / "out", read_scan(tmp_path / "a"), volume[:1])
    assert {key: image[key].value for key in preserved_tags} == preserved_tags


@pytest.mark.parametrize("scale", [1e-7, 1e-20, 0.1, 1e9])
def test_floats_of_any_magnitude_round_trip_with_one_slope(tmp_path, volume, scale):
    values = (volume * scale).astype(np.float32)
    images = write_and_read_series(
        tmp_path / "out", create_blank_scan((3, 5, 7), (1, 1, 1), modality="MR"), values
    )
    assert {image.SOPClassUID for image in images} == {uid.MRImageStorage}
    if "RealWorldValueMappingSequence" in images[0]:
        (mapping,) = images[0].RealWorldValueMappingSequence
        slope, intercept = mapping.RealWorldValueSlope, mapping.RealWorldValueIntercept
    else:
        slope, intercept = images[0].RescaleSlope, images[0].RescaleIntercept
    restored = [image.pixel_array * slope + intercept for image in images]
    for actual in (restored, list(read_scan(tmp_path / "out").slices())):
        np.testing.assert_allclose(actual, values, atol=np.ptp(values) / 65535)


@pytest.mark.parametrize(
    ("values", "tolerance"), [([-1000, -1, 60000], 0), ([-4e4, -0.6, 9e4], 1), ([-5, 0, 32768], 0)]
)
def test_keeps_hu_beyond_int16(tmp_path, values, tolerance):
    header = create_blank_scan((1, 1, 3), (1, 1, 1), units="HU")
    (image,) = write_and_read_series(tmp_path / "out", header, [np.array([values])])
    assert image.RescaleType == "HU"
    np.testing.assert_allclose(apply_rescale(image.pixel_array, image), [values], atol=tolerance)


def test_uncalibrated_ct_is_not_read_back_as_hu(tmp_path, volume):
    write_and_read_series(
        tmp_path / "out", create_blank_scan((3, 5, 7), (1, 1, 1), modality="CT"), volume
    )
    assert read_scan(tmp_path / "out").units is None


def test_keeps_tilted_and_uneven_positions(tmp_path, volume, save_dicom):
    tilted = [1, 0, 0, 0, 0.8, -0.6]
    for plane, z in zip(volume, [0, 4, 10], strict=True):
        save_dicom(tmp_path / "in" / f"{z}", plane, z, ImageOrientationPatient=tilted)
    scan = read_scan(tmp_path / "in")
    assert scan.spacing_mm[0] == pytest.approx(4)
    assert "36.9°" in scan.notes[0]
    for image, z in zip(
        write_and_read_series(tmp_path / "out", scan, volume), [0, 4, 10], strict=True
    ):
        np.testing.assert_allclose(image.ImagePositionPatient, [-10, 20, z], atol=1e-5)
        np.testing.assert_allclose(image.ImageOrientationPatient, tilted, atol=1e-6)
        assert "SpacingBetweenSlices" not in image


def test_writes_sequence_parameters_of_each_volume(tmp_path, volume):
    metadata = tuple(
        VolumeMetadata(
            echo_number=echo, echo_time_ms=2.5 * echo, repetition_time_ms=30, flip_angle_deg=15
        )
        for echo in (1, 2)
    )
    header = replace(
        create_blank_scan((6, 5, 7), (10, 1, 1), modality="MR"),
        volumes=2,
        volume_metadata=metadata,
        slice_thickness_mm=5,
        frame_of_reference_uid="1.2.3.77",
    )
    images = write_and_read_series(tmp_path / "out", header, [*volume, *volume])
    keywords = "RepetitionTime", "FlipAngle", "SliceThickness", "FrameOfReferenceUID"
    assert {tuple(image[key].value for key in keywords) for image in images} == {
        (30, 15, 5, "1.2.3.77")
    }
    assert [(i.EchoNumbers, i.EchoTime, i.ImagePositionPatient[2]) for i in images] == [
        (echo, 2.5 * echo, z) for echo in (1, 2) for z in (0, 10, 20)
    ]


@pytest.mark.parametrize("position_known", [True, False])
@pytest.mark.parametrize(
    "indices",
    [
        [(None, None)] * 4,
        [(1, 1), (2, 1), (1, 2), (2, 2)],
        [(1, 1), (1, 2), (2, 1), (2, 2)],
        [(1, None), (1, None), (2, None), (2, None)],
    ],
)
def test_volumes_read_back_in_order(tmp_path, volume, indices, position_known):
    header = replace(
        create_blank_scan((12, 5, 7), (2, 1, 1), modality="MR"),
        volumes=4,
        volume_metadata=tuple(VolumeMetadata(echo_number=e, temporal_index=t) for e, t in indices),
        position_known=position_known,
    )
    values = np.concatenate([volume + index for index in range(4)])
    write_and_read_series(tmp_path / "out", header, values)
    scan = read_scan(tmp_path / "out")
    assert (scan.volumes, scan.spacing_mm) == (4, (2, 1, 1))
    assert [entry.echo_number for entry in scan.volume_metadata] == [echo for echo, _ in indices]
    np.testing.assert_array_equal(list(scan.slices()), values)


@pytest.mark.parametrize("flag", ["spacing_known", "orientation_known", "position_known"])
def test_omits_placeholder_geometry(tmp_path, volume, flag):
    header = replace(create_blank_scan((3, 5, 7), (2, 1, 1), units="HU"), **{flag: False})
    image = write_and_read_series(tmp_path / "out", header, volume)[0]
    assert (image.SOPClassUID, image.Modality) == (uid.SecondaryCaptureImageStorage, "CT")
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient", "FrameOfReferenceUID"):
        assert keyword not in image
    assert ("PixelSpacing" in image) == (flag != "spacing_known")
    assert image.PatientOrientation == ("" if flag == "orientation_known" else ["L", "P"])
    scan = read_scan(tmp_path / "out")
    assert (getattr(scan, flag), scan.units) == (False, "HU")
    np.testing.assert_array_equal(list(scan.slices()), volume)


def test_mammograms_keep_laterality_and_gain_no_geometry(tmp_path, volume, save_dicom):
    geometry = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
    views = [
        {"ImageLaterality": "R", "ViewPosition": "CC", "PatientOrientation": ["P", "L"]},
        {"ImageLaterality": "L", "ViewPosition": "MLO", "PatientOrientation": ["A", "FR"]},
    ]
    for index, view in enumerate(views):
        tags = view | dict.fromkeys(geometry) | {"Modality": "MG", "InstanceNumber": index}
        save_dicom(tmp_path / "in" / f"{index}", volume[index], **tags)
    images = write_and_read_series(tmp_path / "out", read_scan(tmp_path / "in"), volume[:2])
    for image, view in zip(images, views, strict=True):
        assert {key: image[key].value for key in view} == view
        assert image.Modality == "MG"
        absent = (*geometry, "FrameOfReferenceUID", "SliceThickness", "SpacingBetweenSlices")
        assert not any(keyword in image for keyword in absent)


def test_slices_inherit_only_from_corresponding_source(tmp_path, volume, save_dicom):
    phase = ["ORIGINAL", "PRIMARY", "P"]
    tags = {"Modality": "MR", "RepetitionTime": 9}
    save_dicom(tmp_path / "in/0", volume[0], InstanceNumber=1, EchoTime=4, ImageType=phase, **tags)
    save_dicom(tmp_path / "in/1", volume[1], InstanceNumber=2, EchoTime=8, TriggerTime=70, **tags)
    images = write_and_read_series(tmp_path / "out", read_scan(tmp_path / "in"), volume[:2])
    assert [
        (i.ImageType[2], i.EchoTime, i.RepetitionTime, i.get("TriggerTime")) for i in images
    ] == [
        ("P", 4, 9, None),
        ("OTHER", 8, 9, 70),
    ]


def test_preserves_malformed_study_uid_without_warning(tmp_path, save_dicom, volume):
    with warnings.catch_warnings(action="ignore"):
        save_dicom(tmp_path / "a.dcm", volume[0], StudyInstanceUID="1.2.03", SOPInstanceUID="1.04")
    scan = read_scan(tmp_path / "a.dcm")
    with warnings.catch_warnings(action="error"):
        write_scan(tmp_path / "out", scan, scan.slices(), description="")
    assert b"1.2.03" in (tmp_path / "out" / "00001.dcm").read_bytes()
