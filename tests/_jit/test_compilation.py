"""Kernel caching when the default cache directory cannot be written."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ddl_torch

KERNEL_SOURCE = """
from ddl_torch._jit.compilation import kernel

@kernel()
def twice(x):
    return 2 * x
"""
CALL_SOURCE = "from locked import twice; print(twice(2), len(twice.stats.cache_hits))"


@pytest.mark.skipif(sys.platform == "win32", reason="needs os.getuid")
@pytest.mark.parametrize(("mode", "expected_second_output"), [(None, "4 1"), (0o777, "4 0")])
def test_read_only_install_caches_only_in_private_temporary_directory(
    tmp_path, mode, expected_second_output
):
    (tmp_path / "locked.py").write_text(KERNEL_SOURCE)
    (unwritable_path := tmp_path / "__pycache__").touch()  # A regular file blocks even root.
    if mode:
        (cache_directory := tmp_path / f"ddl-kernels-{os.getuid()}").mkdir()
        cache_directory.chmod(mode)
    environment = {"HOME": unwritable_path, "TMPDIR": tmp_path}
    environment["PYTHONPATH"] = Path(ddl_torch.__file__).parents[1]
    command = [sys.executable, "-c", CALL_SOURCE]
    outputs = [subprocess.check_output(command, cwd=tmp_path, env=environment) for _ in range(2)]
    assert [run.decode().strip() for run in outputs] == ["4 0", expected_second_output]


def test_kernel_runs_when_its_cache_cannot_be_written(tmp_path):
    pytest.importorskip("resource")
    (tmp_path / "locked.py").write_text(KERNEL_SOURCE)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10)); "
    output = subprocess.check_output([sys.executable, "-Bc", limit + CALL_SOURCE], cwd=tmp_path)
    assert output.split() == [b"4", b"0"]


def test_changed_helper_module_invalidates_the_cache(tmp_path):
    package = tmp_path / "ddl_torch"
    shutil.copytree(Path(ddl_torch.__file__).with_name("_jit"), package / "_jit")
    (package / "__init__.py").touch()
    (tmp_path / "locked.py").write_text(KERNEL_SOURCE)

    def count_cache_hits():
        return int(
            subprocess.check_output([sys.executable, "-c", CALL_SOURCE], cwd=tmp_path).split()[1]
        )

    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    (package / "_jit" / "simd.py").write_text("# changed")
    assert count_cache_hits() == 0
