from dataclasses import replace

import pytest

from ddl_torch.io import create_blank_scan, find_scans
from ddl_torch.preprocessing.cbct_classification import classify_origin
from ddl_torch.preprocessing.intensity_window import Window, find_window

REAL, VIRTUAL, PLAIN = "real CBCT", "virtual CBCT", "plain CT"


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("p1.nii", {}, VIRTUAL),
        ("p1_cb02.nii", {}, REAL),
        ("CBCT/p1.nii", {}, REAL),
        ("cbct/p1/ct.nii", {}, VIRTUAL),
        ("Pancreatic-CT-CBCT/p1.nii", {}, VIRTUAL),
        ("acb1.nii", {}, VIRTUAL),
        ("p1.nii", {"mm": (0.3, 0.3, 0.3)}, REAL),
        ("p1.nii", {"hu": False}, REAL),
        ("p1/T1.nii", {"hu": False}, None),
        ("p1.nii", {"mm": (15, 1, 1)}, PLAIN),
        ("p1_cbct.nii", {"mm": (15, 1, 1)}, REAL),
        ("p1.nii", {"source": "cbct"}, REAL),
        ("p1_cbct.nii", {"source": "ct"}, VIRTUAL),
        ("site2/p1.nii", {"pattern": "site2/"}, REAL),
        ("site1/p1_cbct.nii", {"pattern": "site2/"}, VIRTUAL),
    ],
)
def test_classifies_origin_from_evidence_or_override(tmp_path, name, options, expected):
    root = tmp_path / "cbct_project" / "scans"  # Directories above `root` are ignored.
    scan = replace(create_blank_scan((9, 40, 30), options.get("mm", (2, 1, 1))), path=root / name)
    window = Window(0, 1, hounsfield=options.get("hu", True))
    source, pattern = options.get("source", "auto"), options.get("pattern")
    assert classify_origin(scan, root, window, source, pattern)[0] == expected


def test_detects_public_cbct_without_directory_name(real_data, tmp_path):
    for path in (real_data / "cbct").iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    origins = [
        classify_origin(s, tmp_path, find_window(s), "auto") for s in find_scans(tmp_path).scans
    ]
    assert [origin for origin, _ in origins] == [REAL] * 3
