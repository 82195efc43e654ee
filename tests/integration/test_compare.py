"""Folds, seeds, plugins, other programs' reconstructions, and sweeps."""

import csv
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import ddl_torch
from ddl_torch.methods import registry
from ddl_torch.methods.classical.direct import Fbp
from ddl_torch.tasks import CtTask

CT_OPTIONS = ["task=ct_few_view", "task.size=32", "task.views=12"]


def read_table(path):
    return list(csv.DictReader(Path(path).read_text(encoding="utf-8").splitlines()))


def read_scores(run, column="psnr", swept_setting=None):
    rows = read_table(f"{run}/summary.csv")
    return {
        (r["method"], r[swept_setting]) if swept_setting else r["method"]: float(r[column])
        for r in rows
    }


@pytest.fixture
def run_compare(ddl, ct_directory):
    size_options = [
        "data.validation_slices=2",
        "data.fit_megapixels=0.03",
        f"data.path={ct_directory}",
    ]
    return lambda *options: ddl(
        "compare", "trainer.enable_progress_bar=false", *size_options, *options
    )


def test_cross_validation_holds_out_each_subject_once(run_compare):
    run = run_compare("methods=[bicubic,linear]", "out=run")
    rows = [row for row in read_table("run/results.csv") if row["method"] == "linear"]
    assert len(rows) == len({(row["subject"], row["slice"]) for row in rows}) == 15
    assert "on 5 test subjects" in run.out
    assert re.search(r"\[3/10\] bicubic/fold-2; about .* left in all", run.err)
    subjects = read_table("run/private/subjects.csv")
    assert all(list(row.values())[3:].count("test") == 1 for row in subjects)
    seen_digests = [
        set(ddl_torch.load(path).provenance.slice_hashes)
        for path in Path("run/methods/linear").rglob("model.ckpt")
    ]
    all_digests = set.union(*seen_digests)
    held_out_digests = [
        digest for fold_digests in seen_digests for digest in all_digests - fold_digests
    ]
    assert (len(seen_digests), sorted(held_out_digests)) == (5, sorted(all_digests))
    assert "cross-validated" in run_compare("data.split_file=run/private/subjects.csv").err
    assert "folds=5, not 1" in run_compare("methods=[bicubic]", "folds=1", "out=run").err


def test_seeds_share_measurements_and_unconverged_training_has_no_verdict(run_compare):
    options = "methods=[bicubic,vdsr]", "trainer.max_steps=2", "data.test=[adams]", "out=run"
    assert "No verdict on vdsr" in run_compare(*options, "seeds=1").out
    first = read_scores("run")
    assert run_compare(*options).err.count("vdsr: training") == 2
    weights = {
        float(next(ddl_torch.load(path).parameters()).sum())
        for path in Path("run/methods/vdsr").rglob("model.ckpt")
    }
    baseline, network = read_table("run/summary.csv")
    assert (len(weights), len(read_table("run/results.csv"))) == (3, 6)
    assert float(baseline["psnr"]) == first["bicubic"]
    assert float(network["seed_deviation"]) > 0
    assert network["verdict"] == "none: still improving"


def test_short_search_keeps_the_default_and_gives_no_clear_verdict(run_compare, ct_directory):
    options = "task=denoise", "methods=[unrestored,tv]", "data.test_slices_per_subject=1"
    np.savez(ct_directory / "adams_sinogram.npz", sinogram=np.ones((9, 9)))
    run = run_compare(*options, "tuning_trials=2", "out=run")
    assert ddl_torch.load("run/methods/tv").settings == ddl_torch.load("tv").settings
    assert "warning: tv: tuning_trials=2 cut the search" in run.err
    assert "No verdict against tv" in run.out
    assert "clear" not in run.out

    simulation = "Inputs are simulated: the task denoise computes images with Gaussian noise"
    assert f"note: {simulation}" in run.err
    assert re.search(r"warning: .*adams_sinogram.npz: measured data", run.err)
    report_header = Path("run/report.html").read_text(encoding="utf-8").partition("<h2>")[0]
    assert simulation in report_header
    assert "Measured data" in report_header
    assert "adams" not in report_header


def test_split_file_is_reused_with_crlf_and_byte_order_mark(run_compare):
    run_compare("methods=[bicubic]", "folds=1", "seed=3", "out=first")
    text = Path("first/private/subjects.csv").read_text(encoding="utf-8")
    Path("my split.csv").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert (
        run_compare("methods=[bicubic]", "data.split_file=my split.csv", "out=second").status == 0
    )
    first, second = (
        {row["subject"]: row["set"] for row in read_table(f"{run}/private/subjects.csv")}
        for run in ("first", "second")
    )
    assert first == second


