import shutil

import numpy as np
import pydicom
import pytest
import torch
from pydicom.data import get_testdata_file

from ddl_torch.data import DataSettings, TrainingBatches, build_evaluation_batch, load_split
from ddl_torch.errors import InputError
from ddl_torch.tasks import Mri, SuperResolution, build_task


def list_subject_names(split):
    return [sorted(subject.name for subject in part) for part in split.get_sets().values()]


def read_split(path, task="ct_few_view", **settings):
    return load_split(DataSettings(path=str(path), **settings), build_task(task), seed=0)


def test_every_subject_is_in_exactly_one_set(ct_directory):
    train, validation, test = list_subject_names(read_split(ct_directory))
    assert (len(train), len(validation), len(test)) == (3, 1, 1)
    assert sorted(train + validation + test) == ["adams", "baker", "clark", "davis", "evans"]


def test_assigns_named_subjects_to_configured_sets(ct_directory):
    split = read_split(ct_directory, validation=["evans"], test=["adams", "clark"])
    assert list_subject_names(split) == [["baker", "davis"], ["evans"], ["adams", "clark"]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"validation": ["evans"], "test": ["evans"]}, "evans is in both"),
        ({"test": ["evens"]}, "did you mean evans"),
        ({"test": ["adams", "baker", "clark", "davis", "evans"]}, "no subject to train on"),
    ],
)
def test_rejects_invalid_split(ct_directory, settings, message):
    with pytest.raises(InputError, match=message):
        read_split(ct_directory, **settings)


def test_rejects_duplicate_scan_across_sets(ct_directory):
    shutil.copy(ct_directory / "adams.nii.gz", ct_directory / "frost.nii.gz")
    with pytest.raises(InputError, match="repeats pixels"):
        read_split(ct_directory, test=["frost"])


def test_splits_single_subject_by_slice_with_warning(ct_directory):
    split = read_split(ct_directory / "adams.nii.gz")
    assert [part[0].slices[0].index for part in split.get_sets().values()] == [0, 1, 2]
    assert "Too few subjects" in split.remarks[0]


def test_clamps_padding_and_excludes_empty_slices(tmp_path, create_body_phantom, write_nifti):
    hu = 2000 * torch.cat([create_body_phantom(seed=seed) for seed in range(4)])[:, 0] - 1000
    hu[0], hu[:, :2] = -1000, -3024
    split = read_split(write_nifti(tmp_path / "scan.nii", hu))
    slice_record = split.train[0].slices[0]
    assert slice_record.index == 1
    np.testing.assert_allclose(
        slice_record.load_pixels(), (hu[1].clamp(min=-1000) + 1000) / 2000, atol=1e-6
    )


def test_selects_task_modality(ct_directory, create_body_phantom, write_nifti):
    write_nifti(ct_directory / "adams_T1w.nii", 700 * create_body_phantom(seed=99)[0])
    split = read_split(ct_directory, test=["adams"])
    assert [path.name for path in split.test[0].paths] == ["adams.nii.gz"]


def test_measurement_is_independent_of_other_subjects(ct_directory):
    def simulate_kspace():
        (subject,) = read_split(ct_directory, test=["clark"]).test
        task = Mri(mask="random", acceleration=2, calibration=12)
        return (
            build_evaluation_batch(subject, subject.slices[1], task, 0).measure().measurement.data
        )

    before = simulate_kspace()
    (ct_directory / "adams.nii.gz").unlink()
    assert torch.equal(simulate_kspace(), before)


def test_training_batch_is_determined_by_index(ct_directory):
    settings, task = DataSettings(crop=24, shrink=0.5), SuperResolution(vary={"scale": [2, 3]})
    batches = TrainingBatches(read_split(ct_directory).train, task, settings, 4, seed=0)
    initial_batches = [batches[index] for index in range(8)]
    assert torch.equal(batches[2].images, initial_batches[2].images)
    assert not torch.equal(initial_batches[0].images, initial_batches[1].images)
    assert {batch.task.scale for batch in initial_batches} == {2, 3}


def test_groups_public_mri_volumes_into_16_subjects(real_data):
    actual_names = [
        name for part in list_subject_names(read_split(real_data / "mri", "mri")) for name in part
    ]
    head_names = [f"patient{index:02d}" for index in (1, 3, 4, 12, 19, 20)]
    assert sorted(actual_names) == head_names + [f"sub-{index}" for index in range(52, 62)]


def test_excludes_and_reports_masks_and_small_images(
    ct_directory, create_body_phantom, write_nifti
):
    write_nifti(ct_directory / "adams_seg.nii", create_body_phantom()[0] > 0)
    write_nifti(ct_directory / "icon.nii", create_body_phantom((16, 16))[0])
    split = read_split(ct_directory, "sr")
    assert sum(map(len, list_subject_names(split))) == 5
    assert "masks and segmentations (1); images under 24 pixels a side (1)" in split.remarks[0]


def test_rejects_dicom_patient_in_training_and_test_paths(ct_directory, tmp_path):
    for index, directory in enumerate([ct_directory / "first", tmp_path / "site" / "second"]):
        image = pydicom.dcmread(get_testdata_file("CT_small.dcm", download=False))
        image.RescaleIntercept = -1024 + index
        directory.mkdir(parents=True)
        image.save_as(directory / "slice.dcm")
    with pytest.raises(InputError, match="first is in both"):
        read_split(ct_directory, test_path=str(tmp_path / "site"))
