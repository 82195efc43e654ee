"""ISMRMRD files written by the `ismrmrd` package and tools, and fastMRI files."""

import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from ddl_torch.errors import InputError
from ddl_torch.io import detect_input_kind, find_scans, open_kspace, write_scan
from ddl_torch.io.metadata import VolumeMetadata
from ddl_torch.messages import WarningMessage

ismrmrd = pytest.importorskip("ismrmrd")

GENERATE_COMMAND, RECONSTRUCT_COMMAND = (
    "ismrmrd_generate_cartesian_shepp_logan",
    "ismrmrd_recon_cartesian_2d",
)
needs_tools = pytest.mark.skipif(not shutil.which(GENERATE_COMMAND), reason="needs ISMRMRD's tools")
AXIAL_DIRECTIONS = {"read_dir": (1, 0, 0), "phase_dir": (0, 1, 0), "slice_dir": (0, 0, 1)}


def apply_centred_transform(transform, array, axes=(-2, -1)):
    return np.fft.fftshift(transform(np.fft.ifftshift(array, axes), axes=axes, norm="ortho"), axes)


def create_complex_noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal((*shape, 2), np.float32).view("c8")[..., 0]


KSPACE = create_complex_noise(2, 8, 12)
SIEMENS_XML = (
    "<acquisitionSystemInformation><systemVendor>SIEMENS</systemVendor>"
    "</acquisitionSystemInformation>"
)
SEQUENCE_XML = (
    "<sequenceParameters><TR>40</TR><TE>2.5</TE><TE>7.5</TE><flipAngle_deg>15</flipAngle_deg>"
    "</sequenceParameters>"
)


def build_encoding_xml(
    encoded=(12, 8, 1), recon=None, fields=None, centre=None, extra_xml="", trajectory="cartesian"
):
    """Sizes are (x, y, z). Pixels are 2 mm unless `fields` gives both fields of view."""

    def format_xyz(tag, values):
        return (
            f"<{tag}>{''.join(map('<{0}>{1}</{0}>'.format, 'xyz', values, strict=False))}</{tag}>"
        )

    sizes = encoded, recon or encoded
    spaces = zip(("encoded", "recon"), sizes, fields or np.multiply(sizes, 2), strict=True)
    text = "".join(
        f"<{name}Space>{format_xyz('matrixSize', size)}"
        f"{format_xyz('fieldOfView_mm', field)}</{name}Space>"
        for name, size, field in spaces
    )
    step = f"<center>{centre or encoded[1] // 2}</center>"
    text += f"<encodingLimits><kspace_encoding_step_1>{step}</kspace_encoding_step_1>"
    text += f"</encodingLimits><trajectory>{trajectory}</trajectory>"
    return f"<encoding>{text}{extra_xml}</encoding>"


def build_header_xml(body):
    return f'<ismrmrdHeader xmlns="http://www.ismrm.org/ISMRMRD">{body}</ismrmrdHeader>'


