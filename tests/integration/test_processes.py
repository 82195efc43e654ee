"""Training in several processes, and a comparison in several jobs, against one process."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ddl_torch

SMALL_DATA_OPTIONS = [
    "data.validation_slices=3",
    "data.fit_megapixels=0.03",
    "data.test=[adams,baker]",
]
LISTA_OPTIONS = [
    *("task=ct_few_view", "task.size=32", "task.views=12", "method=lista", "method.atoms=16"),
    *("method.rounds=2", "method.recipe.pretraining_share=0.5", "trainer.max_steps=6"),
    "trainer.accelerator=cpu",
]


def read_result_rows(run):
    lines = Path(run, "results.csv").read_text(encoding="utf-8").splitlines()
    return [{k: v for k, v in row.items() if "seconds" not in k} for row in csv.DictReader(lines)]


@pytest.fixture
def single_thread(monkeypatch, set_thread_count):
    """Use one thread here and in subprocesses, since rounding depends on the thread count."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(ddl_torch.__file__).parents[1]), os.pathsep)
    set_thread_count(1)


@pytest.mark.usefixtures("single_thread")
def test_two_processes_fit_once_and_match_gradient_accumulation(ddl, ct_directory):
    options = ["train", *LISTA_OPTIONS, *SMALL_DATA_OPTIONS, f"data.path={ct_directory}"]
    command = [sys.executable, "-m", "ddl_torch", *options, "+trainer.devices=2", "out=two"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (run.returncode, run.stdout) == (0, f"{Path('two/model.ckpt')}\n"), run.stderr
    assert run.stderr.count("lista: fitting") == 1
    assert "leaked" not in run.stderr
    ddl(*options, "+trainer.accumulate_grad_batches=2", "out=one")
    ddl(*options, "out=half")
    distributed, accumulated, half_batch = (
        ddl_torch.load(f"{name}/model.ckpt") for name in ("two", "one", "half")
    )
    torch.testing.assert_close(
        distributed.state_dict(), accumulated.state_dict(), atol=1e-4, rtol=0
    )
    assert distributed.provenance.validation_db == pytest.approx(
        accumulated.provenance.validation_db, abs=1e-3
    )
    assert (distributed.pairs[0].high - half_batch.pairs[0].high).abs().max() > 1e-3


@pytest.mark.usefixtures("single_thread")
@pytest.mark.parametrize("repetition_option", ["seeds=2", "sweep.scale=[2,3]"])
def test_two_jobs_match_single_process_results(ddl, ct_directory, repetition_option):
    options = [
        "compare",
        "methods=bicubic,linear,vdsr",
        "trainer.max_steps=2",
        repetition_option,
        *SMALL_DATA_OPTIONS,
    ]
    options += [f"data.path={ct_directory}"]
    run = ddl(*options, "jobs=2", "hydra/launcher=submitit_local", "out=t, w${now:%f}")
    assert run.status == 0, run.err
    (jobs_directory,) = Path().glob("t, w*")
    assert "HYDRA" not in run.out
    assert " runs in 2 jobs" in run.err
    assert "fitting" not in run.err
    ddl(*options, "out=one")
    assert len(read_result_rows(jobs_directory)) >= 18
    assert read_result_rows(jobs_directory) == read_result_rows("one")


def test_jobs_launch_from_host_without_requested_device(ddl, monkeypatch):
    def raise_submission_error(*_):
        raise RuntimeError("sbatch: no such partition")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr("submitit.AutoExecutor.map_array", raise_submission_error)
    options = ["methods=[bicubic]", "jobs=2", "hydra/launcher=submitit_local", "out=run"]
    run = ddl("compare", *options, "trainer.accelerator=cuda")
    assert run.status == 2
    assert "killed or refused (sbatch: no such partition)" in run.err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["compare", "jobs=2"], "needs hydra/launcher"),
        (["compare", "+trainer.devices=2"], "jobs=N spreads"),
        (["train", "--multirun", "+trainer.devices=2"], "without --multirun"),
        (["train", "method=linear", "+trainer.devices=2"], "no gradient steps"),
        (["train", "+trainer.devices=2", "+trainer.strategy=ddp_spawn"], "train by ddp"),
    ],
)
def test_rejects_unsupported_parallelism(ddl, arguments, cause):
    run = ddl(*arguments, "trainer.accelerator=cpu", "out=run")
    assert run.status == 2
    assert cause in run.err
    assert not Path("run/private/identity.json").exists()


def test_rejects_torchrun_world_size_mismatch(ddl, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    run = ddl("train", *LISTA_OPTIONS, "out=run")
    assert run.status == 2
    assert "torchrun started 2 processes for 1" in run.err
