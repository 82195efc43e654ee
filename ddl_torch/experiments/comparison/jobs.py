"""Distribution of a comparison's runs over jobs that share its output directory."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ddl_torch._utils.console import print_status
from ddl_torch.evaluation.results import Result
from ddl_torch.experiments.checkpointing import save_atomically
from ddl_torch.experiments.comparison.candidates import ComparisonContext, MethodRun
from ddl_torch.experiments.comparison.execution import RunResults, execute_run
from ddl_torch.experiments.run_directory import RunDirectory


def run_shard(
    runs: Sequence[MethodRun], context: ComparisonContext, job_index: int, job_count: int
) -> None:
    """Execute one job's runs, and store their results for `execute_in_jobs`.

    Runs are sorted by label and assigned round-robin, which spreads a slow method over all jobs.

    Args:
        runs: All runs of the comparison.
        context: The settings that all runs share.
        job_index: This job's index, from 0.
        job_count: The number of jobs.
    """
    executed_labels: set[str] = set()
    for run in sorted(runs, key=lambda run: run.label)[job_index::job_count]:
        print_status(run.subdirectory)
        run_results = execute_run(run, context, cold=run.label not in executed_labels)
        executed_labels.add(run.label)
        serialised = {name: list(map(vars, results)) for name, results in run_results.items()}
        save_atomically(serialised, _get_results_path(run, context))


def execute_in_jobs(runs: Sequence[MethodRun], context: ComparisonContext) -> list[RunResults]:
    """Launch the jobs and load their results. This process may be on a login node, and only waits.

    Args:
        runs: All runs of the comparison.
        context: The settings that all runs share, with `launch_jobs` set.

    Returns:
        The results of each run, in the order of `runs`.
    """
    assert context.launch_jobs is not None
    context.launch_jobs(len(runs))
    return [_load_results(_get_results_path(run, context)) for run in runs]


def _get_results_path(run: MethodRun, context: ComparisonContext) -> Path:
    return (
        RunDirectory.from_path(context.output_directory)
        .get_method_directory(run.subdirectory)
        .private
        / "outcomes.pt"
    )


def _load_results(path: Path) -> RunResults:
    stored = torch.load(path, map_location="cpu", weights_only=True)
    return {name: [Result(**fields) for fields in results] for name, results in stored.items()}