def create_record(samples, line=0, flag=None, **fields):
    acquisition = ismrmrd.Acquisition.from_array(np.ascontiguousarray(samples, "c8"))
    fields = {"kspace_encode_step_1": line, "center_sample": samples.shape[1] // 2} | fields
    for name, value in (AXIAL_DIRECTIONS | fields).items():
        setattr(acquisition.idx if hasattr(acquisition.idx, name) else acquisition, name, value)
    if flag:
        acquisition.set_flag(getattr(ismrmrd, f"ACQ_{flag}"))
    return acquisition


def create_line_records(kspace, line_indices=None, **fields):
    return [
        create_record(kspace[:, line], line, **fields)
        for line in line_indices or range(kspace.shape[1])
    ]


@pytest.fixture
def save_ismrmrd(tmp_path):
    def write(records, xml=None, group="dataset", name="raw.h5"):
        with ismrmrd.File(tmp_path / name, "a") as file:
            file[group].acquisitions = records
        with ismrmrd.Dataset(tmp_path / name, group) as dataset:
            dataset.write_xml_header(build_header_xml(build_encoding_xml()) if xml is None else xml)
        return tmp_path / name

    return write


def stack_slices(scan, field_name="kspace"):
    kspace = np.stack([getattr(raw_slice, field_name) for raw_slice in scan.slices()])
    assert (kspace.shape, kspace.dtype) == (scan.shape, np.complex64)
    assert scan.header.shape == (len(kspace), *scan.kept)
    return kspace


def list_warnings(scan):
    return [note for note in scan.notes if isinstance(note, WarningMessage)]


def test_skips_and_reports_non_image_records(save_ismrmrd):
    flags = "NAVIGATION_DATA", "PHASECORR_DATA", "DUMMYSCAN_DATA", "RTFEEDBACK_DATA"
    flags += "HPFEEDBACK_DATA", "SURFACECOILCORRECTIONSCAN_DATA", "NOISE_MEASUREMENT"
    non_image_records = [
        create_record(create_complex_noise(2, 30), 4, f"IS_{flag}") for flag in flags
    ]
    subject = "<subjectInformation><patientID>p7</patientID></subjectInformation>"
    path = save_ismrmrd(
        create_line_records(KSPACE) + non_image_records,
        build_header_xml(subject + build_encoding_xml()),
        name="raw.mrd",
    )
    with ismrmrd.Dataset(path) as dataset:
        dataset.append_waveform(ismrmrd.Waveform.from_array(np.ones((1, 5), np.uint32)))
    scan = open_kspace(path)
    np.testing.assert_array_equal(stack_slices(scan)[0], KSPACE)
    assert (detect_input_kind(path), scan.format, scan.header.patient) == (
        "kspace",
        "ISMRMRD",
        "p7",
    )
    for name in ("navigator", "phase-correction", "dummy", "feedback", "surface-coil", "wave"):
        assert name in " ".join(scan.notes)


def test_scales_noise_covariance_to_image_bandwidth(save_ismrmrd):
    mixing = np.array([[1, 0], [0.5j, 2]])
    measured = create_record(
        mixing @ create_complex_noise(2, 20_000), flag="IS_NOISE_MEASUREMENT", sample_time_us=10
    )
    scan = open_kspace(save_ismrmrd([measured, *create_line_records(KSPACE, sample_time_us=5)]))
    # Real and imaginary parts each have variance 1, and the images have twice the bandwidth.
    np.testing.assert_allclose(scan.noise_covariance, 4 * mixing @ mixing.conj().T, atol=0.25)


@pytest.mark.parametrize(
    "samples", [np.zeros((2, 50)), create_complex_noise(2, 2), create_complex_noise(3, 50)]
)
def test_invalid_noise_records_give_no_covariance(save_ismrmrd, samples):
    path = save_ismrmrd(
        [create_record(samples, flag="IS_NOISE_MEASUREMENT"), *create_line_records(KSPACE)]
    )
    assert open_kspace(path).noise_covariance is None


@pytest.mark.parametrize(("mode", "first"), [("separate", 2), ("separate", 0), ("other", 2)])
def test_separate_calibration_is_used_only_as_reference(save_ismrmrd, mode, first):
    calibration_kspace = create_complex_noise(2, 4, 6, seed=1)
    calibration = [
        create_record(calibration_kspace[:, n], first + n, "IS_PARALLEL_CALIBRATION")
        for n in range(4)
    ]
    extra = f"<parallelImaging><calibrationMode>{mode}</calibrationMode></parallelImaging>"
    path = save_ismrmrd(
        create_line_records(KSPACE, range(0, 8, 2)) + calibration,
        build_header_xml(build_encoding_xml(extra_xml=extra)),
    )
    ((kspace, reference),) = open_kspace(path).slices()
    np.testing.assert_array_equal(kspace, KSPACE * (np.arange(8) % 2 == 0)[:, None])
    np.testing.assert_array_equal(reference, np.pad(calibration_kspace, [(0, 0), (2, 2), (3, 3)]))


def test_embedded_calibration_lines_are_image_data(save_ismrmrd):
    path = save_ismrmrd(
        create_line_records(KSPACE, range(0, 8, 2))
        + create_line_records(KSPACE, [3, 5], flag="IS_PARALLEL_CALIBRATION")
    )
    ((kspace, reference),) = open_kspace(path).slices()
    assert reference is None
    np.testing.assert_array_equal(kspace[:, 2:7], KSPACE[:, 2:7])


@pytest.mark.parametrize("encoded", [(12, 8, 1), (9, 6, 1)])
def test_centres_dc_for_partial_fourier_and_asymmetric_echo(save_ismrmrd, encoded):
    part = np.pad(KSPACE[:, 2:, 3:], [(0, 0), (0, 0), (2, 1)], constant_values=99)
    records = create_line_records(part, center_sample=5, discard_pre=2, discard_post=1)
    xml = build_encoding_xml(encoded, (12, 8, 1), [(24, 16, 2)] * 2, centre=2)
    expected = np.pad(KSPACE[:, 2:, 3:], [(0, 0), (2, 0), (3, 0)])
    np.testing.assert_array_equal(
        stack_slices(open_kspace(save_ismrmrd(records, build_header_xml(xml))))[0], expected
    )


def test_oversampling_removal_keeps_unmeasured_samples_zero(save_ismrmrd):
    records = create_line_records(create_complex_noise(2, 8, 18), range(0, 8, 2), center_sample=6)
    kspace = stack_slices(
        open_kspace(
            save_ismrmrd(records, build_header_xml(build_encoding_xml((24, 8, 1), (12, 8, 1))))
        )
    )
    expected = np.outer(np.arange(8) % 2 == 0, np.arange(12) >= 3)
    np.testing.assert_array_equal(kspace[0, 0] != 0, expected)


def test_oversampling_and_interpolation_preserve_aspect_ratio(save_ismrmrd):
    def create_gaussian(y, x):
        return np.exp(-np.add.outer(y**2, x**2) / 200)

    fields = [(150, 120, 5), (100, 100, 5)]
    kspace = apply_centred_transform(
        np.fft.fftn, create_gaussian(np.arange(-12, 12) * 5, np.arange(-24, 24) * 150 / 48)
    )
    path = save_ismrmrd(
        create_line_records(kspace[None]),
        build_header_xml(build_encoding_xml((48, 24, 1), (50, 50, 1), fields)),
    )
    scan = open_kspace(path)
    assert (scan.shape[2:], scan.kept) == ((60, 50), (50, 50))
    assert scan.header.spacing_mm == (5, 2, 2)
    image = abs(apply_centred_transform(np.fft.ifftn, stack_slices(scan)[0, 0]))[5:55]
    mm = np.arange(-25, 25) * 2
    np.testing.assert_allclose(image / image.max(), create_gaussian(mm, mm), atol=1e-3)
    assert open_kspace(path, oversampling=1).kept == (50, 75)
    assert open_kspace(path, oversampling=(1, 3)).kept == (60, 25)


def test_writes_interleaved_slices_at_measured_positions(save_ismrmrd, tmp_path):
    sagittal = {"read_dir": (0, 0, -1), "phase_dir": (0, 1, 0), "slice_dir": (-1, 0, 0)}
    records = [
        acquisition
        for number, x in enumerate([10, 20, 15])
        for echo in (0, 1)
        for acquisition in create_line_records(
            KSPACE * (x + echo), slice=number, contrast=echo, position=(x, 1, 2), **sagittal
        )
    ]
    scan = open_kspace(save_ismrmrd(records))
    assert scan.header.volumes == 2
    scales = (stack_slices(scan)[:, 0, 0, 0] / KSPACE[0, 0, 0]).real
    np.testing.assert_allclose(scales, [10, 15, 20, 11, 16, 21], rtol=1e-5)
    write_scan(tmp_path / "dicom", scan.header, np.ones(scan.header.shape), description="")
    write_scan(tmp_path / "a.nii", scan.header, np.ones(scan.header.shape), description="")
    first, second = find_scans(tmp_path / "dicom").scans
    for volume in (first, second):
        np.testing.assert_allclose(volume.positions, [(x, 1 - 8, 2 + 12) for x in (10, 15, 20)])


def test_averages_each_line_separately(save_ismrmrd):
    scan = open_kspace(
        save_ismrmrd(
            create_line_records(KSPACE) + create_line_records(3 * KSPACE, [3, 4], average=1)
        )
    )
    weights = np.array([1, 1, 1, 2, 2, 1, 1, 1])[:, None]
    np.testing.assert_allclose(stack_slices(scan)[0], KSPACE * weights, rtol=1e-6)


def test_flips_bipolar_echo(save_ismrmrd):
    scan = open_kspace(
        save_ismrmrd(
            create_line_records(KSPACE)
            + create_line_records(KSPACE[..., ::-1], flag="IS_REVERSE", contrast=1)
        )
    )
    np.testing.assert_array_equal(stack_slices(scan), [KSPACE, KSPACE])


@pytest.mark.parametrize("vendor", ["", SIEMENS_XML])
@pytest.mark.parametrize(("first_sample", "centre"), [(3, 5), (3, 6), (3, 3), (0, 5), (0, 6)])
def test_reversed_echo_matches_forward_echo_under_each_centre_convention(
    save_ismrmrd, vendor, first_sample, centre
):
    echo = KSPACE[..., first_sample:]
    forward = create_line_records(echo, center_sample=6 - first_sample)
    backward = create_line_records(
        echo[..., ::-1], flag="IS_REVERSE", contrast=1, center_sample=centre
    )
    scan = open_kspace(
        save_ismrmrd(forward + backward, build_header_xml(vendor + build_encoding_xml()))
    )
    expected = KSPACE * (np.arange(12) >= first_sample)
    np.testing.assert_array_equal(stack_slices(scan), [expected, expected])


def test_reversed_echo_from_nyquist_sample_preserves_grid_size(save_ismrmrd):
    periodic = np.roll(KSPACE[..., ::-1], 1, -1)  # Sample 6 is DC, and sample 0 is k = +6.
    scan = open_kspace(
        save_ismrmrd(
            create_line_records(KSPACE)
            + create_line_records(periodic, flag="IS_REVERSE", contrast=1)
        )
    )
    np.testing.assert_array_equal(stack_slices(scan), [KSPACE, KSPACE * (np.arange(12) > 0)])


def test_single_reversed_echo_centre_uses_stored_order(save_ismrmrd):
    scan = open_kspace(
        save_ismrmrd(create_line_records(KSPACE[..., :2:-1], flag="IS_REVERSE", center_sample=5))
    )
    np.testing.assert_array_equal(stack_slices(scan)[0], KSPACE * (np.arange(12) >= 3))


@pytest.mark.parametrize("vendor", ["", SIEMENS_XML])
@pytest.mark.parametrize("flagged", [[3, 4, 5], [0, 1, 2, 6, 7], range(8)])
def test_retains_image_lines_with_flag_29(save_ismrmrd, vendor, flagged):
    flags = dict.fromkeys(flagged, "IS_SURFACECOILCORRECTIONSCAN_DATA")
    records = [create_record(KSPACE[:, line], line, flags.get(line)) for line in range(8)]
    scan = open_kspace(save_ismrmrd(records, build_header_xml(vendor + build_encoding_xml())))
    np.testing.assert_array_equal(stack_slices(scan)[0], KSPACE)


def test_surface_coil_prescan_of_the_same_shape_is_skipped(save_ismrmrd):
    prescan = create_line_records(9 * KSPACE, [3, 4], flag="IS_SURFACECOILCORRECTIONSCAN_DATA")
    np.testing.assert_array_equal(
        stack_slices(open_kspace(save_ismrmrd(prescan + create_line_records(KSPACE))))[0], KSPACE
    )


@pytest.mark.parametrize(
    "counter",
    [{name: 1} for name in ("repetition", "phase", "set", "contrast", "segment")]
    + [{"user": tuple(np.eye(8, dtype=int)[index])} for index in (0, 7)],
)
def test_counter_with_repeated_lines_defines_volumes(save_ismrmrd, counter):
    scan = open_kspace(
        save_ismrmrd(create_line_records(KSPACE) + create_line_records(2 * KSPACE, **counter))
    )
    assert (scan.header.volumes, list_warnings(scan)) == (2, [])
    np.testing.assert_array_equal(stack_slices(scan), [KSPACE, 2 * KSPACE])


def test_counters_within_one_image_do_not_split_it(save_ismrmrd):
    records = [
        create_record(KSPACE[:, line], line, segment=line % 2, user=(line, *[0] * 7))
        for line in range(8)
    ]
    shared_centre = create_record(KSPACE[:, 4], 4, segment=1, user=(4, *[0] * 7))
    scan = open_kspace(save_ismrmrd([*records, shared_centre]))
    np.testing.assert_array_equal(stack_slices(scan), [KSPACE])
    assert all(name in " ".join(scan.notes) for name in ("segment", "user[0]"))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "identical counters"),
        ({"user": (1, *[0] * 7)}, "user[0]"),
        ({"average": 1, "position": (0, 0, 10)}, "differ in position"),
    ],
)
def test_warns_of_ambiguous_averaging(save_ismrmrd, fields, message):
    (warning,) = list_warnings(
        open_kspace(
            save_ismrmrd(create_line_records(KSPACE) + create_line_records(KSPACE, [1], **fields))
        )
    )
    assert message in warning


