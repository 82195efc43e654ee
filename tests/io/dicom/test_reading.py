import pickle
import shutil

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import Dataset, uid
from pydicom.data import get_testdata_file

from ddl_torch.cli.main import main
from ddl_torch.errors import InputError
from ddl_torch.inference.inspect import inspect
from ddl_torch.io import find_scans, read_scan
from ddl_torch.messages import WarningMessage


def build_item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def test_slices_sort_by_position_not_by_name_or_number(series, volume):
    scan = read_scan(series)
    assert (scan.path, scan.shape, scan.spacing_mm) == (series, (3, 5, 7), (2, 0.5, 0.75))
    assert (scan.modality, scan.units, scan.patient, scan.dtype) == ("CT", "HU", "P7", np.int16)
    assert scan.notes == ()
    np.testing.assert_array_equal(list(scan.slices()), volume.astype(np.float32), strict=True)


def test_sagittal_slices_sort_along_their_normal(tmp_path, volume, save_dicom):
    for index, x in enumerate([9, 6, 3]):  # (0, 1, 0) x (0, 0, -1) points to -x
        geometry_tags = {
            "ImagePositionPatient": [x, 0, 0],
            "ImageOrientationPatient": [0, 1, 0, 0, 0, -1],
        }
        save_dicom(tmp_path / f"{x}.dcm", volume[index], **geometry_tags)
    np.testing.assert_array_equal(list(read_scan(tmp_path).slices()), volume)


def test_applies_per_slice_rescale_without_unsigned_wraparound(tmp_path, save_dicom):
    for z in (1, 2):
        pixels = np.full((5, 7), 10, np.uint16)
        save_dicom(tmp_path / f"{z}", pixels, z, bits=12, RescaleSlope=z, RescaleIntercept=-1024)
    assert [plane[2, 3] for plane in read_scan(tmp_path).slices()] == [-1014, -1004]


@pytest.mark.parametrize(
    ("fill_value", "tags"),
    [
        (-1200, {"PixelPaddingValue": -1200}),
        (-1200, {"PixelPaddingValue": -1100, "PixelPaddingRangeLimit": -1300}),
        (-3024, {}),
    ],
)
def test_padding_becomes_air(tmp_path, volume, save_dicom, fill_value, tags):
    volume[0, 0] = fill_value
    save_dicom(tmp_path / "a", volume[0], **tags)
    volume[0, 0] = -1000
    np.testing.assert_array_equal(next(read_scan(tmp_path).slices()), volume[0])


def test_monochrome1_is_inverted_within_its_stored_bits(tmp_path, save_dicom):
    pixels = np.full((5, 7), 95, np.uint16)
    save_dicom(tmp_path / "a", pixels, photometric="MONOCHROME1", bits=12, Modality="MR")
    assert next(read_scan(tmp_path).slices())[0, 0] == 4000


def test_converts_colour_to_luma(tmp_path, save_dicom):
    pixels = np.full((5, 7, 3), (200, 100, 0), np.uint8)
    save_dicom(tmp_path / "a", pixels, photometric="RGB", Modality="OT")
    scan = read_scan(tmp_path)
    assert scan.units == "grey"
    np.testing.assert_allclose(next(scan.slices()), 118.5)


@pytest.mark.parametrize(
    ("dtype", "tags", "units"),
    [
        (np.uint16, {}, None),
        (np.int16, {"RescaleType": "US"}, None),
        (np.int16, {"SeriesDescription": "Dental CBCT"}, None),
        (np.int16, {"SeriesDescription": "Dental CBCT", "RescaleType": "HU"}, "HU"),
        (np.int16, {"Modality": "MR"}, None),
    ],
)
def test_units_are_hu_only_for_calibrated_ct(tmp_path, save_dicom, dtype, tags, units):
    save_dicom(tmp_path / "a", np.ones((5, 7), dtype), **tags)
    assert read_scan(tmp_path).units == units


def test_reports_missing_slice_without_interpolating(tmp_path, volume, save_dicom):
    for plane, z in zip(volume, [0, 2, 6], strict=True):
        save_dicom(tmp_path / f"{z}", plane, z)
    scan = read_scan(tmp_path)
    assert scan.positions[:, 2].tolist() == [0, 2, 6]
    assert "uneven, 2 to 4 mm" in scan.notes[0]
    assert "gaps: 1" in scan.notes[1]
    assert isinstance(scan.notes[1], WarningMessage)


