"""The task cbct_sr, sweeps and the compression study, from the command line."""

import csv
import re
from itertools import pairwise
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from scipy.ndimage import gaussian_filter
from skimage.metrics import peak_signal_noise_ratio

import ddl_torch
from ddl_torch.evaluation.niqe import Niqe
from ddl_torch.methods.classical.direct import Bicubic
from ddl_torch.operators import resize
from ddl_torch.training import Recipe

FAST_OPTIONS = ["trainer.enable_progress_bar=false", "data.validation_slices=1"]
FAST_OPTIONS += ["data.fit_megapixels=0.02"]


def read_table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def read_volume(path):
    return nibabel.load(path).get_fdata().T


@pytest.fixture
def mixed_directory(ct_directory, create_body_phantom, write_nifti):
    """Add a cone-beam scan of 3,500 grey levels, and a CT scan with a 15 mm slice spacing."""
    values = gaussian_filter(create_body_phantom((109, 100), 40)[0].numpy(), (0, 1, 1))
    write_nifti(ct_directory / "frost_cbct.nii", np.round(3500 * values / values.max()) - 1000)
    write_nifti(
        ct_directory / "grant.nii", 2000 * create_body_phantom((50, 41), 41)[0] - 1000, (1, 1, 15)
    )
    return ct_directory


def test_study_scores_quantised_slices_by_origin_and_resumes(ddl, mixed_directory, monkeypatch):
    monkeypatch.delenv("DDL_DATA", raising=False)
    command = [
        "compare",
        "experiment=cbct_compression",
        f"data.path={mixed_directory}",
        "out=run",
        *FAST_OPTIONS,
    ]
    command += ["methods=[bicubic,linear,cbct-vdsr]", "sweep.scale=[2,2.4,4]", "task.views=60"]
    command += ["data.test=[adams,frost,grant]"]
    assert ddl(*command).status == 0
    rows, summary = read_table("run/results.csv"), read_table("run/summary.csv")
    origins = {row["origin"] for row in summary}
    assert (len(summary), origins) == (27, {"real CBCT", "virtual CBCT", "plain CT"})
    real_rows = [row for row in rows if row["origin"] == "real CBCT"]
    psnr = {(row["method"], row["scale"]): float(row["psnr"]) for row in real_rows}
    assert psnr["cbct-vdsr", "2"] > psnr["cbct-vdsr", "2.4"] > psnr["bicubic", "2.4"] + 1
    assert all(float(row["niqe"]) > 0 for row in real_rows)
    fitted = [ddl_torch.load(f"run/methods/linear/scale-{scale}") for scale in (2.4, 4)]
    assert [model.task.scale for model in fitted] == [2.4, 4]

    # Recompute the PSNR independently, from files and with scikit-image.
    ddl("simulate", "cbct_sr", mixed_directory / "frost_cbct.nii", "-o", "small.nii", "scale=4")
    downscaled = torch.from_numpy(np.round(read_volume("small.nii")))[None]
    upscaled = resize(downscaled, (109, 100))[0].numpy()
    expected = peak_signal_noise_ratio(
        read_volume(mixed_directory / "frost_cbct.nii"), upscaled, data_range=3500
    )
    assert psnr["bicubic", "4"] == pytest.approx(expected, abs=0.002)
    sizes = [row for row in read_table("run/bytes.csv") if row["origin"] == "real CBCT"]
    assert [r["bytes"] for r in sizes if (r["codec"], r["scale"]) == ("raw", "4")] == ["1350"]

    report = Path("run/report.html").read_text(encoding="utf-8")
    assert re.search(r"On real CBCT, at equal bytes, JPEG 2000 .*? dB (better|worse)", report)
    original = torch.from_numpy(read_volume(mixed_directory / "frost_cbct.nii") + 1000)[:, None]
    niqe = float(Niqe(data_range=3500)(original))
    assert f"the original slices</td><td>{niqe:.2f}" in report
    assert report.count('alt="PSNR against bytes"') == 3
    for path in (p for p in Path("run").rglob("*") if p.is_file() and p.parts[1] != "private"):
        assert not re.search(b"Anna|adams.nii|frost_|grant.nii", path.read_bytes()), path

    monkeypatch.setattr(Bicubic, "reconstruct", lambda *_: 1 / 0)
    assert ddl(*command).status == 0
    assert read_table("run/results.csv") == rows
    assert "holds a run with data.split" in ddl(*command, "data.cbct_pattern=adams").err