def test_later_repetitions_reuse_first_calibration(save_ismrmrd):
    first = create_line_records(KSPACE, range(0, 8, 2)) + create_line_records(
        KSPACE, [3, 5], flag="IS_PARALLEL_CALIBRATION"
    )
    path = save_ismrmrd(first + create_line_records(2 * KSPACE, range(0, 8, 2), repetition=1))
    (first_repetition, no_reference), (kspace, reference) = open_kspace(path).slices()
    assert no_reference is None
    np.testing.assert_array_equal(reference, first_repetition)
    np.testing.assert_array_equal(kspace, 2 * KSPACE * (np.arange(8) % 2 == 0)[:, None])


def test_calibration_only_repetition_is_not_a_volume(save_ismrmrd):
    calibration = create_line_records(KSPACE, range(2, 6), flag="IS_PARALLEL_CALIBRATION")
    path = save_ismrmrd(calibration + create_line_records(KSPACE, range(0, 8, 2), repetition=1))
    ((_, reference),) = open_kspace(path).slices()
    np.testing.assert_array_equal(reference[:, 2:6], KSPACE[:, 2:6])


def test_sequence_parameters_thickness_and_frame_of_reference_are_read(save_ismrmrd):
    records = [
        acquisition
        for repetition, echo, index in np.ndindex(2, 2, 2)
        for acquisition in create_line_records(
            KSPACE, repetition=repetition, contrast=echo, slice=index, position=(0, 0, 10 * index)
        )
    ]
    uid = "<measurementInformation><frameOfReferenceUID>1.2.3</frameOfReferenceUID>"
    xml = build_header_xml(uid + "</measurementInformation>" + build_encoding_xml() + SEQUENCE_XML)
    scan = open_kspace(save_ismrmrd(records, xml)).header
    assert (scan.slice_thickness_mm, scan.spacing_mm[0]) == (2, 10)
    assert (scan.frame_of_reference_uid, scan.position_known) == ("1.2.3", True)
    assert scan.volume_metadata == tuple(
        VolumeMetadata(
            echo_number=echo,
            temporal_index=repetition,
            echo_time_ms=echo_time,
            repetition_time_ms=40,
            flip_angle_deg=15,
        )
        for repetition in (1, 2)
        for echo, echo_time in ((1, 2.5), (2, 7.5))
    )


