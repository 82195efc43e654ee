"""Timing, process isolation and tables for the benchmarks."""

import argparse
import multiprocessing
import os
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest.mock import patch

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
)


def measure_min_seconds(
    function: Callable[[], object], repeats: int = 5, *, skip_warm_up: bool = False
) -> float:
    """Return the shortest duration of `repeats` calls, after a warm-up call unless it is skipped.

    A process limited to one thread is timed by its CPU time, which other programs disturb less.
    """
    clock = time.process_time if os.environ.get("OMP_NUM_THREADS") == "1" else time.perf_counter
    if not skip_warm_up:
        function()
    durations = []
    for _ in range(repeats):
        start = clock()
        function()
        durations.append(clock() - start)
    return min(durations)


def run_in_subprocess[Result](
    function: Callable[..., Result], *args: Any, threads: int = 1
) -> Result:
    """Run `function(*args)` in a fresh interpreter, where no other library's threads interfere."""
    with (
        patch.dict(os.environ, dict.fromkeys(THREAD_VARIABLES, str(threads))),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(function, *args).result()


class ResourceUsage(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    peak_kilobytes: float


def measure_ddl_usage(*arguments: object, working_directory: str | None = None) -> ResourceUsage:
    """Run `ddl` under GNU time, because a direct child would inherit this process's peak memory."""
    command = ["time", "-f", "%e %U %S %M", "ddl", *map(str, arguments)]
    process = subprocess.run(command, cwd=working_directory, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)
    wall, user, system, kilobytes = map(float, process.stderr.split()[-4:])
    return ResourceUsage(wall, user + system, kilobytes)


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print a Markdown table whose columns are the rows' keys."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    print("| " + " | ".join(columns) + " |")
    print("|" + "---|" * len(columns))
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
        print("| " + " | ".join(texts) + " |")


def parse_threads() -> int:
    """Parse `--threads` from the command line."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--threads", type=int, default=1, help="threads for us and for each peer")
    return parser.parse_args().threads
