import struct
import sys

import numpy as np
import pytest

from ddl_torch.errors import InputError
from ddl_torch.io import detect_input_kind, open_kspace
from ddl_torch.messages import WarningMessage

twixtools = pytest.importorskip("twixtools")

KSPACE = np.random.default_rng(0).standard_normal((2, 6, 16, 2), np.float32).view("c8")[..., 0]
PROTOCOL = """### ASCCONV BEGIN ###
sKSpace.lBaseResolution = 8
sKSpace.lPhaseEncodingLines = 6
sKSpace.ucTrajectory = {trajectory}
sRXSPEC.alDwellTime[0] = 240000
sSliceArray.asSlice[0].dThickness = 5
sSliceArray.asSlice[0].dPhaseFOV = 12
sSliceArray.asSlice[0].dReadoutFOV = 16
{settings}

### ASCCONV END ###
"""


def create_record(samples, line=0, *flags):
    acquisition = twixtools.mdb.Mdb_local(np.ascontiguousarray(samples))
    acquisition.mdh.Counter.Lin, acquisition.mdh.CenterLin, acquisition.mdh.CenterCol = line, 3, 8
    for flag in flags:
        acquisition.add_flag(flag)
    return acquisition


def save_twix(path, *measurements, trajectory="0x1", settings="", parameters=""):
    text = (PROTOCOL.format(trajectory=trajectory, settings=settings) + parameters).encode()
    text = b"MeasYaps\0" + struct.pack("<I", len(text)) + text
    header = np.frombuffer(struct.pack("<II", 8 + len(text), 1) + text, "S1")
    twixtools.write_twix([{"hdr_str": header, "mdb": list(m)} for m in measurements], str(path))
    return path


def create_line_records():
    return [create_record(KSPACE[:, line], line) for line in range(6)]


def test_reads_last_measurement_with_noise_from_adjustment(tmp_path):
    noise = np.tile(np.array([[1, 1], [2, -2]], "c8"), 8)
    adjustment = [create_record(noise, 0, "NOISEADJSCAN"), create_record(9 * KSPACE[:, 0])]
    non_image_records = [
        create_record(9 * KSPACE[:, 0], 3, "PHASCOR"),
        create_record(KSPACE[:, 0], 3, "PATREFSCAN"),
    ]
    path = save_twix(tmp_path / "a.dat", adjustment, create_line_records() + non_image_records)
    scan = open_kspace(path, oversampling=1)
    ((kspace, reference),) = scan.slices()
    assert (detect_input_kind(path), scan.format) == ("kspace", "Siemens")
    np.testing.assert_array_equal(kspace, KSPACE)
    np.testing.assert_array_equal(reference[:, 3], KSPACE[:, 0])
    np.testing.assert_allclose(scan.noise_covariance, np.diag([2, 8]))
    header = open_kspace(path).header
    assert (header.shape, header.spacing_mm) == ((1, 6, 8), (5, 2, 2))


def test_reads_echo_timing_and_table_offset(tmp_path):
    records = create_line_records() + create_line_records()
    for index, acquisition in enumerate(records):
        acquisition.mdh.Counter.Eco, acquisition.mdh.SliceData.Quaternion[0] = index // 6, 1
    settings = "alTR[0] = 40000\nalTE[0] = 2500\nalTE[1] = 7500\nalTE[2] = 9000\n"
    settings += "adFlipAngleDegree[0] = 15\nlScanRegionPosTra = -120\n"
    header = open_kspace(save_twix(tmp_path / "a.dat", records, settings=settings)).header
    assert [
        (volume.echo_number, volume.echo_time_ms, volume.repetition_time_ms, volume.flip_angle_deg)
        for volume in header.volume_metadata
    ] == [(1, 2.5, 40, 15), (2, 7.5, 40, 15)]
    assert (header.origin[2], header.slice_thickness_mm) == (-120, 5)


def test_free_counter_defines_volumes(tmp_path):
    second_volume = [create_record(2 * KSPACE[:, line], line) for line in range(6)]
    for acquisition in second_volume:
        acquisition.mdh.Counter.Idc = 1
    scan = open_kspace(
        save_twix(tmp_path / "a.dat", create_line_records() + second_volume), oversampling=1
    )
    np.testing.assert_array_equal(
        [raw_slice.kspace for raw_slice in scan.slices()], [KSPACE, 2 * KSPACE]
    )