def test_unassignable_echo_times_are_unknown(save_ismrmrd):
    scan = open_kspace(
        save_ismrmrd(
            create_line_records(KSPACE) + create_line_records(KSPACE, set=1),
            build_header_xml(build_encoding_xml() + SEQUENCE_XML),
        )
    )
    assert [volume.echo_time_ms for volume in scan.header.volume_metadata] == [None, None]


def test_missing_geometry_is_unknown(save_ismrmrd, tmp_path):
    def get_flags(scan):
        return scan.header.spacing_known, scan.header.orientation_known, scan.header.position_known

    assert get_flags(
        open_kspace(save_ismrmrd(create_line_records(KSPACE, read_dir=(0, 0, 0))))
    ) == (
        True,
        False,
        False,
    )
    with h5py.File(tmp_path / "knee.h5", "w") as file:
        file["kspace"], file["ismrmrd_header"] = (
            KSPACE[None],
            build_header_xml(build_encoding_xml((8, 12, 1)) + SEQUENCE_XML),
        )
    fastmri = open_kspace(tmp_path / "knee.h5")
    assert get_flags(fastmri) == (True, False, False)
    assert fastmri.header.volume_metadata[0].repetition_time_ms == 40
    np.save(tmp_path / "raw.npy", KSPACE)
    array = open_kspace(tmp_path / "raw.npy")
    assert get_flags(array) == (False, False, False)
    assert get_flags(array.with_spacing(2)) == (True, False, False)


