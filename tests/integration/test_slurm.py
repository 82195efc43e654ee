"""Training under Slurm's variables and signals, with a mock `scontrol`."""

import os
import signal
from pathlib import Path

import pytest
import torch

import ddl_torch
from ddl_torch.training import VdsrModule, distributed

VDSR_OPTIONS = [
    *("method=vdsr", "method.depth=3", "method.recipe.batch_size=1", "data.crop=16"),
    *("data.validation_slices=1", "trainer.accelerator=cpu", "trainer.max_steps=24"),
]


@pytest.fixture
def set_slurm_variables(monkeypatch, tmp_path):
    script = tmp_path / "bin" / "scontrol"
    script.parent.mkdir()
    script.write_text('#!/bin/sh\necho "$*" >> "$0.log"\n')
    script.chmod(0o700)
    monkeypatch.setenv("PATH", str(script.parent))
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    defaults = {"JOB_ID": 4242, "JOB_NAME": "train.sh", "NODELIST": "127.0.0.1", "NNODES": 1}
    defaults |= {"NODEID": 0, "PROCID": 0, "LOCALID": 0}

    def set_variables(**variables):
        for name, value in (defaults | variables).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return set_variables


@pytest.mark.parametrize("stop_step", [3, 15])  # before and after the first checkpoint
def test_requeue_resumes_only_its_own_run(
    ddl, ct_directory, set_slurm_variables, monkeypatch, tmp_path, stop_step
):
    def send_signals(module, *_):
        if module.global_step == stop_step:
            signal.raise_signal(signal.SIGUSR1)
            signal.raise_signal(signal.SIGTERM)

    command = "train", *VDSR_OPTIONS, f"data.path={ct_directory}"
    ddl(*command, "out=uninterrupted")
    set_slurm_variables(NTASKS=1)
    with monkeypatch.context() as patch:
        patch.setattr(VdsrModule, "on_before_backward", send_signals)
        with pytest.raises(SystemExit, match=str(128 + signal.SIGTERM)):
            ddl(*command, "out=requeued")
    assert (tmp_path / "bin/scontrol.log").read_text() == "requeue 4242\n"
    assert sorted(os.listdir()) == ["requeued", "uninterrupted"]  # noqa: PTH208
    assert not Path("requeued/model.ckpt").exists()

    Path("hpc_ckpt_1.ckpt").write_text("another program's checkpoint, which must not be loaded")
    assert ddl(*command, "out=requeued").status == 0
    requeued, expected = (ddl_torch.load(run) for run in ("requeued", "uninterrupted"))
    torch.testing.assert_close(requeued.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("variables", "arguments", "cause"),
    [
        ({"NTASKS": 4}, ["train"], "--ntasks=4 but no --ntasks-per-node"),
        ({"NTASKS": 2, "NTASKS_PER_NODE": 2}, ["train"], "trainer.devices=1"),
        ({"NTASKS": 2, "NTASKS_PER_NODE": 2, "PROCID": 1}, ["compare"], "--ntasks=2"),
        ({"NTASKS": 2, "NTASKS_PER_NODE": 1, "NNODES": 2}, ["train", "+trainer.devices=2"], "=2"),
        ({"NTASKS": 1}, ["train", "+trainer.num_nodes=2"], "trainer.num_nodes=2"),
    ],
)
def test_task_mismatch_gives_one_line(ddl, set_slurm_variables, variables, arguments, cause):
    set_slurm_variables(**variables)
    run = ddl(*arguments, "trainer.accelerator=cpu", "out=run")
    assert (run.status, run.err.count("\n"), list(Path().iterdir())) == (2, 1, [])
    assert run.err.startswith("ddl: Slurm has")
    assert cause in run.err


def test_single_task_starts_a_process_for_each_device(set_slurm_variables):
    set_slurm_variables(NTASKS=1)
    options = distributed.resolve_trainer_options(
        {"accelerator": "cpu", "devices": 2, "logger": False}
    )
    trainer = distributed.build_trainer(options)
    assert trainer.world_size == 2
    assert not trainer.strategy.cluster_environment.creates_processes_externally
