"""Masks, measured and paired files, outer axes and readers' warnings in training data."""

import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from ddl_torch.data import DataSettings, build_evaluation_batch, load_split, loading
from ddl_torch.data.simulation import describe_simulation
from ddl_torch.experiments.run_directory import print_data_messages
from ddl_torch.io import create_blank_scan
from ddl_torch.messages import DataWarning, WarningMessage
from ddl_torch.preprocessing.cbct_classification import attach_volume
from ddl_torch.preprocessing.subject_identification import is_annotation
from ddl_torch.tasks import build_task
from ddl_torch.training import ScanDataModule


def read_split(path, task="sr", **task_settings):
    return load_split(DataSettings(path=str(path)), build_task(task, task_settings), seed=0)


def list_warnings(split):
    return [remark for remark in split.remarks if isinstance(remark, WarningMessage)]


def create_values(kind, image):
    noise = np.random.default_rng(0).normal(0, 8, image.shape)
    labels = np.digitize(image, [0.1, 0.45, 0.6])
    return {
        "ct": np.round(2000 * image - 1000),
        "mr": np.abs(700 * image + noise).round(),
        "skull-stripped": np.abs(100 * image + noise).round() * (image > 0),
        "phantom": np.round(255 * image / image.max()),
        "binary": labels > 0,
        "labels": labels,
        "8-bit labels": 63 * labels,
        "soft mask": gaussian_filter(1.0 * (labels > 0), 0.5),
    }[kind]


@pytest.mark.parametrize(
    ("name", "modality", "kind", "expected"),
    [
        ("Pancreatic-CT-CBCT-SEG/001/scan.nii", None, "ct", False),
        ("p1/CT HEAD W MASK", "CT", "ct", False),
        ("VS-SEG-001/t1.nii", None, "mr", False),
        ("VS-SEG-001/t1.nii", None, "phantom", False),
        ("VS-SEG-001", "MR", "phantom", False),
        ("masks/brain_mask.nii", None, "skull-stripped", False),
        ("p1/tumour.nii", None, "binary", True),
        ("p1/organs.nii", None, "labels", True),
        ("ground/001.png", None, "8-bit labels", True),
        ("p1/liver_mask.nii", None, "soft mask", True),
        ("p1/series7", "MR", "binary", True),
        ("p1/series7", "SEG", "mr", True),
    ],
)
def test_detects_masks_by_modality_and_values(create_body_phantom, name, modality, kind, expected):
    values = create_values(kind, create_body_phantom((95, 82))[0].numpy()).astype(np.float32)
    header = replace(
        create_blank_scan(values.shape, (1, 1, 1), modality=modality), path=Path("r", name)
    )
    assert is_annotation(attach_volume(header, values), Path("r")) == expected


def test_excludes_colour_coded_mask(ct_directory, create_body_phantom):
    colours = np.uint8([[0, 0, 0], [255, 0, 0], [0, 200, 30], [9, 9, 250]])
    labels = create_values("labels", create_body_phantom((95, 82))[0, 0].numpy())
    Image.fromarray(colours[labels]).save(ct_directory / "adams_mask.png")
    assert "masks and segmentations (1)" in read_split(ct_directory).remarks[0]


@pytest.mark.parametrize(("sigma", "expected"), [(10, 0), (20, 1)])
def test_warns_about_noisier_copy(tmp_path, create_body_phantom, write_nifti, sigma, expected):
    rng = np.random.default_rng(0)
    for seed in range(3):
        values = 2000 * create_body_phantom((95, 82), seed)[0].numpy() - 1000
        write_nifti(tmp_path / f"p{seed}" / "a.nii", rng.normal(values, 10))
    copy = write_nifti(tmp_path / "p2" / "b.nii", rng.normal(values, sigma))
    split = read_split(tmp_path)
    assert len(list_warnings(split)) == expected
    assert [text.partition(": a noisier copy")[0] for text in split.file_warnings] == [
        str(copy)
    ] * expected


