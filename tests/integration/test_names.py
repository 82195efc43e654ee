"""File names, which may identify patients and need not be valid UTF-8."""

import os
import re
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode file names")
def test_latin1_file_name_works_in_inspect_infer_and_train(ddl, ct_directory):
    sys.stderr.reconfigure(errors="backslashreplace")  # Python's default, but not pytest's
    name = os.fsdecode("Jürgen.nii.gz".encode("latin-1"))
    path = (ct_directory / "adams.nii.gz").rename(ct_directory / name)
    assert "scans: 5" in ddl("inspect", ct_directory).out
    assert ddl("infer", "bicubic", path, "-o", name).status == 0
    assert ddl("train", "method=bicubic", f"data.path={ct_directory}", "out=run").status == 0
    assert "rgen.nii.gz" in Path("run/private/subjects.csv").read_text(encoding="utf-8")


def test_multirun_config_is_written_to_private_directory(ddl, ct_directory):
    ddl("train", "-m", "method=bicubic", "seed=0,1", f"data.path='{ct_directory}'", "out=run")
    files_with_names = [p for p in Path().rglob("*") if p.is_file() and b"Anna" in p.read_bytes()]
    assert Path("run/private/multirun.yaml") in files_with_names
    assert all("private" in path.parts for path in files_with_names)


def test_inspect_accepts_its_suggested_subject_pattern(ddl, create_body_phantom, write_nifti):
    for name in ("ann/left", "ann/right", "bob/left"):
        write_nifti(Path(f"scans/{name}.nii"), create_body_phantom()[0].numpy())
    last_line = ddl("inspect", "scans").out.splitlines()[-1]
    assert "subjects: unknown" in last_line
    pattern = last_line.partition("such as '")[2].partition("'")[0]
    output = ddl("inspect", "scans", f"data.subject_pattern={pattern}").out
    assert re.findall(r"subject (\w+):", output) == ["ann", "ann", "bob"]
    assert "not a regular expression" in ddl("inspect", "scans", "data.subject_pattern=(").err
