"""`ddl compare`: dispatch of the resolved config to a comparison, a sweep or an export."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf

from ddl_torch._utils.resources import list_shipped_checkpoints
from ddl_torch._utils.settings import (
    build_settings,
    create_unknown_name_error,
    list_field_names,
    require_known,
)
from ddl_torch.cli.config.run_inputs import list_inputs
from ddl_torch.cli.config.structure import check_method_types
from ddl_torch.cli.config.values import add_fixed_settings, get_positive_integer, resolve_config
from ddl_torch.errors import InputError
from ddl_torch.evaluation.metrics import Scoring
from ddl_torch.evaluation.report.curves import group_sweep_curves
from ddl_torch.evaluation.report.writing import Section
from ddl_torch.experiments.comparison.candidates import (
    Candidate,
    CheckpointCandidate,
    ComparisonContext,
    ExternalCandidate,
)
from ddl_torch.experiments.comparison.compare import build_runs, run_comparison
from ddl_torch.experiments.comparison.cross_validation import RepetitionPlan
from ddl_torch.experiments.comparison.external_results import export_measurements
from ddl_torch.experiments.comparison.jobs import run_shard
from ddl_torch.experiments.comparison.sweep import Sweep, run_sweep
from ddl_torch.experiments.compression.study import run_compression_study
from ddl_torch.experiments.run_directory import RunDirectory, print_data_messages
from ddl_torch.experiments.training_plan import TrainingPlan
from ddl_torch.experiments.tuning import DEFAULT_MAX_TRIALS
from ddl_torch.methods import get_method_class, list_method_names
from ddl_torch.methods.loading import resolve_checkpoint_path
from ddl_torch.tasks import Task
from ddl_torch.training import ScanDataModule
from ddl_torch.training.distributed import get_trainer_device


def _build_context(
    values: dict[str, Any],
    output_directory: Path,
    command: str = "",
    launch_jobs: Callable[[int], None] | None = None,
) -> ComparisonContext:
    """Build the context. A user's primary config may omit any key that has a default here."""
    # A login node need not have the device that its jobs ask for.
    local_options = {"accelerator": "cpu", "devices": 1} if launch_jobs else {}
    return ComparisonContext(
        output_directory,
        build_settings(Scoring, values["scoring"], "scoring"),
        get_trainer_device(values["trainer"] | local_options),
        OmegaConf.to_yaml(values),
        command,
        values.get("baseline"),
        get_positive_integer(values, "folds"),
        get_positive_integer(values, "seeds"),
        launch_jobs,
    )


def run_job(values: dict[str, Any], data: ScanDataModule, output_directory: Path) -> None:
    """Execute one job's shard of a comparison that `run_from_config` has launched.

    Args:
        values: The resolved config, with the job's index in `job` and the job count in `jobs`.
        data: The comparison's data.
        output_directory: The comparison's directory.
    """
    context = _build_context(values, output_directory)
    if values.get("sweep"):
        runs = Sweep.from_config(values["sweep"], data, partial(_build_candidates, values)).runs
        repetitions = Sweep.plan_repetitions(context)
    else:
        candidates = _build_candidates(values, data.task, {})
        runs = build_runs(candidates, data)
        repetitions = RepetitionPlan.from_data(data, candidates.values(), context)
    expanded_runs = [method_run for _, method_run in repetitions.expand_runs(runs)]
    run_shard(expanded_runs, context, values["job"], values["jobs"])


def run_from_config(
    values: dict[str, Any],
    data: ScanDataModule,
    output_directory: Path,
    command: str,
    launch_jobs: Callable[[int], None] | None,
) -> None:
    """Run the comparison, sweep or export that a config describes, and print its result.

    Args:
        values: The resolved config.
        data: The comparison's data.
        output_directory: The comparison's directory.
        command: The command line to show in the report, without subject names or paths.
        launch_jobs: Executes the given number of runs in other processes, or None for this one.

    Raises:
        SystemExit: If a method failed. The report is written first.
    """
    context = _build_context(values, output_directory, command, launch_jobs)
    if (export_directory := values.get("export")) is not None:
        if values.get("sweep"):
            raise InputError("export writes one set of measurements; leave out the sweep.")
        candidates = _build_candidates(values, data.task, {}).values()
        splits = RepetitionPlan.from_data(data, candidates, context).folds or [data.split]
        export_measurements(
            [data.with_split(split) for split in splits], Path(str(export_directory)).expanduser()
        )
        print_data_messages(data)
        print(export_directory)
        return
    RunDirectory.from_path(output_directory).guard_inputs(list_inputs(values, data.settings))
    sections = _dispatch_comparison(values, data, context)
    if swept_settings := sections[0].tags.keys() - {"origin"}:
        for curves in group_sweep_curves(sections, *swept_settings):
            print(curves.format_text())
    else:
        for section in sections:
            print(f"{section.title}\n" * (len(sections) > 1) + section.format_text())
    print(output_directory / "report.html")
    if failed_labels := dict.fromkeys(r.label for s in sections for r in s.results if r.error):
        sys.exit(f"ddl: {', '.join(failed_labels)} failed; the same command tries again.")


