import csv
import signal
import subprocess
import sys
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import ddl_torch
from ddl_torch._utils.resources import CONFIG_DIRECTORY, list_config_names
from ddl_torch.cli.config.hydra_apps import register_resolvers
from ddl_torch.experiments.training_plan import TrainingPlan
from ddl_torch.methods import get_method_class, list_method_names
from ddl_torch.methods.classical.direct import Fbp
from ddl_torch.tasks import TASKS, Mri

SMALL_CT_OPTIONS = ["task=ct_few_view", "task.size=32", "task.views=12", "data.fit_megapixels=0.02"]
QUIET_OPTIONS = ["trainer.enable_progress_bar=false", "data.validation_slices=2"]
TASK_PREFIXES_BY_PRESET = {
    **dict.fromkeys(["sart_tv_dl", "art_tv_tdl"], "ct"),
    "base_ct": "ct_from_mri",
    **dict.fromkeys(["guided_pairs", "guided_lista", "guided_modl"], ("ct_from", "mri_from")),
    "dual_dl_mri": "mri",
    "volume_pairs": "ct_low_dose",
}


def read_table(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def list_imported_packages(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "ddl_torch", *map(str, arguments)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in log.splitlines()}


def test_help_imports_no_torch():
    assert "torch" not in list_imported_packages("--help")


def test_checkpoint_infers_in_new_process_without_data_or_lightning(ddl, ct_directory):
    options = [
        *SMALL_CT_OPTIONS,
        *QUIET_OPTIONS,
        "trainer.max_steps=3",
        f"data.path={ct_directory}",
        "out=2024_01",
    ]
    assert ddl("train", "method=modl", *options).status == 0
    ddl(
        "simulate",
        "ct_few_view",
        ct_directory / "adams.nii.gz",
        "-o",
        "a.npz",
        "size=32",
        "views=12",
    )
    ddl("infer", "2024_01/model.ckpt", "a.npz", "-o", "here.npy")
    ct_directory.rename(ct_directory.with_name("gone"))
    assert "lightning" not in list_imported_packages(
        "infer", "2024_01/model.ckpt", "a.npz", "-o", "there.npy"
    )
    np.testing.assert_allclose(np.load("there.npy"), np.load("here.npy"), atol=0.5)
    assert {path.name for path in Path().iterdir()} == {"2024_01", "a.npz", "here.npy", "there.npy"}


def test_compare_scores_same_slices_and_omits_subject_names(ddl, ct_directory):
    methods = "methods=[fbp,tv,dictionary,dual_dictionary,lista]"
    options = [
        *SMALL_CT_OPTIONS,
        *QUIET_OPTIONS,
        "trainer.max_steps=3",
        f"data.path={ct_directory}",
        "out=run",
    ]
    size_options = [
        "settings.lista.atoms=12",
        "settings.dual_dictionary.atoms=12",
        "settings.tv.steps=40",
    ]
    assert ddl("compare", "folds=1", "seeds=1", methods, *options, *size_options).status == 0
    rows = read_table("run/results.csv")
    assert list(rows[0])[:7] == ["method", "subject", "slice", "psnr", "ssim", "nrmse", "seconds"]
    assert (len(rows), len({(row["subject"], row["slice"]) for row in rows})) == (15, 3)
    summary = {row["method"]: row for row in read_table("run/summary.csv")}
    assert float(summary["tv"]["psnr"]) > float(summary["fbp"]["psnr"]) + 2
    assert summary["lista"]["warm_start"] == summary["dictionary"]["warm_start"] == "tv"
    public_files = [p for p in Path("run").rglob("*") if p.is_file() and p.parts[1] != "private"]
    for path in public_files:
        for identifier in ("Anna", "adams.nii", "evans", str(ct_directory.parent)):
            assert identifier.encode() not in path.read_bytes(), path


def test_compare_isolates_failure_and_resumes(ddl, ct_directory, monkeypatch):
    command = [
        "compare",
        "folds=1",
        "seeds=1",
        "methods=[fbp,tv]",
        *SMALL_CT_OPTIONS,
        *QUIET_OPTIONS,
        f"data.path={ct_directory}",
        "out=run",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(Fbp, "reconstruct", lambda *_: 1 / 0)
        with pytest.raises(SystemExit, match="fbp failed"):
            ddl(*command)
    first = read_table("run/summary.csv")
    assert [row["status"] for row in first] == ["failed", "ok"]
    assert ddl(*command).status == 0
    second = read_table("run/summary.csv")
    assert (second[0]["status"], second[1]["seconds"]) == ("ok", first[1]["seconds"])
    assert "task.views=12, not 13" in ddl(*command, "task.views=13").err


def test_ladder_methods_share_initial_dictionary_pair(ddl, ct_directory):
    method_labels = ["dual_dictionary", "ista", "unrolled_ista", "lista", "conv_lista"]
    size_options = [f"+settings.{label}.ksvd_rounds=1" for label in method_labels]
    options = [
        *QUIET_OPTIONS,
        "trainer.max_steps=2",
        "data.fit_megapixels=0.02",
        f"data.path={ct_directory}",
    ]
    assert (
        ddl(
            "compare",
            "folds=1",
            "seeds=1",
            "experiment=compare_ladder",
            *options,
            *size_options,
            "out=run",
        ).status
        == 0
    )
    first, *others = (
        ddl_torch.load(f"run/private/methods/{label}/fitted.ckpt").pairs for label in method_labels
    )
    for pairs in others:
        torch.testing.assert_close(pairs.state_dict(), first.state_dict(), rtol=0, atol=0)
    for label, is_unchanged in (("unrolled_ista", True), ("lista", False)):
        assert (
            torch.equal(ddl_torch.load(f"run/methods/{label}").pairs[0].low, first[0].low)
            == is_unchanged
        )
    assert 'alt="PSNR against time"' in Path("run/report.html").read_text(encoding="utf-8")


def test_direct_method_warns_of_privacy_and_run_rejects_other_settings(ddl, ct_directory):
    options = [*QUIET_OPTIONS, "data.fit_megapixels=0.02", f"data.path={ct_directory}", "out=run"]
    command = ["train", "method=direct_pairs", "method.atoms=50", *options]
    assert "patches of the training scans" in ddl(*command).err
    assert "min_distance=0.1, not 0.2" in ddl(*command, "method.min_distance=0.2").err
    assert "already finished" in ddl(*command).err


def test_rejects_testing_checkpoint_on_training_subjects(ddl, ct_directory):
    data = [f"data.path={ct_directory}", "data.fit_megapixels=0.05"]
    ddl("train", "method=linear", *data, "data.test=[adams]", "out=fit")
    command = ["compare", "methods=[bicubic,fit/model.ckpt]", *data, "out=run"]
    assert "trained or tuned on the test subject baker" in ddl(*command, "data.test=baker").err
    assert not Path("run").exists()
    assert ddl(*command, "data.test=[adams]").status == 0


def test_fine_tuning_inherits_weights_and_provenance(ddl, ct_directory):
    options = [
        *SMALL_CT_OPTIONS,
        *QUIET_OPTIONS,
        f"data.path={ct_directory}",
        "trainer.max_steps=3",
    ]
    first = ["train", "method=unet", *options]
    assert ddl(*first, "data.test=[adams]", "out=first").status == 0
    fine_tuning = [
        *first,
        "method.weights=first",
        "method.recipe.learning_rate=1e-7",
        "data.test=baker",
    ]
    assert "does not fit" in ddl(*fine_tuning, "method.widths=[8]", "out=second").err
    assert ddl(*fine_tuning, "out=second").status == 0
    before, after = (ddl_torch.load(f"{run}/model.ckpt") for run in ("first", "second"))
    torch.testing.assert_close(after.state_dict(), before.state_dict(), atol=1e-5, rtol=0)
    assert set(after.provenance.slice_hashes) > set(before.provenance.slice_hashes)
    leaking_options = [
        "methods=[unet]",
        "settings.unet.weights=first",
        "data.test=baker",
        "out=run",
    ]
    assert "tuned on the test subject baker" in ddl("compare", *options, *leaking_options).err


def test_multirun_with_user_config_directory(ddl, ct_directory, tmp_path):
    (tmp_path / "mine" / "method").mkdir(parents=True)
    (tmp_path / "mine" / "method" / "short_tv.yaml").write_text(
        "defaults: [tv, _self_]\nsteps: 3\nfixed: [steps]\n"
    )
    options = ["methods=[bicubic,short_tv]", "task.scale=2,3", f"data.path=[{tmp_path}/scans]"]
    ct_directory.rename(tmp_path / "scans")
    assert (
        ddl(
            "compare",
            "folds=1",
            "seeds=1",
            *options,
            "-m",
            "out=run",
            "--config-dir",
            tmp_path / "mine",
        ).status
        == 0
    )
    by_scale = [read_table(f"run/{job}/summary.csv") for job in (0, 1)]
    assert float(by_scale[0][0]["psnr"]) > float(by_scale[1][0]["psnr"])
    assert "steps=3" in Path("run/0/report.html").read_text()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train data.path=nowhere out=run", "nowhere"),
        ("compare data.path=../broken.nii.gz out=run", "broken.nii.gz"),
        ("train method=vsdr out=run", "did you mean vdsr"),
        ("train task=pet out=run", "Unknown task 'pet'"),
        ("train task=sr method=modl out=run", "modl does not run on the task sr"),
        ("train trainer.max_stepz=3 out=run", "trainer.max_stepz"),
        ("train task.scale=big out=run", "must be a number"),
        ("train task=mri task.mask=random task.acceleration=20 out=run", "lower one"),
        ("train data.path= out=run", "is empty"),
        ("train task.vary.scale=3 out=run", "mapping of lists"),
        ("compare methods=tv settings.tv=3 out=run", "needs a key"),
        ("train out=..", "not this run's folder"),
        ("compare methods=[bicubic,magic] out=run", "Unknown method 'magic'"),
        ("compare task=ct_few_view methods=[fbp,mri-modl] out=run", "not CT sinograms"),
        ("infer mri-modl ../scan.npz -o out.nii", "takes MRI k-space, not CT sinograms"),
        ("infer magic ../scan.npz -o out.nii", "Unknown model 'magic'"),
        ("infer fbp nowhere.npz -o out.nii", "nowhere.npz"),
        ("infer fbp ../scan.npz -o out.xyz", "out.xyz"),
        ("infer bicubic ../broken.nii.gz -o new/out.nii", "broken.nii.gz"),
        ("infer bicubic ../nan.npy -o new/out.nii", "nan.npy"),
        ("infer ../broken.nii.gz ../nan.npy -o out.nii", "not a ddl checkpoint"),
        ("simulate mri ../scan.npz -o k.npy", "already a measurement"),
        ("inspect nowhere", "nowhere"),
    ],
)
def test_invalid_input_gives_single_line_error_and_no_output(ddl, command, cause):
    Path("../broken.nii.gz").write_bytes(b"not an image")
    np.save("../nan.npy", np.full((30, 30), np.nan))
    geometry = {"angles_deg": [0, 60, 120], "detector_mm": 1, "pixel_mm": 1, "size": 8}
    np.savez("../scan.npz", sinogram=np.zeros((3, 12)), **geometry)
    result = ddl(*command.split())
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert cause in result.err
    assert not list(Path().iterdir())