def test_reads_utf8_header_with_ascii_dtype(save_ismrmrd):
    path = save_ismrmrd(create_line_records(KSPACE))
    xml = build_header_xml(
        "<subjectInformation><patientID>Jörg</patientID></subjectInformation>"
        + build_encoding_xml()
    )
    with h5py.File(path, "a") as file:
        del file["dataset/xml"]
        file.create_dataset("dataset/xml", data=[xml.encode()], dtype=h5py.string_dtype("ascii"))
    assert open_kspace(path).header.patient == "Jörg"


@pytest.mark.parametrize("corruption", ["heap", "datatype"])
def test_rejects_corruption_that_hangs_or_crashes_libhdf5(save_ismrmrd, corruption):
    path = save_ismrmrd(create_line_records(KSPACE))
    data = bytearray(path.read_bytes())
    if corruption == "heap":
        start = data.index(KSPACE[:, 3].tobytes()) - 16  # the header of a record's heap object
        data[start : start + 64] = bytes(64)
    else:
        float_layout = bytes([23, 8, 0, 23, 127, 0, 0, 0])  # ends in the exponent bias
        data[data.index(float_layout, data.index(b"slice_dir")) + 5] = 1
    path.write_bytes(data)
    code = "import sys; from ddl_torch.io import open_kspace; open_kspace(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, timeout=120)
    assert result.returncode == 1
    assert b"raw.h5 cannot be read" in result.stderr