def test_finds_series_and_reports_skipped_files(series, volume, save_dicom):
    save_dicom(series / "scout", volume[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    shutil.copy(get_testdata_file("DICOMDIR", download=False), series / "DICOMDIR")
    shutil.copy(series / "IM1", series / "IM1 copy")
    (series / "viewer.exe").write_bytes(b"MZ" + bytes(200))
    (series / "._IM1.dcm").write_bytes(b"\0\5")
    Image.new("L", (4, 4)).save(series / "logo.png")
    discovery = find_scans(series)
    assert [scan.shape for scan in discovery.scans] == [(3, 5, 7)]
    assert discovery.scans[0].notes == ("scout images skipped: 1",)
    names = {path.name for path, _ in discovery.skipped}
    assert names == {"scout", "DICOMDIR", "IM1 copy", "viewer.exe", "logo.png"}


def test_several_series_are_listed_in_the_error(series, volume, save_dicom):
    tags = {"SeriesInstanceUID": "1.2.3.5", "SeriesNumber": 8, "SeriesDescription": "Bone"}
    save_dicom(series / "other", volume[0], **tags)
    with pytest.raises(InputError, match=r"2 scans.*3 x 5 x 7.*series 8 Bone.*folder of its own"):
        read_scan(series)


def test_repeated_positions_are_separate_volumes(tmp_path, volume, save_dicom):
    for number in range(6):
        phase, z = divmod(number, 3)
        save_dicom(tmp_path / f"{number}", volume[z] + phase, z, InstanceNumber=number)
    stacks = [list(scan.slices()) for scan in find_scans(tmp_path).scans]
    np.testing.assert_array_equal(stacks, [volume, volume + 1])


def test_reads_zipped_series_after_pickling(tmp_path, series, volume):
    shutil.make_archive(tmp_path / "inbox" / "scan", "zip", tmp_path, series.name)
    scan = pickle.loads(pickle.dumps(read_scan(tmp_path / "inbox")))
    np.testing.assert_array_equal(list(scan.slices()), volume)


@pytest.mark.parametrize("syntax", [None, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian])
def test_reads_per_frame_positions_and_slopes(tmp_path, volume, save_dicom, syntax):
    frames = [
        build_item(
            PlanePositionSequence=[build_item(ImagePositionPatient=[0, 0, z])],
            PixelValueTransformationSequence=[build_item(RescaleSlope=slope, RescaleIntercept=0)],
        )
        for z, slope in [(8, 1), (4, 2), (0, 3)]
    ]
    save_dicom(
        tmp_path / "a.dcm",
        volume,
        syntax=syntax,
        PerFrameFunctionalGroupsSequence=frames,
        SharedFunctionalGroupsSequence=[
            build_item(PixelMeasuresSequence=[build_item(PixelSpacing=[2, 3])])
        ],
        Modality="MR",
    )
    scan = read_scan(tmp_path / "a.dcm")
    assert scan.spacing_mm == (4, 2, 3)
    np.testing.assert_array_equal(list(scan.slices()), [3 * volume[2], 2 * volume[1], volume[0]])


@pytest.mark.parametrize("syntax", [uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_compressed_frames_keep_the_sign_of_12_bit_values(tmp_path, volume, save_dicom, syntax):
    volume = np.tile(volume, (1, 7, 7))  # JPEG 2000 needs 32 pixels a side
    save_dicom(tmp_path / "a.dcm", volume, syntax=syntax, bits=12)
    np.testing.assert_array_equal(list(read_scan(tmp_path).slices()), volume)


def test_jpeg_2000_sign_mismatch_matches_pydicom():
    path = get_testdata_file("J2K_pixelrep_mismatch.dcm", download=False)
    stored = pydicom.pixels.pixel_array(path, decoding_plugin="pillow")
    expected = np.where(stored == -2000, -1000, stored)
    np.testing.assert_array_equal(next(read_scan(path).slices()), expected)


def test_frames_without_positions_keep_their_order(tmp_path, volume, save_dicom):
    save_dicom(tmp_path / "a.dcm", volume, SliceThickness=3, ImagePositionPatient=None)
    scan = read_scan(tmp_path)
    assert (scan.position_known, scan.orientation_known) == (False, False)
    assert scan.spacing_mm[0] == 3
    np.testing.assert_array_equal(list(scan.slices()), volume)


def test_reads_file_without_preamble_or_meta_header(tmp_path, volume, save_dicom):
    dataset = save_dicom(tmp_path / "a", volume[0])
    del dataset.file_meta
    dataset.preamble = None
    pydicom.dcmwrite(tmp_path / "a", dataset, implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(next(read_scan(tmp_path).slices()), volume[0])


def test_truncated_slice_error_names_file(series):
    original_bytes = (series / "IM2").read_bytes()
    for length in range(0, len(original_bytes), 7):
        (series / "IM2").write_bytes(original_bytes[:length])
        with pytest.raises(InputError, match="IM2 cannot be read"):
            [list(scan.slices()) for scan in find_scans(series).scans]


@pytest.mark.parametrize("content", [b"", bytes(4096), b"\x08\x00\x05\x00"])
def test_rejects_last_slice_without_header(series, content):
    (series / "IM4").write_bytes(content)
    with pytest.raises(InputError, match=r"IM4 cannot be read.*no DICOM header"):
        read_scan(series)


def test_warns_of_blank_file_with_other_name(series):
    for name in ("LOCKFILE", "notes.txt", "A7F3"):
        (series / name).touch()
    (warning,) = (note for note in read_scan(series).notes if isinstance(note, WarningMessage))
    assert warning.startswith("A7F3 holds no data")


@pytest.mark.parametrize(("modality", "fill_value"), [("CT", -1000), ("MR", 0)])
def test_tissue_with_padding_value_is_kept(tmp_path, volume, save_dicom, modality, fill_value):
    pixels = volume[0]
    pixels[0, :2] = pixels[2, 3] = pixels[4, 3] = 40
    save_dicom(tmp_path / "a", pixels, PixelPaddingValue=40, Modality=modality)
    pixels[0, :2] = fill_value
    np.testing.assert_array_equal(next(read_scan(tmp_path).slices()), pixels)


@pytest.mark.parametrize(
    ("tags", "expected_z"),
    [
        ({"SpacingBetweenSlices": 4, "SliceThickness": 2}, [300, 304, 308]),
        ({"GridFrameOffsetVector": [0, -3, -6]}, [300, 297, 294]),
        (
            {
                "Modality": "NM",
                "ImageType": ["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"],
                "SpacingBetweenSlices": -4,
                "ImagePositionPatient": None,
                "ImageOrientationPatient": None,
                "DetectorInformationSequence": [
                    build_item(
                        ImagePositionPatient=[-10, 20, 300],
                        ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
                    )
                ],
            },
            [300, 296, 292],
        ),
        ({"SliceThickness": 2, "FrameTime": 40, "FrameIncrementPointer": "FrameTime"}, [300] * 3),
    ],
    ids=["spacing", "offsets", "spect", "cine"],
)
def test_locates_frames_from_one_position(tmp_path, volume, save_dicom, tags, expected_z):
    save_dicom(tmp_path / "a.dcm", volume, 300, **tags)
    scan = read_scan(tmp_path / "a.dcm")
    np.testing.assert_allclose(scan.positions, [[-10, 20, z] for z in expected_z])
    np.testing.assert_array_equal(list(scan.slices()), volume)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_splits_united_imaging_grid(tmp_path, volume, save_dicom, syntax):
    tiles = [*volume, *(volume[:2] + 1), np.zeros_like(volume[0])]
    tags = {"Modality": "MR", "ImageType": ["ORIGINAL", "PRIMARY", "M", "VFRAME"]}
    dataset = save_dicom(tmp_path / "a", np.block([tiles[:3], tiles[3:]]), syntax=syntax, **tags)
    (warning,) = read_scan(tmp_path).notes
    assert isinstance(warning, WarningMessage)
    positions = [build_item(ImagePositionPatient=[1, 2, 4 * index]) for index in range(5)]
    dataset.private_block(0x65, "Image Private Header", create=True).add_new(0x51, "SQ", positions)
    dataset.save_as(tmp_path / "a", enforce_file_format=True)
    scan = read_scan(tmp_path)
    np.testing.assert_allclose(scan.positions, [[1, 2, 4 * index] for index in range(5)])
    np.testing.assert_array_equal(list(scan.slices()), tiles[:5])


@pytest.mark.parametrize(
    "volume_tags",
    [
        [{"EchoNumbers": 1}, {"EchoNumbers": 2}],
        [{"EchoTime": 4}, {"EchoTime": 9}],
        [{"TemporalPositionIdentifier": 1}, {"TemporalPositionIdentifier": 2}],
        [{"EchoNumbers": 1}, {"EchoNumbers": 2, "SeriesInstanceUID": "1.2.3.5"}],
    ],
    ids=["echo number", "echo time", "time point", "two uids"],
)
def test_combines_volumes_of_one_series_number(tmp_path, volume, save_dicom, volume_tags):
    for index, tags in enumerate(volume_tags):
        for z, plane in enumerate(volume + index):
            # Names and instance numbers run against the order of the volumes.
            number = 10 * (2 - index) + z
            save_dicom(
                tmp_path / f"{number}", plane, z, SeriesNumber=5, InstanceNumber=number, **tags
            )
    assert [scan.shape[0] for scan in find_scans(tmp_path).scans] == [3, 3]
    scan = read_scan(tmp_path, 5)
    assert (scan.volumes, len(scan.files), scan.spacing_mm[0]) == (2, 6, 1)
    np.testing.assert_array_equal(list(scan.slices()), [*volume, *(volume + 1)])


def test_infer_processes_each_echo_of_enhanced_file(tmp_path, volume, save_dicom):
    frames = [
        build_item(
            PlanePositionSequence=[build_item(ImagePositionPatient=[0, 0, z])],
            MREchoSequence=[build_item(EffectiveEchoTime=echo_time)],
        )
        for z in (0, 4)
        for echo_time in (2.3, 4.6)
    ]
    pixels = np.arange(100, 500, 100, dtype=np.uint16)[:, None, None] + np.zeros((9, 11), np.uint16)
    save_dicom(tmp_path / "a.dcm", pixels, PerFrameFunctionalGroupsSequence=frames, Modality="MR")
    assert main(["infer", "bicubic", str(tmp_path / "a.dcm"), "-o", str(tmp_path / "out")]) == 0
    images = map(pydicom.dcmread, sorted((tmp_path / "out").iterdir()))
    assert [
        (i.EchoNumbers, i.EchoTime, i.ImagePositionPatient[2], i.pixel_array.mean()) for i in images
    ] == [(1, 2.3, 0, 100), (1, 2.3, 4, 300), (2, 4.6, 0, 200), (2, 4.6, 4, 400)]


def test_advises_series_flag_only_where_it_selects_one_scan(series, volume, save_dicom):
    save_dicom(series / "repeat", volume[0], 30, InstanceNumber=9, SeriesDescription="3 plane")
    with pytest.raises(InputError, match="restore the slices") as error:
        read_scan(series)
    assert "--series" not in str(error.value)
    with pytest.raises(InputError, match="no DICOM series 3"):
        read_scan(series, 3)
    save_dicom(series / "other", volume[0], SeriesInstanceUID="1.2.3.5", SeriesNumber=8)
    with pytest.raises(InputError, match=r"--series \(8\)"):
        read_scan(series)


def test_inspect_labels_each_series_in_directory(series, volume, save_dicom):
    tags = {"SeriesInstanceUID": "1.2.3.5", "SeriesNumber": 8, "SeriesDescription": "Bone"}
    for z, plane in enumerate(volume):
        save_dicom(series / f"other{z}", plane, z, **tags)
    assert f"{series} (series 8 Bone)" in inspect(series)


@pytest.mark.parametrize("command", ["infer tv --noise 5", "simulate denoise"])
def test_series_flag_selects_by_number(series, volume, save_dicom, tmp_path, command):
    save_dicom(series / "other", volume[2], SeriesInstanceUID="1.2.3.5", SeriesNumber=8)
    arguments = [*command.split(), str(series), "-o", str(tmp_path / "a.npy"), "--series"]
    assert (main([*arguments, "9"]), main([*arguments, "8"])) == (2, 0)
    assert np.load(tmp_path / "a.npy").shape == volume[2].shape