def test_list_and_inspect_describe_methods_and_scans(ddl, ct_directory):
    assert {"ct_few_view", "lista*", "modl_paper", "mri-modl"} <= set(ddl("list").out.split())
    text = ddl("inspect", ct_directory).out
    assert "subject clark: nifti, 3 x 53 x 48 voxels of 2.5 x 0.9 x 0.9 mm" in text
    assert "taken as HU" in text


@pytest.mark.parametrize("name", sorted(set(list_config_names("method")) - {"finetune"}))
def test_every_method_config_builds_for_each_of_its_tasks(name):
    register_resolvers()
    with hydra.initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        config = hydra.compose("train", [f"method={name}"])
    assert name not in list_method_names() or name == config.method.name
    for task in TASKS.values():
        if (
            task.name.startswith(TASK_PREFIXES_BY_PRESET.get(name, ""))
            and task.family in get_method_class(config.method.name).families
        ):
            config.task.name = task.name
            task_instance = Mri(slices=8) if name == "dual_dl_mri" else task()
            plan = TrainingPlan.from_config(
                OmegaConf.to_container(config.method, resolve=True), task_instance, {}, 0
            )
            assert (plan.recipe is None) == ("recipe" not in config.method)


@pytest.mark.parametrize("name", list_config_names("task"))
def test_every_task_compares_its_default_methods(ddl, name):
    assert ddl("compare", f"task={name}", "data.path=absent/scans").err.startswith("ddl: absent/")