@pytest.mark.parametrize("gaps", [False, True])
def test_3d_point_source_has_correct_patient_position(save_ismrmrd, gaps):
    image = np.zeros((1, 6, 8, 12))
    image[0, 4, 2, 7] = 1
    kspace = apply_centred_transform(np.fft.fftn, image, (1, 2, 3))
    records = [
        create_record(kspace[:, z, y], y, kspace_encode_step_2=z, position=(10, 20, 30))
        for z, y in np.ndindex(6, 8)
        if not (gaps and (z, y) == (1, 1))
    ]
    scan = open_kspace(
        save_ismrmrd(records, build_header_xml(build_encoding_xml((12, 8, 6), (6, 8, 6))))
    )
    images = abs(apply_centred_transform(np.fft.ifftn, stack_slices(scan)[:, 0]))
    assert images.shape == ((6, 6, 8) if gaps else (6, 8, 6))
    index = np.unravel_index(images.argmax(), images.shape)
    position = scan.header.origin + scan.header.directions @ np.multiply(index, 2)
    np.testing.assert_allclose(position, (12, 16, 32))


@pytest.mark.parametrize(
    ("extra", "xml", "message"),
    [
        ({"flag": "IS_REVERSE"}, build_encoding_xml(), "EPI"),
        ({}, build_encoding_xml(trajectory="epi"), "EPI"),
        ({}, build_encoding_xml(trajectory="spiral"), "spiral"),
        ({"encoding_space_ref": 1}, build_encoding_xml() * 2, "2 encoding spaces"),
        ({"flag": "COMPRESSION1"}, build_encoding_xml(), "compressed"),
        ({"kspace_encode_step_2": 1}, build_encoding_xml(), "2D header"),
        ({"center_sample": 900}, build_encoding_xml(), "far outside"),
        ({"discard_pre": 12}, build_encoding_xml(), "without samples"),
        ({}, build_encoding_xml((60_000, 60_000, 1)), "too large"),
        ({}, build_encoding_xml(fields=[(1e30, 1, 1), (1, 1, 1)]), "too large"),
        ({}, "", "no encoding space"),
    ],
)
def test_rejects_unsupported_or_inconsistent_scans(save_ismrmrd, extra, xml, message):
    with pytest.raises(InputError, match=rf"raw\.h5.*{message}"):
        open_kspace(
            save_ismrmrd(
                create_line_records(KSPACE) + create_line_records(KSPACE, [1], **extra),
                build_header_xml(xml),
            )
        )


def test_rejects_xml_entities_and_nan(save_ismrmrd):
    xml = '<!DOCTYPE a [<!ENTITY b "c">]>' + build_header_xml(build_encoding_xml())
    with pytest.raises(InputError, match="document type"):
        open_kspace(save_ismrmrd(create_line_records(KSPACE), xml))
    with pytest.raises(InputError, match="NaN"):
        stack_slices(open_kspace(save_ismrmrd(create_line_records(KSPACE * np.nan), name="nan.h5")))


def test_key_selects_scan_group(save_ismrmrd):
    save_ismrmrd(create_line_records(KSPACE), group="one")
    path = save_ismrmrd(create_line_records(2 * KSPACE), group="two")
    with pytest.raises(InputError, match=r"one; two.*--key"):
        open_kspace(path)
    np.testing.assert_array_equal(stack_slices(open_kspace(path, key="two"))[0], 2 * KSPACE)


