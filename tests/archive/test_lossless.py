import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import uid

from ddl_torch.archive import contents, pack, unpack, verify
from ddl_torch.errors import InputError


@pytest.fixture
def check_round_trip(tmp_path, hash_tree):
    def check(directory):
        before = hash_tree(directory)
        packed = pack(directory, tmp_path / "a.ddla")
        unpack(tmp_path / "a.ddla", tmp_path / "out")
        assert hash_tree(tmp_path / "out") == before == hash_tree(directory)
        return packed

    return check


def list_encoded_files(tmp_path):
    return {file.name for file in contents(tmp_path / "a.ddla").files if file.planes}


def test_restores_directory_and_reports_total_sizes(source_directory, check_round_trip, tmp_path):
    packed = check_round_trip(source_directory)
    files = [path for path in source_directory.rglob("*") if path.is_file()]
    assert packed.source_bytes == sum(path.stat().st_size for path in files)
    assert packed.archive_bytes == (tmp_path / "a.ddla").stat().st_size
    assert len(list_encoded_files(tmp_path)) == 11
    assert len(verify(tmp_path / "a.ddla").files) == packed.files == len(files)


def test_restores_permissions_and_modification_times(source_directory, check_round_trip, tmp_path):
    (source_directory / "viewer.exe").chmod(0o700)
    (source_directory / "notes.txt").chmod(0o600)
    for name in ("notes.txt", "patient 1"):
        os.utime(source_directory / name, (1e9, 1e9))
    check_round_trip(source_directory)
    for name in ("viewer.exe", "notes.txt", "patient 1"):
        before, after = (source_directory / name).stat(), (tmp_path / "out" / name).stat()
        assert (after.st_mode, after.st_mtime_ns) == (before.st_mode, before.st_mtime_ns)


@pytest.mark.parametrize(
    ("name", "mode"), [(".", 0o700), ("patient 1", 0o700), ("notes.txt", 0o600)]
)
def test_private_source_gives_private_archive(
    source_directory, check_round_trip, tmp_path, name, mode
):
    (source_directory / name).chmod(mode)
    check_round_trip(source_directory)
    assert [(tmp_path / name).stat().st_mode & 0o077 for name in ("a.ddla", "out")] == [0, 0]


@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian]
)
def test_encodes_only_uncompressed_transfer_syntaxes(
    syntax, create_phantom, save_series, check_round_trip, tmp_path
):
    save_series(tmp_path / "in", create_phantom((3, 16, 16)), syntax)
    notes = check_round_trip(tmp_path / "in").notes
    assert (
        bool(notes) == (syntax != uid.ImplicitVRLittleEndian) != bool(list_encoded_files(tmp_path))
    )


def test_restores_malformed_dicom_files(create_phantom, save_series, check_round_trip, tmp_path):
    # The four bits above BitsStored are non-zero, as with embedded overlays.
    volume = create_phantom((6, 17, 15)).view(np.uint16)
    truncated, with_trailer, corrupt, *_ = save_series(
        tmp_path / "in", volume, BitsStored=12, HighBit=11
    )
    truncated.write_bytes(truncated.read_bytes()[:-100])
    shutil.copy(with_trailer, tmp_path / "in" / "copy")
    with_trailer.write_bytes(with_trailer.read_bytes() + b"left by a burner")
    corrupt.write_bytes(corrupt.read_bytes()[:140] + bytes(range(256)) * 4)
    check_round_trip(tmp_path / "in")
    assert list_encoded_files(tmp_path) == {"IM1", "IM2", "IM3", "IM5", "copy"}


@pytest.mark.parametrize(
    ("convert_volume", "is_encoded"),
    [
        (lambda volume: volume.astype(np.float32), True),
        (lambda volume: volume.astype(np.int32), True),
        (lambda volume: volume.astype(np.int32) << 12, False),
        (lambda volume: volume / np.float32(3), False),
        (lambda volume: np.where(volume > 0, volume, np.float32("nan")), False),
        (lambda volume: np.where(volume > 0, volume, np.float32("-0")), False),
    ],
)
def test_encodes_32_bit_nifti_only_if_values_are_16_bit_integers(
    convert_volume, is_encoded, create_phantom, save_nifti, check_round_trip, tmp_path
):
    save_nifti(tmp_path / "in" / "a.nii", convert_volume(create_phantom((3, 16, 16))))
    check_round_trip(tmp_path / "in")
    assert bool(list_encoded_files(tmp_path)) == is_encoded


