from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ddl_torch.errors import InputError
from ddl_torch.io import create_blank_scan, find_scans
from ddl_torch.preprocessing.subject_identification import infer_subject_names


def infer_names(paths, patients=None, pattern=None):
    header, root = create_blank_scan((1, 8, 8), (1, 1, 1)), Path("/study")
    scans = [
        replace(header, path=root / path, patient=patient)
        for path, patient in zip(paths, patients or [None] * len(paths), strict=True)
    ]
    return infer_subject_names([(scan, root) for scan in scans], pattern)


@pytest.mark.parametrize(
    "expected",
    [
        {"sub-01/ses-1/anat/sub-01_T1w.nii.gz": "sub-01", "sub-01_ses-2_T2w.nii": "sub-01"},
        {"heads/patient01/T1W.nii": "patient01", "brains/sub-52_T1w.nii": "sub-52"},
        {"slices/lung_113.nii": "lung_113", "volumes/lung_113.nii": "lung_113"},
        {"case_001_0000.nii": "case_001", "case_001_0001.nii": "case_001"},
        {"smith/pre.nii": "smith", "smith/post.nii": "smith", "jones/pre.nii": "jones"},
        {"smith/ct.nii": "smith", "smith/mr.nii": "smith", "jones/image.nii": "jones"},
        {"smith/001.png": "smith", "smith/002.png": "smith", "jones/001.png": "jones"},
        {"smith/IM0001.png": "smith", "smith/IM0002.png": "smith", "jones/IM0001.png": "jones"},
        {"p1_slice_003.png": "p1", "p1_slice_004.png": "p1", "p2_slice_003.png": "p2"},
        {
            "patient00_a.nii": "patient00",
            "patient00_b.nii": "patient00",
            "patient01.nii": "patient01",
        },
        {"p01_001.png": "p01", "p01_002.png": "p01", "nsclc_r01_001.nii": "nsclc_r01_001"},
        {"pre/smith.nii": "smith", "post/smith.nii": "smith", "pre/jones.nii": "jones"},
        {"2023/smith.nii": "smith", "2024/smith.nii": "smith", "2024/jones.nii": "jones"},
        {"smith/left.nii": "smith", "smith/right.nii": "smith", "head/cranium.nii": "cranium"},
        {"baby.png": "baby", "bird.png": "bird", "t12.png": "t12"},
    ],
)
def test_infers_subjects_from_common_layouts(expected):
    assert dict(zip(expected, infer_names(list(expected)), strict=True)) == expected


def test_groups_dicom_series_by_patient_id():
    assert infer_names(["visit a", "visit b"], ["P", "P"]) == ["visit a", "visit a"]
    assert infer_names(["site1/a", "site1/b"], ["P", "Q"]) == ["P", "Q"]


def test_pattern_overrides_inferred_names():
    assert infer_names(["site1/a-x.nii", "site1/b-x.nii"], pattern=r"/(\w+)-") == ["a", "b"]


def test_ambiguous_layout_requires_pattern():
    with pytest.raises(InputError, match="subject_pattern"):
        infer_names(["early/smith.nii", "late/smith.nii"])


@pytest.mark.parametrize("name_template", ["{}.png", "head{:03}.png", "ann/head{}.png"])
def test_groups_slice_series_but_not_unrelated_images(tmp_path, create_body_phantom, name_template):
    first, last = (create_body_phantom(seed=seed)[0, 0].numpy() for seed in (0, 1))
    slices = [first + fraction * (last - first) for fraction in np.linspace(0, 1, 12)]
    unrelated = [create_body_phantom(seed=seed)[0, 0].numpy() for seed in range(12)]
    for root, images, expected_count in (
        (tmp_path / "a", slices, 1),
        (tmp_path / "b", unrelated, 12),
    ):
        for index, image in enumerate(images):
            (path := root / name_template.format(index)).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(255 * image)).save(path)
        assert (
            len(set(infer_subject_names([(scan, root) for scan in find_scans(root).scans])))
            == expected_count
        )