def generate_shepp_logan(path, options):
    command = [GENERATE_COMMAND, "-m", "16", "-c", "2", "-o", path, *options.split()]
    subprocess.run(command, check=True, capture_output=True)
    return path


@needs_tools
@pytest.mark.parametrize("options", ["", "-O 3 -k"])
def test_images_match_ismrmrd_reference_reconstruction(tmp_path, options):
    path = generate_shepp_logan(tmp_path / "a.h5", options)
    subprocess.run([RECONSTRUCT_COMMAND, path], check=True, capture_output=True)
    with h5py.File(path) as file:
        expected = file["dataset/cpp/data"][()].squeeze()
    actual = np.linalg.norm(
        apply_centred_transform(np.fft.ifftn, stack_slices(open_kspace(path))[0]), axis=0
    )
    np.testing.assert_allclose(actual / actual.max(), expected / expected.max(), atol=1e-5)


@needs_tools
@pytest.mark.parametrize(("acceleration", "width"), [(2, 0), (4, 0), (2, 4)])
def test_interleaved_repetitions_have_correct_masks_and_calibration(tmp_path, acceleration, width):
    path = generate_shepp_logan(tmp_path / "a.h5", f"-n 0 -C -r 2 -a {acceleration} -w {width}")
    with h5py.File(path) as file:
        full = apply_centred_transform(
            np.fft.fftn, file["dataset/coil_images"][0].view("c8")[..., 8:24]
        )
    scan, line = open_kspace(path), np.arange(16)
    assert scan.header.volumes == scan.shape[0] == 2 * acceleration
    for number, (kspace, reference) in enumerate(scan.slices()):
        sampled = (line % acceleration == number % acceleration) | (abs(line - 7.5) < width / 2)
        np.testing.assert_array_equal(kspace.any((0, 2)), sampled)
        np.testing.assert_allclose(kspace[:, sampled], full[:, sampled], atol=1e-5)
        if width:
            assert reference is None
        else:
            np.testing.assert_allclose(reference, full, atol=1e-5)


def test_siemens_spine_coil_is_posterior_to_body_coil(real_data):
    scan = open_kspace(next(real_data.glob("kspace/ismrmrd_phantom14/*.h5")))
    power = (abs(apply_centred_transform(np.fft.ifftn, stack_slices(scan)[0])) ** 2).sum(2)
    posterior_centroids = power @ np.arange(144) / power.sum(1) * scan.header.directions[1, 1]
    spine = np.isin(range(14), [2, 3, 4, 5, 8, 9, 10, 11])  # by the header's coil labels
    assert posterior_centroids[spine].mean() > posterior_centroids[~spine].mean() + 10


@pytest.mark.parametrize("coils", [(2,), ()])
def test_fastmri_crop_matches_reconstruction_matrix(tmp_path, coils):
    kspace = create_complex_noise(2, *coils, 640, 368)
    kspace[..., :17] = kspace[..., 352:] = kspace[..., 1::4] = 0
    xml = build_encoding_xml(
        (640, 368, 1), (320, 320, 1), [(280, 161.42, 4.5), (140, 140, 3)], centre=167
    )
    with h5py.File(tmp_path / "knee.h5", "w") as file:
        file["kspace"], file["ismrmrd_header"] = kspace, build_header_xml(xml).encode()
        file["mask"], file.attrs["patient_id"] = np.arange(368) % 4 != 1, "abc"
    scan = open_kspace(tmp_path / "knee.h5")
    assert (scan.format, scan.header.patient, scan.kept) == ("fastMRI", "abc", (320, 320))
    assert scan.header.spacing_mm == (3, 0.4375, 0.4375)
    actual, kspace = stack_slices(scan), kspace.reshape(2, -1, 640, 368)
    np.testing.assert_array_equal(actual.any(2), kspace.any(2))
    expected = apply_centred_transform(np.fft.ifftn, kspace)[..., 160:480, :]
    assert abs(apply_centred_transform(np.fft.ifftn, actual) - expected).max() < 1e-5


def test_reads_records_through_external_link(save_ismrmrd, tmp_path):
    save_ismrmrd(create_line_records(KSPACE), group="scan")
    with h5py.File(tmp_path / "link.h5", "w") as file:
        for name in ("data", "xml"):
            file[f"dataset/{name}"] = h5py.ExternalLink("raw.h5", f"scan/{name}")
    np.testing.assert_array_equal(stack_slices(open_kspace(tmp_path / "link.h5")), KSPACE[None])
