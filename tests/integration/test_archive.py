import csv
from pathlib import Path

import nibabel
import numpy as np
import pytest
from PIL import Image


@pytest.fixture
def scan_directory(tmp_path, create_body_phantom, write_nifti):
    noise = np.random.default_rng(0).normal(0, 15, (9, 60, 64))
    volume = np.rint(2000 * create_body_phantom((60, 64))[0].numpy() + noise)  # some are -0.0
    write_nifti(tmp_path / "Müller^Anna, (a=1)" / "jaw.nii", volume)
    return tmp_path / "Müller^Anna, (a=1)"


def test_pack_verify_list_and_unpack(ddl, scan_directory):
    (scan_directory / "bell\a").write_text("x")
    assert "lossless, verified" in ddl("archive", "pack", scan_directory, "-o", "a.ddla").out
    assert "sound; 2 files, identical" in ddl("archive", "verify", "a.ddla").out
    listing = ddl("archive", "list", "a.ddla").out
    assert "exact  jaw.nii" in listing
    assert "\a" not in listing
    assert ddl("archive", "unpack", "a.ddla", "-o", "back").status == 0
    assert Path("back/jaw.nii").read_bytes() == (scan_directory / "jaw.nii").read_bytes()


@pytest.mark.parametrize("flags", [("--max-error", 4), ("--psnr", 45), ("--scale", 2)])
def test_lossy_pack_prints_measured_errors(flags, ddl, scan_directory):
    stdout = ddl("archive", "pack", scan_directory, "-o", "a.ddla", *flags).out
    assert "1 of them lossy" in ddl("archive", "unpack", "a.ddla", "-o", "back").out
    before, after = (
        nibabel.load(directory / "jaw.nii").get_fdata()
        for directory in (scan_directory, Path("back"))
    )
    rmse, worst_error = np.sqrt(np.mean((after - before) ** 2)), np.abs(after - before).max()
    assert f"RMSE {rmse:.3g} and worst error {worst_error:g} grey levels" in stdout


def test_corruption_gives_nonzero_status_with_skip_damaged(ddl, scan_directory):
    (scan_directory / "notes").write_text("x")
    ddl("archive", "pack", scan_directory, "-o", "a.ddla", "--max-error", 1)
    with Path("a.ddla").open("r+b") as file:
        file.seek(200)
        file.write(b"damage")
    for arguments in (("verify",), ("unpack", "-o", "back", "--skip-damaged")):
        result = ddl("archive", *arguments, "a.ddla")
        assert result.status != 0
        assert "jaw.nii" in result.err
    assert [path.name for path in Path("back").iterdir()] == ["notes"]


def test_trial_predicts_archive_size_and_errors(ddl, scan_directory):
    assert (
        "worst error" in ddl("archive", "trial", scan_directory, "--max-error", 4, "--scale", 2).out
    )
    with Path("ddl-trial/trial.csv").open() as file:
        lossless, bounded, downscaled, equal_psnr = csv.DictReader(file)
    assert (float(lossless["worst_error"]), float(bounded["worst_error"])) == (0, 4)
    assert float(equal_psnr["psnr"]) >= float(downscaled["psnr"])
    ddl("archive", "pack", scan_directory, "-o", "a.ddla", "--max-error", 4)
    assert int(bounded["bytes"]) == pytest.approx(Path("a.ddla").stat().st_size, rel=0.05)
    with Image.open("ddl-trial/errors.png") as figure:
        assert np.ptp(np.asarray(figure.convert("L"))) > 200


@pytest.mark.parametrize("output", ["new/", "old"])
def test_archive_in_output_directory_is_named_after_source(ddl, output):
    for name in ("old", "scans.2024"):
        Path(name).mkdir()
    Path("scans.2024/a.txt").write_text("a")
    expected = Path(output, "scans.2024.ddla")
    assert ddl("archive", "pack", "scans.2024/", "-o", output).out.startswith(
        f"{expected}: 1 files"
    )
    assert ddl("archive", "verify", expected).status == 0