def test_warns_about_degraded_file_name(ct_directory):
    assert not list_warnings(read_split(ct_directory))
    (ct_directory / "adams.nii.gz").rename(ct_directory / "adams_quarter_dose.nii.gz")
    (warning,) = list_warnings(read_split(ct_directory))
    assert "taken as a clean reference" in warning
    assert "adams" not in warning


def test_public_data_trigger_no_reference_warning(real_data):
    for name in ("diverse/ct", "sr/Set14"):
        split = read_split(real_data / name)
        assert not any("clean reference" in text for text in split.file_warnings), name
        assert not any("masks" in text for text in split.remarks), name


def test_reader_warnings_are_printed_and_issued(ct_directory, monkeypatch, capsys):
    def find_with_notes(root, find=loading.find_scans):
        notes = "a plain note", WarningMessage("a slice is missing")
        discovery = find(root)
        return replace(discovery, scans=[replace(scan, notes=notes) for scan in discovery.scans])

    monkeypatch.setattr(loading, "find_scans", find_with_notes)
    data = ScanDataModule(build_task("sr"), DataSettings(path=str(ct_directory)))
    print_data_messages(data)
    expected = f"warning: {ct_directory / 'adams.nii.gz'} and 4 more: a slice is missing"
    assert capsys.readouterr().err.splitlines()[-1] == expected
    with pytest.warns(DataWarning, match="a slice is missing"):
        data.setup("fit")


def test_simulation_description_names_phantoms():
    task = build_task("ct_few_view")
    text = describe_simulation(task, load_split(DataSettings(), task, seed=0))
    assert text.endswith("computes sinograms from generated phantoms.")


@pytest.fixture
def multi_echo_path(tmp_path, create_body_phantom, write_nifti):
    """One subject with 2 volumes of 7 slices. Pixel (22, 19) identifies the volume."""
    values = np.stack([create_body_phantom(seed=seed)[0, 0].numpy() for seed in range(14)]).reshape(
        2, 7, 45, 38
    )
    values[:, :, 22, 19] = [[0.25], [0.75]]
    return write_nifti(tmp_path / "p1.nii", 2000 * values - 1000)


def test_slabs_stay_inside_one_volume(multi_echo_path):
    task = build_task("mri", {"slices": 4})
    (subject,) = load_split(DataSettings(path=str(multi_echo_path)), task, seed=0).train
    markers = [
        build_evaluation_batch(subject, slice_record, task, 0)
        .images[0, 0, :, 22, 19]
        .unique()
        .tolist()
        for slice_record in subject.slices
    ]
    assert markers == [[0.25]] * 5 + [[0.75]] * 5


def test_single_subject_holds_out_the_same_positions_of_all_volumes(multi_echo_path):
    parts = read_split(multi_echo_path).get_sets().values()
    indices = [[slice_record.index for slice_record in subject.slices] for (subject,) in parts]
    assert indices == [[0, 1, 2, 3, 4, 7, 8, 9, 10, 11], [5, 12], [6, 13]]


def test_virtual_cbct_simulates_volumes_independently(multi_echo_path, tmp_path, write_nifti):
    read = partial(read_split, task="cbct_sr", views=12, min_max=False)
    second_volume = np.stack(list(loading.find_scans(multi_echo_path).scans[0].slices()))[7:]
    single_volume_slice = (
        read(write_nifti(tmp_path / "alone.nii", second_volume)).train[0].slices[0]
    )
    multi_volume_slice = read(multi_echo_path).train[0].slices[5]
    np.testing.assert_array_equal(
        multi_volume_slice.load_pixels(), single_volume_slice.load_pixels()
    )


def test_slice_store_file_is_unlinked(ct_directory, tmp_path, monkeypatch):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    slice_record = read_split(ct_directory).train[0].slices[0]
    assert slice_record.load_pixels().any()
    assert (list(directory.iterdir()), os.fstat(slice_record.store.descriptor).st_nlink) == ([], 0)