def _dispatch_comparison(
    values: dict[str, Any], data: ScanDataModule, context: ComparisonContext
) -> list[Section]:
    build_candidates, sweep_config = partial(_build_candidates, values), values.get("sweep")
    if (threshold_db := values.get("threshold_db")) is not None:
        return run_compression_study(
            Sweep.from_config(sweep_config, data, build_candidates), threshold_db, context
        )
    if sweep_config:
        return run_sweep(Sweep.from_config(sweep_config, data, build_candidates), context)
    return run_comparison(build_candidates(data.task, {}), data, context)


def _build_candidates(
    values: dict[str, Any], task: Task, swept_settings: Mapping[str, Any]
) -> dict[str, Candidate]:
    """Build the candidates by label. `swept_settings` apply to each method that has them."""
    names, task_config = list(map(str, values["methods"])), {"name": task.name} | asdict(task)
    max_trials = get_positive_integer(values, "tuning_trials") or DEFAULT_MAX_TRIALS
    require_known("method under settings", values["settings"], names)
    candidates: dict[str, Candidate] = {}
    for name in names:
        overrides = values["settings"].get(name, {})
        if not isinstance(overrides, dict):
            raise InputError(f"settings.{name} needs a key, as in settings.tv.weight=0.2.")
        check_method_types(overrides, f"settings.{name}.")
        if (method := _compose_method_config(name, task_config, overrides)) is not None:
            setting_names = (
                list_field_names(get_method_class(method["name"]).Settings)
                if "name" in method
                else ()
            )
            applicable = {
                key: swept_settings[key] for key in setting_names if key in swept_settings
            }
            method = add_fixed_settings(method | applicable, [*overrides, *applicable])
            overrides_steps = "steps" in (overrides.get("recipe") or {})
            trainer = values["trainer"] | ({"max_steps": None} if overrides_steps else {})
            candidates[name] = TrainingPlan.from_config(
                method, task, trainer, values["seed"], max_trials
            )
        elif (path := resolve_checkpoint_path(name)) is not None:
            checkpoint = CheckpointCandidate.load(path, overrides)
            candidates[checkpoint.label] = checkpoint
        else:
            raise create_unknown_name_error(
                "method",
                name,
                {*_list_method_configs(), *list_method_names(), *list_shipped_checkpoints()},
            )
    candidates |= _build_external_candidates(values.get("reconstructions") or {}, list(candidates))
    if not candidates:
        raise InputError("methods=[] names nothing to compare.")
    if (baseline := values.get("baseline")) is not None and baseline not in candidates:
        raise create_unknown_name_error("baseline", baseline, candidates)
    return candidates


def _build_external_candidates(
    directories: object, used_labels: list[str]
) -> dict[str, ExternalCandidate]:
    if not isinstance(directories, dict) or any(
        name in used_labels or "/" in str(name) for name in directories
    ):
        raise InputError("reconstructions needs a new name, as in reconstructions.bart=DIR.")
    return {
        str(name): ExternalCandidate(Path(str(path)).expanduser())
        for name, path in directories.items()
    }


def _list_method_configs() -> list[str]:
    return GlobalHydra.instance().config_loader().get_group_options("method")


def _compose_method_config(
    name: str, task: dict[str, Any], overrides: dict[str, Any]
) -> dict[str, Any] | None:
    """Return `method/<name>` from the shipped configs or `--config-dir`, or None if unknown."""
    if name in _list_method_configs():
        method = hydra.compose(f"method/{name}").method
    elif name in list_method_names():
        method = {"name": name}
    else:
        return None
    merged = OmegaConf.create(
        {"task": task, "method": OmegaConf.to_container(OmegaConf.create(method))}
    )
    merged.merge_with({"method": overrides})
    return resolve_config(merged)["method"]