def test_stored_scores_are_reused_until_measurements_change(run_compare, monkeypatch):
    options = *CT_OPTIONS, "folds=1", "out=run"
    run_compare("methods=[fbp]", *options)
    before = read_table("run/results.csv")
    with monkeypatch.context() as patch:
        patch.setattr(Fbp, "reconstruct", None)
        assert run_compare("methods=[fbp,cg]", *options).status == 0
    assert read_table("run/results.csv")[:3] == before
    integrals = CtTask.simulate_line_integrals
    monkeypatch.setattr(
        CtTask, "simulate_line_integrals", lambda *arguments: 1.1 * integrals(*arguments)
    )
    assert "of other measurements" in run_compare("methods=[fbp]", *options).err
    assert read_table("run/results.csv")[0]["psnr"] != before[0]["psnr"]


@pytest.mark.parametrize(
    ("task", "method", "suffix"),
    [
        ([*CT_OPTIONS, "settings.fbp.window=hann", "settings.fbp.cutoff=1.0"], "fbp", ".nii.gz"),
        (["task=mri", "task.coils=2", "task.calibration=12", "folds=1"], "zero_filled", ".npy"),
        (["task=sr", "folds=1"], "bicubic", ".npy"),
    ],
)
def test_external_reconstructions_match_internal_scores(task, method, suffix, run_compare, ddl):
    options = *task, f"methods=[{method}]", "data.test_slices_per_subject=1", "out=run"
    assert run_compare(*options, "export=sent").status == 0
    assert not Path("run").exists()
    flags = {"fbp": ["window=hann", "--centre=middle"], "bicubic": ["--scale=2"]}.get(method, [])
    for path in Path("sent/test").iterdir():
        assert ddl("infer", method, path, "-o", f"a=b, c/{path.stem}{suffix}", *flags).status == 0
    options += ("reconstructions.theirs=a=b, c",)
    assert run_compare(*options).status == 0
    assert read_scores("run")["theirs"] == pytest.approx(read_scores("run")[method], abs=0.05)
    assert "a=b" not in Path("run/report.html").read_text(encoding="utf-8")
    assert "lacks S" in run_compare(*options, "seed=1", "out=other").err


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda image: 255 * image, "the units must be"),
        (np.transpose, "must be 52 x 48"),
        (np.flipud, "is flipped"),
    ],
)
def test_rejects_external_reconstructions_with_wrong_units_or_axes(
    corrupt, cause, run_compare, capsys
):
    options = "methods=[bicubic]", "folds=1", "out=run"
    run_compare(*options, "export=sent")
    for path in Path("sent/test").iterdir():
        np.save(path, corrupt(np.load(path).repeat(2, 0).repeat(2, 1)))
    with pytest.raises(SystemExit, match="theirs failed"):
        run_compare(*options, "reconstructions.theirs=sent/test")
    assert cause in capsys.readouterr().err