def test_applies_raw_data_correction_factors(tmp_path):
    records = create_line_records()
    records[3] = create_record(KSPACE[:, 3] / np.array([[2 - 0.5j], [4]]), 3, "RAWDATACORRECTION")
    parameters = (
        '<ParamDouble."dRawDataCorrectionFactorIm"> { <Precision> 6 } } } '
        '{ { { "H1" } { 9.5 } { 2.0 } { -0.5 } } { { "H2" } { 9.1 } { 4.0 } { } } }'
    )
    scan = open_kspace(
        save_twix(tmp_path / "a.dat", records, parameters=parameters), oversampling=1
    )
    np.testing.assert_allclose(next(scan.slices()).kspace, KSPACE, rtol=1e-6)
    notes = open_kspace(save_twix(tmp_path / "b.dat", records)).notes
    assert any(isinstance(note, WarningMessage) and "correction" in note for note in notes)


def test_rejects_premature_end_flag(tmp_path):
    path = save_twix(tmp_path / "a.dat", create_line_records())
    data = bytearray(path.read_bytes())
    # The samples follow a scan header of 192 bytes and a channel header of 32.
    scan_header = data.index(KSPACE[0, 4].tobytes()) - 224
    data[scan_header + twixtools.mdh_def.Scan_header.EvalInfoMask.offset] |= 1
    path.write_bytes(data)
    with pytest.raises(InputError, match="record 5 is an end record"):
        open_kspace(path)


def test_rejects_radial_corrupt_truncated_and_foreign_files(tmp_path):
    with pytest.raises(InputError, match="radial"):
        open_kspace(save_twix(tmp_path / "radial.dat", create_line_records(), trajectory="0x2"))
    path = save_twix(tmp_path / "a.dat", create_line_records())
    (tmp_path / "b.dat").write_bytes(path.read_bytes().replace(b"Lines = 6", b"Lines = ?"))
    with pytest.raises(InputError, match=r"b\.dat cannot be read"):
        open_kspace(tmp_path / "b.dat")
    path.write_bytes(path.read_bytes()[:-1500])
    with pytest.raises(InputError, match="cut short"):
        open_kspace(path)
    path.write_text("1 2 3\n" * 50)
    with pytest.raises(InputError, match="not Siemens raw data"):
        open_kspace(path)


def test_missing_twixtools_reports_install_command(tmp_path, monkeypatch):
    (tmp_path / "a.dat").touch()
    monkeypatch.setitem(sys.modules, "twixtools", None)
    with pytest.raises(InputError, match="pip install twixtools"):
        open_kspace(tmp_path / "a.dat")


def test_samples_and_geometry_match_twixtools(real_data):
    path = real_data / "kspace/twix_phantom2/gre.dat"
    (twixtools_measurement,) = twixtools.read_twix(str(path), verbose=False)
    scan = open_kspace(path, oversampling=1)
    expected = np.stack([acquisition.data for acquisition in twixtools_measurement["mdb"]], 1)
    np.testing.assert_array_equal(next(scan.slices()).kspace, expected)
    header, (geometry,) = open_kspace(path).header, twixtools_measurement["geometry"]
    assert (header.shape, header.spacing_mm) == ((1, 160, 160), (4, 1.25, 1.25))
    np.testing.assert_allclose(header.directions[:, 1:], geometry.prs_to_pcs()[:, :2], atol=1e-5)
    centre = header.origin + header.directions @ (0, 100, 100)
    np.testing.assert_allclose(centre, geometry.offset, atol=1e-3)
    assert (
        header.frame_of_reference_uid == twixtools_measurement["hdr"]["Meas"]["tFrameOfReference"]
    )
    (volume,) = header.volume_metadata
    assert (volume.echo_time_ms, volume.repetition_time_ms, volume.flip_angle_deg) == (3, 10, 15)
    assert not any(isinstance(note, WarningMessage) for note in header.notes)


def test_reads_vb17_layout(tmp_path):
    text = PROTOCOL.format(trajectory=1, settings="").ljust(10_000).encode()
    text = b"MeasYaps\0" + struct.pack("<I", len(text)) + text
    parts = [struct.pack("<II", 8 + len(text), 1), text]
    for line, coil in np.ndindex(6, 2):
        header = twixtools.mdh_def.VB17_header(SamplesInScan=16, UsedChannels=2, CenterLin=3)
        header.Counter.Lin, header.CenterCol = line, 8
        parts += [bytes(header), KSPACE[coil, line].tobytes()]
    (tmp_path / "a.dat").write_bytes(b"".join(parts))
    scan = open_kspace(tmp_path / "a.dat", oversampling=1)
    np.testing.assert_array_equal(next(scan.slices()).kspace, KSPACE)
    assert any(isinstance(note, WarningMessage) and "ACQEND" in note for note in scan.notes)
    (tmp_path / "a.dat").write_bytes(b"".join(parts[:-4]) + parts[-4][:50])
    with pytest.raises(InputError, match="cut short"):
        open_kspace(tmp_path / "a.dat")