def test_phantoms_become_virtual_cbct_and_sweep_keys_are_optional(ddl):
    options = ["task.views=40", "data.test_slices_per_subject=1", *FAST_OPTIONS]
    assert (
        ddl(
            "compare",
            "folds=1",
            "seeds=1",
            "task=cbct_sr",
            "methods=[bicubic]",
            "out=run",
            *options,
        ).status
        == 0
    )
    assert {row["origin"] for row in read_table("run/results.csv")} == {"virtual CBCT"}

    config = OmegaConf.load("run/private/config.yaml")
    del config.sweep, config.threshold_db, config.scoring.niqe
    config.task = {"name": "sr"}
    config.out, config.hydra = "plain", {"run": {"dir": "."}, "output_subdir": None}
    OmegaConf.save(config, "own.yaml")
    assert ddl("compare", "--config-dir", Path.cwd(), "--config-name", "own").status == 0
    # Forty noisy views leave streaks, which shrinking loses.
    plain_psnr, scanned_psnr = (
        float(read_table(f"{run}/summary.csv")[0]["psnr"]) for run in ("plain", "run")
    )
    assert plain_psnr > scanned_psnr + 1


def test_task_sweep_trains_one_network_and_isolates_failure(ddl, ct_directory):
    options = [f"data.path={ct_directory}", "out=run", "trainer.max_steps=2", *FAST_OPTIONS]
    methods = ["methods=[unrestored,unet,resnet]", "settings.resnet.recipe.learning_rate=1e30"]
    with pytest.raises(SystemExit, match="ddl: resnet failed"):
        ddl("compare", "task=denoise", "sweep.noise=[0.1,0.01]", *methods, *options)
    summary = {(row["method"], row["noise"]): row for row in read_table("run/summary.csv")}
    noisy = [float(summary["unrestored", noise]["psnr"]) for noise in ("0.1", "0.01")]
    assert noisy == pytest.approx([20, 40], abs=0.3)
    assert [summary["resnet", noise]["status"] for noise in ("0.1", "0.01")] == ["failed"] * 2
    assert ddl_torch.load("run/methods/unet").task.vary == {"noise": [0.01, 0.1]}


def test_simulate_is_seeded_for_ct_and_preserves_cbct(ddl, ct_directory):
    def simulate_volume(name, *settings):
        source = ct_directory / "adams.nii.gz"
        assert ddl("simulate", "cbct_sr", source, "-o", name, "scale=1", *settings).status == 0
        return read_volume(name)

    ct, virtual = read_volume(ct_directory / "adams.nii.gz"), simulate_volume("a.nii")
    assert np.array_equal(simulate_volume("b.nii"), virtual)
    assert not np.array_equal(simulate_volume("c.nii", "seed=1"), virtual)
    assert abs((virtual - ct).mean()) < 10 < (virtual - ct).std()
    np.testing.assert_allclose(simulate_volume("d.nii", "source=cbct"), ct, atol=0.5)


def test_paper_recipe_trains_and_inference_repeats_its_normalisation(ddl, ct_directory):
    options = [
        "trainer.max_steps=2",
        "method.recipe.batch_size=1",
        "task.source=cbct",
        *FAST_OPTIONS,
    ]
    run = ddl(
        "train", "experiment=cbct_vdsr_paper", f"data.path={ct_directory}", "out=run", *options
    )
    assert run.status == 0
    assert ddl_torch.load("run").count_parameters() == 665_921  # 20 layers of 64
    values = 100 + 50 * np.random.default_rng(0).random((20, 17))
    for name, shift in (("a", 0), ("b", 700)):
        np.save(f"{name}.npy", values + shift)
        assert (
            ddl("infer", "run", f"{name}.npy", "-o", f"{name}2.npy", "--task=cbct_sr").status == 0
        )
    np.testing.assert_allclose(np.load("b2.npy") - 700, np.load("a2.npy"), atol=1e-3)
    rates = [
        Recipe(schedule="step", stages=10).compute_rate_factor(step, 100)
        for step in range(0, 100, 5)
    ]
    assert [b / a for a, b in pairwise(rates)] == pytest.approx([1, 0.1] * 9 + [1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("sweep.scale=3", "a list of values"),
        ("sweep.scale=[2] sweep.train_subjects=[1]", "one setting"),
        ("sweep.scales=[2]", "did you mean scale"),
        ("sweep.scale=[2,40]", "scale=40"),
        ("sweep.scale=[2] threshold_db=30", "needs task=cbct_sr"),
        ("scoring.niqe=absent.mat", "no such NIQE model"),
        ("data.cbct_pattern=(", "not a regular expression"),
    ],
)
def test_invalid_study_option_gives_single_line_error(ddl, ct_directory, options, cause):
    run = ddl(
        "compare", "methods=[bicubic]", f"data.path={ct_directory}", "out=run", *options.split()
    )
    assert (run.status, run.err.count("\n"), list(Path().iterdir())) == (2, 1, [])
    assert cause in run.err