def test_restores_pydicom_sample_files(check_round_trip, tmp_path):
    shutil.copytree(Path(pydicom.__file__).parent / "data" / "test_files", tmp_path / "in")
    check_round_trip(tmp_path / "in")
    assert {"CT_small.dcm", "MR_small_bigendian.dcm"} <= list_encoded_files(tmp_path)


def test_restores_non_utf8_and_special_file_names(check_round_trip, tmp_path):
    (directory := tmp_path / "in").mkdir()
    for name in (os.fsdecode(b"M\xfcller"), "two\nlines", "back\\slash", "-rf", "x" * 255):
        (directory / name).write_text("text")
    check_round_trip(directory)


def test_restores_files_that_span_several_blocks(
    create_phantom, save_nifti, check_round_trip, tmp_path
):
    save_nifti(tmp_path / "in" / "long.nii", create_phantom((300, 8, 8)))
    (tmp_path / "in" / "noise").write_bytes(np.random.default_rng(0).bytes(9_000_000))
    assert check_round_trip(tmp_path / "in").archive_bytes < 9_050_000


def test_follows_symlinks_and_reports_skipped_entries(source_directory, tmp_path):
    (tmp_path / "outside").write_text("kept")
    (source_directory / "link").symlink_to(tmp_path / "outside")
    (source_directory / "broken").symlink_to("nowhere")
    (source_directory / "empty" / "loop").symlink_to(source_directory)
    os.mkfifo(source_directory / "pipe")
    (note,) = pack(source_directory, tmp_path / "a.ddla").notes
    assert all(name in note for name in ("broken", "empty/loop", "pipe"))
    unpack(tmp_path / "a.ddla", tmp_path / "out")
    assert not (tmp_path / "out" / "link").is_symlink()
    assert (tmp_path / "out" / "link").read_text() == "kept"


def test_only_extracts_selected_paths(source_directory, hash_tree, tmp_path):
    pack(source_directory, archive_path := tmp_path / "a.ddla")
    unpack(archive_path, tmp_path / "out", only=["patient 2/", "patient 1/IM4"])
    expected_names = {"patient 1", "patient 1/IM4", "patient 2", "patient 2/scan.nii"}
    assert hash_tree(tmp_path / "out") == {
        name: hash_tree(source_directory)[name] for name in expected_names
    }
    with pytest.raises(InputError, match="holds no 'patient'"):
        unpack(archive_path, tmp_path / "other", only=["patient"])


def test_only_normalises_unicode_and_suggests_close_names(hash_tree, tmp_path):
    stored_name = "2024/Jose\N{COMBINING ACUTE ACCENT}^Ruiz"
    for name in (stored_name, "2024/Lee"):
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / "in" / name / "IM1").write_text(name)
    pack(tmp_path / "in", archive_path := tmp_path / "a.ddla")
    unpack(archive_path, tmp_path / "out", only=["2024/Jos\xe9^Ruiz"])
    assert hash_tree(tmp_path / "out").keys() == {"2024", stored_name, f"{stored_name}/IM1"}
    for requested_name in ("lee", "in/2024/Lee", "2024/Lea"):
        with pytest.raises(InputError, match="did you mean '2024/Lee'"):
            unpack(archive_path, tmp_path / "other", only=[requested_name])


def test_real_cbct_archive_is_smaller_than_zip(real_data, check_round_trip, tmp_path):
    with zipfile.ZipFile(real_data / "cbct" / "pancreas_001_cb07_dicom.zip") as source:
        source.extractall(tmp_path / "in")
    assert (
        check_round_trip(tmp_path / "in").archive_bytes < 0.8 * Path(source.filename).stat().st_size
    )