def test_documented_plugin_trains_compares_and_infers(run_compare, ddl, ct_directory, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    Path("my_net.py").write_text(code := re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.setattr(registry, "_registered", {})
    options = "plugins=[my_net.py]", "trainer.max_steps=2", "data.test=[adams]"
    command = "task=mri", "task.size=48", "methods=[zero_filled,my_net]", *options, "seeds=1"
    assert run_compare(*command, "out=run").status == 0
    assert read_scores("run", "parameters")["my_net"] > 1000
    trained = ddl("train", "method=my_net", *options, f"data.path={ct_directory}", "out=own")
    assert trained.status == 0, trained.err

    registry._registered.clear()
    infer = "infer", "own", ct_directory / "adams.nii.gz", "-o", "large.npy"
    assert "--plugin" in ddl(*infer).err
    assert ddl(*infer, "--plugin", "my_net.py").status == 0
    assert np.load("large.npy").shape == (3, 106, 96)
    Path("my_net.py").write_text(code.replace("ReLU", "Tanh"))
    assert "holds a run with code=" in run_compare(*command, "out=run").err


def test_distribution_shift_does_not_repeat_tuning(run_compare):
    run = run_compare(
        "task=denoise", "methods=[unrestored,tv]", "sweep.test.noise=[0.01,0.1]", "out=run"
    )
    scores = read_scores("run", swept_setting="noise")
    assert [scores["unrestored", n] for n in ("0.01", "0.1")] == pytest.approx([40, 20], abs=0.3)
    assert run.err.count("tv: tuning") == 1
    assert Path("run/figures/sweep.pdf").read_bytes().startswith(b"%PDF")


def test_anatomy_sweep_requires_disjoint_subjects(run_compare, ct_directory, write_nifti):
    write_nifti(Path("Müller/p1.nii"), 500 * torch.rand(2, 40, 40) - 1000)
    options = "methods=[bicubic]", "out=run"
    assert "in both" in run_compare(*options, f"sweep.test.anatomy.same={ct_directory}").err
    assert run_compare(*options, "sweep.test.anatomy.noise=Müller").status == 0
    assert read_scores("run", "slices", "anatomy") == {
        ("bicubic", "as_trained"): 3,
        ("bicubic", "noise"): 2,
    }
    write_nifti(Path("Müller/p2.nii"), 500 * torch.rand(2, 40, 40) - 1000)
    run_compare(*options, "sweep.test.anatomy.noise=Müller")
    assert read_scores("run", "slices", "anatomy")["bicubic", "noise"] == 4


def test_lesion_contrast_is_preserved_by_identity_and_lost_by_strong_tv(run_compare):
    options = "methods=[unrestored,tv]", "settings.tv.weight=8.0", "settings.tv.steps=40"
    assert run_compare("task=denoise", *options, "sweep.test.lesion=[0.05]", "out=run").status == 0
    lesion_fractions = read_scores("run", "lesion_kept")
    assert lesion_fractions["unrestored"] == pytest.approx(1, abs=1e-3)
    assert lesion_fractions["tv"] < 0.3


def test_train_subjects_sweep_limits_subject_count(run_compare):
    assert (
        run_compare("methods=[bicubic,linear]", "sweep.train_subjects=[1,3]", "out=run").status == 0
    )
    models = (ddl_torch.load(f"run/methods/linear/train_subjects-{count}") for count in (1, 3))
    assert [model.provenance.subjects for model in models] == [1, 3]


@pytest.mark.parametrize(
    ("setting", "value"), [("misregistration", "1.5"), ("shuffled_share", "1")]
)
def test_mismatched_training_pairs_remove_gain_over_bicubic(setting, value, run_compare):
    size_options = [
        f"settings.dual_dictionary.{override}" for override in ("atoms=16", "cg_steps=0")
    ]
    sweep_override = f"sweep.method.{setting}=[0,{value}]"
    assert (
        run_compare(
            "methods=[bicubic,dual_dictionary]", *size_options, sweep_override, "out=run"
        ).status
        == 0
    )
    scores = read_scores("run", swept_setting=setting)
    assert scores["dual_dictionary", "0"] > scores["bicubic", "0"] + 0.5
    assert scores["dual_dictionary", value] < scores["bicubic", value] + 0.1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("folds=0", "whole number"),
        ("folds=6", "at least 6 subjects"),
        ("folds=2 data.test=[adams]", "no chosen"),
        ("baseline=bicubc", "did you mean bicubic"),
        ("plugins=[absent.py]", "no such Python file"),
        ("reconstructions.bicubic=.", "a new name"),
        ("reconstructions.theirs=absent", "absent"),
        ("data.split_file=absent.csv", "absent.csv"),
        ("sweep.train_subjects=[9]", "1 to 3"),
        ("sweep.method.atoms=[9]", "Unknown method setting"),
        ("sweep.test.lesion=[40]", "fractions of the range"),
        ("sweep.scale=[2,3] folds=2", "one split"),
    ],
)
def test_invalid_option_gives_single_line_error_and_no_output(options, cause, run_compare):
    run = run_compare("methods=[bicubic]", "out=run", *options.split())
    assert (run.status, run.err.count("\n"), list(Path().iterdir())) == (2, 1, [])
    assert cause in run.err


def test_checkpoint_trained_on_same_data_disables_cross_validation(run_compare, ddl, ct_directory):
    ddl(
        "train",
        "method=linear",
        f"data.path={ct_directory}",
        "data.fit_megapixels=0.03",
        "out=Anna",
    )
    run = run_compare("methods=[bicubic,Anna]", "out=run")
    assert "one test subject is too few" in run.out
    page = Path("run/report.html").read_text(encoding="utf-8")
    assert "No cross-validation" in page
    assert "methods=[bicubic,…]" in page
    assert "Anna" not in page
