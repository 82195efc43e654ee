"""The shipped checkpoints, and agreement with published results."""

import csv
from itertools import islice

import numpy as np
import pytest
import torch

import ddl_torch
from ddl_torch._utils.resources import CHECKPOINT_DIRECTORY, list_shipped_checkpoints
from ddl_torch.cli.main import main
from ddl_torch.data import DataSettings
from ddl_torch.data.split import list_digests
from ddl_torch.experiments.demo import run_demo
from ddl_torch.experiments.tuning import tune_settings
from ddl_torch.io import read_scan
from ddl_torch.preprocessing.intensity_window import find_window
from ddl_torch.tasks import CbctSuperResolution, FewViewCt, Mri, Seed, SuperResolution
from ddl_torch.training import ScanDataModule


def read_summary(directory):
    return list(csv.DictReader((directory / "summary.csv").read_text().splitlines()))


def test_model_cards_state_parameter_and_step_counts():
    assert sum(path.stat().st_size for path in CHECKPOINT_DIRECTORY.iterdir()) < 25e6
    assert len(list_shipped_checkpoints()) >= 6
    for name, path in list_shipped_checkpoints().items():
        model, card = ddl_torch.load(name), path.with_suffix(".md").read_text(encoding="utf-8")
        assert not model.get_privacy_warnings()
        assert f"{model.count_parameters():,} " in card
        assert f"{model.provenance.steps:,} steps" in card


def test_demo_trained_models_outperform_classical_methods(tmp_path):
    assert "data:image/png" in run_demo(tmp_path).read_text(encoding="utf-8")
    rows = read_summary(tmp_path)
    assert {row["kind"] for row in rows} == {"classical", "dictionary", "learned"}
    baselines = [row["method"] for row in rows if row["verdict"] == "baseline"]
    assert baselines == ["tv", "tv", "bicubic", "bicubic"]
    for row in (row for row in rows if row["kind"] != "classical"):
        classical_rows = [
            r for r in rows if (r["comparison"], r["kind"]) == (row["comparison"], "classical")
        ]
        assert (
            float(row["psnr"]) > max(float(classical["psnr"]) for classical in classical_rows) + 0.3
        ), row


@pytest.mark.parametrize(("scale", "published_psnr"), [(2, 33.66), (3, 30.39), (4, 28.42)])
def test_bicubic_matches_published_psnr_on_set5(
    real_data, tmp_path, monkeypatch, scale, published_psnr
):
    monkeypatch.setenv("DDL_DATA", str(real_data))
    options = ["methods=[bicubic]", f"task.scale={scale}", f"out={tmp_path}"]
    assert main(["compare", "experiment=compare_set5", *options]) == 0
    assert float(read_summary(tmp_path)[0]["psnr"]) == pytest.approx(published_psnr, abs=0.015)


def test_ksvd_pair_matches_published_psnr_on_set5(real_data, tmp_path, monkeypatch):
    monkeypatch.setenv("DDL_DATA", str(real_data))
    options = ["methods=[dual_dictionary_paper]", f"out={tmp_path}"]
    assert main(["compare", "experiment=compare_set5", *options]) == 0
    assert float(read_summary(tmp_path)[0]["psnr"]) > 35.7


def test_sr_checkpoints_gain_4_db_on_held_out_ct(real_data, compute_mean_psnr):
    subjects = {"validation": ["crlm_1004"], "test": ["crlm_1006", "nsclc_r01_001"]}
    settings = DataSettings(str(real_data / "ct/slices"), test_slices_per_subject=2, **subjects)
    data = ScanDataModule(SuperResolution(), settings)
    held_out = [batch.measure() for batch in data.test_dataloader()]
    bicubic = compute_mean_psnr(ddl_torch.load("bicubic"), held_out)
    assert compute_mean_psnr(ddl_torch.load("sr-vdsr"), held_out) > bicubic + 4.5
    assert compute_mean_psnr(ddl_torch.load("sr-lista"), held_out) > bicubic + 4


def test_cbct_checkpoints_outperform_bicubic_and_decrease_with_scale(real_data, compute_mean_psnr):
    scan = read_scan(real_data / "cbct/catphan_dicom.zip")
    image = find_window(scan).apply_clamped(next(islice(scan.slices(), 20, None)))
    crop = torch.from_numpy(image)[None, None, 100:292, 100:292]
    tasks = [CbctSuperResolution(scale=scale) for scale in (2, 2.1, 2.4, 2.7, 3, 4)]
    examples = [task.simulate(crop, torch.ones(1), [Seed("")]) for task in tasks]
    bicubic, *learned_psnrs = (
        np.array([compute_mean_psnr(model, [example]) for example in examples])
        for model in map(ddl_torch.load, ("bicubic", "cbct-lista", "cbct-vdsr"))
    )
    for psnrs in learned_psnrs:
        assert (psnrs > bicubic + 1).all()
        assert (np.diff(psnrs) < 0).all()
        assert psnrs[0] - psnrs[1] < 1.5


@pytest.mark.parametrize(
    ("task", "directory", "validation", "test"),
    [
        (FewViewCt(), "ct/slices", "crlm_1004", "crlm_1006"),
        (Mri(), "mri/heads", "patient19", "patient20"),
    ],
)
def test_checkpoints_outperform_tuned_tv_on_held_out_subject(
    real_data, task, directory, validation, test, compute_mean_psnr
):
    subjects = {"validation": [validation], "test": [test], "test_slices_per_subject": 2}
    data = ScanDataModule(
        task, DataSettings(str(real_data / directory), validation_slices=1, **subjects)
    )
    tv = tune_settings(
        ddl_torch.load("tv"), [batch.measure() for batch in data.val_dataloader()]
    ).method
    held_out = [batch.measure() for batch in data.test_dataloader()]
    baseline = compute_mean_psnr(tv, held_out)
    for name in ("lista", "modl"):
        model = ddl_torch.load(f"{task.family}-{name}")
        assert not set(model.provenance.slice_hashes) & set(list_digests(data.split.test))
        assert set(model.provenance.slice_hashes) >= set(list_digests(data.split.validation))
        assert compute_mean_psnr(model, held_out) > baseline + 0.5