@pytest.mark.parametrize("name", list_config_names("experiment"))
def test_every_experiment_config_builds(ddl, name, monkeypatch):
    monkeypatch.setenv("DDL_DATA", "absent")
    command = "compare" if name.startswith(("compare_", "sweep_", "cbct_compression")) else "train"
    # Every setting is checked before any data are read.
    weights_options = [f"method.weights={name.removesuffix('_finish').replace('_', '-')}"] * (
        "finish" in name
    )
    result = ddl(command, f"experiment={name}", "data.path=absent/scans", *weights_options)
    assert result.err.startswith("ddl: absent/")


@pytest.mark.parametrize("name", ["[raw]", "a${b}", "'t Hooft", "2024_01"])
def test_accepts_special_characters_in_data_path(ddl, ct_directory, name):
    ct_directory.rename(name)
    assert ddl("train", "method=bicubic", f"data.path={name}", "out=run").status == 0


def test_tuning_preserves_explicit_setting_and_records_task(ddl, ct_directory):
    ddl(
        "train",
        "method=tv",
        "method.weight=5",
        *SMALL_CT_OPTIONS,
        *QUIET_OPTIONS,
        f"data.path={ct_directory}",
        "out=a",
    )
    model = ddl_torch.load("a")
    assert (model.settings.weight, model.task.name) == (5, "ct_few_view")


def test_terminated_run_exits_with_signal_status(ddl, ct_directory):
    options = ["method=vdsr", "method.recipe.batch_size=1", "trainer.max_steps=200", "out=run"]
    command = [sys.executable, "-m", "ddl_torch", "train", f"data.path={ct_directory}", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step "))
        process.terminate()
        assert "the same command resumes" in process.stderr.read()
    assert process.returncode == 128 + signal.SIGTERM
