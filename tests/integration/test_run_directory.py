"""What `out=` may hold, its permissions, and failures to write it."""

import errno
import os
import resource
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from tensorboard.summary.writer.record_writer import RecordWriter

from ddl_torch.experiments.private_directory import lock_run


@pytest.fixture
def run_train(ddl, ct_directory):
    data = f"data.path={ct_directory}", "data.validation_slices=1"
    return lambda *options: ddl("train", "method=bicubic", *data, "out=run", *options)


def read_tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("private/config.yaml", []),
        ("private/identity.json", []),
        ("private", []),
        ("model.ckpt", []),
        ("private/multirun.yaml", ["--multirun", "task.scale=2,3"]),
    ],
)
def test_rejects_foreign_files(run_train, name, options):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("the user's own")
    before = read_tree()
    run = run_train(*options)
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert read_tree() == before


@pytest.mark.parametrize("name", ["summary.csv", "report.html", "figures/reconstructions-2.pdf"])
def test_demo_rejects_foreign_files(ddl, name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("the user's own")
    before = read_tree()
    run = ddl("demo", "-o", "run")
    assert (run.status, read_tree()) == (2, before)
    assert name in run.err


def test_rejects_overwriting_its_split_file(run_train):
    assert run_train().status == 0
    before = read_tree()
    run = run_train("data.split_file=run/private/subjects.csv")
    assert (run.status, read_tree()) == (2, before)
    assert "subjects.csv is the input" in run.err


def test_run_inside_its_data_directory_resumes(run_train, ct_directory, monkeypatch):
    monkeypatch.chdir(ct_directory)
    run_train()
    assert "already finished" in run_train().err


@pytest.mark.parametrize(("source_mode", "expected"), [(0o644, 0o755), (0o600, 0o700)])
def test_run_permissions_do_not_exceed_source_permissions(
    run_train, ct_directory, source_mode, expected, request
):
    umask = os.umask(0o022)
    request.addfinalizer(lambda: os.umask(umask))
    ct_directory.chmod(0o755)
    for path in ct_directory.iterdir():
        path.chmod(source_mode)
    assert run_train("--multirun", "task.scale=2").status == 0
    assert [get_mode(f"run/{name}") for name in ("0", "0/private", "private")] == [
        expected,
        0o700,
        0o700,
    ]


def test_rerun_removes_partial_files_and_restricts_private(run_train):
    run_train()
    Path("run/private").chmod(0o755)
    Path("run/private/.partial-0000abcd-x/content").mkdir(parents=True)
    Path("run/.partial-0123456789ab.ckpt").write_bytes(b"half")
    assert run_train().status == 0
    assert (list(Path("run").rglob(".partial-*")), get_mode("run/private")) == ([], 0o700)


def test_rejects_a_second_writer(run_train):
    Path("run/private").mkdir(parents=True)
    with lock_run(Path("run/private")):
        run = run_train()
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert "another process is writing to run" in run.err
    assert run_train().status == 0


def test_full_temporary_directory_is_named(run_train, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with limit_file_size(20_000):
        run = run_train()
    assert (run.status, run.err.count("\n")) == (2, 1)
    assert f"{tmp_path} cannot hold the decoded slices (File too large)" in run.err


@pytest.mark.parametrize("target", [(torch, "save"), (RecordWriter, "write")])
def test_full_disk_ends_a_comparison_with_one_line(ddl, ct_directory, monkeypatch, target):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    options = "compare", "methods=[bicubic]", "folds=1", f"data.path={ct_directory}", "out=run"
    monkeypatch.setattr(*target, raise_disk_full)
    run = ddl(*options)
    assert run.status == 2
    assert run.err.splitlines()[-1].startswith("ddl: run")
    assert run.err.count("No space left on device") == 1
    assert not Path("run/report.html").exists()
