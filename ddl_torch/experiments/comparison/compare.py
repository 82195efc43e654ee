"""Train several methods on the same subjects, and score them on the same measurements."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ddl_torch._utils.console import format_remaining_time, print_status
from ddl_torch.data.cbct import build_cbct_remarks
from ddl_torch.data.simulation import describe_simulation
from ddl_torch.data.split import list_digests
from ddl_torch.errors import InputError, prefix_errors_with_path
from ddl_torch.evaluation.report.writing import Section, write_report
from ddl_torch.evaluation.results import Result, average_seeds, merge_folds
from ddl_torch.experiments.comparison.candidates import (
    Candidate,
    CheckpointCandidate,
    ComparisonContext,
    EvaluationSet,
    ExternalCandidate,
    MethodRun,
)
from ddl_torch.experiments.comparison.cross_validation import RepetitionPlan
from ddl_torch.experiments.comparison.execution import RunResults, execute_run, get_run_identity
from ddl_torch.experiments.comparison.external_results import find_reconstructions
from ddl_torch.experiments.comparison.jobs import execute_in_jobs
from ddl_torch.experiments.run_directory import RunDirectory, get_data_identity
from ddl_torch.experiments.training_plan import TrainingPlan
from ddl_torch.messages import WarningMessage
from ddl_torch.tasks import CbctSuperResolution
from ddl_torch.training import ScanDataModule


def run_comparison(
    candidates: dict[str, Candidate], data: ScanDataModule, context: ComparisonContext
) -> list[Section]:
    """Score the candidates and write the report. Runs that finished earlier are not repeated.

    Args:
        candidates: The candidates, by label.
        data: The training, validation and test data.
        context: The settings that all candidates share.

    Returns:
        The report's sections, one for each origin of the test slices.
    """
    runs, repetitions = (
        build_runs(candidates, data),
        RepetitionPlan.from_data(data, candidates.values(), context),
    )
    (results,) = score_runs(runs, data, context, repetitions).values()
    notes = list_report_notes(runs, data) + repetitions.list_notes(runs)
    sections = build_sections(data.task.name, results, data, context, repetitions, notes)
    title = "Comparison of reconstruction methods"
    write_report(context.output_directory, title, sections, command=context.command)
    return sections


def build_runs(candidates: dict[str, Candidate], data: ScanDataModule) -> list[MethodRun]:
    """Return one run for each candidate, before the expansion into folds and seeds.

    Args:
        candidates: The candidates, by label.
        data: The data on which each is trained and tested.
    """
    return [
        MethodRun(label, candidate, data, label, [EvaluationSet("", data)])
        for label, candidate in candidates.items()
    ]


def score_runs(
    runs: list[MethodRun],
    data: ScanDataModule,
    context: ComparisonContext,
    repetitions: RepetitionPlan,
    **identity: Any,
) -> dict[str, list[Result]]:
    """Execute the runs in every fold and from every seed, and combine their results.

    Args:
        runs: The runs, before the expansion into folds and seeds.
        data: The comparison's data, whose identity and subjects are recorded.
        context: The settings that all runs share.
        repetitions: The folds and seeds.
        **identity: Further settings that a resumed comparison must match.

    Returns:
        One result for each label, by the name of the test set.
    """
    directory, seeded_runs = (
        RunDirectory.from_path(context.output_directory),
        repetitions.expand_runs(runs),
    )
    identity |= {"folds": len(repetitions.folds) or 1}
    identity |= get_data_identity(data) | {"scoring": context.scoring.get_identity()}
    directory.require_unused_or_matching(identity)
    for _, run in seeded_runs:
        _validate_run(run, directory.get_method_directory(run.subdirectory))
    execute_runs = execute_in_jobs if context.launch_jobs else _execute_sequentially
    with directory.open(data, identity, context.config_yaml, repetitions.folds):
        all_results = list(execute_runs([run for _, run in seeded_runs], context))

    # Keyed by test set, label and seed. Each list holds one result for each fold.
    grouped: dict[str, dict[str, dict[int, list[Result]]]] = defaultdict(dict)
    for (seed, _), run_results in zip(seeded_runs, all_results, strict=True):
        for name, results in run_results.items():
            for result in results:
                grouped[name].setdefault(result.label, defaultdict(list))[seed].append(result)
    return {
        name: [
            average_seeds(list(map(merge_folds, by_seed.values()))) for by_seed in by_label.values()
        ]
        for name, by_label in grouped.items()
    }


def _execute_sequentially(
    runs: Sequence[MethodRun], context: ComparisonContext
) -> Iterator[RunResults]:
    seconds_by_label: dict[str, float] = {}
    for index, run in enumerate(runs):
        line = f"[{index + 1}/{len(runs)}] {run.subdirectory}"
        if seconds_by_label:
            pending_labels = [pending.label for pending in runs[index:]]
            line += f"; {_format_remaining_time(pending_labels, seconds_by_label)}"
        print_status(line)
        yield (run_results := execute_run(run, context, cold=run.label not in seconds_by_label))
        results = [result for group in run_results.values() for result in group]
        seconds_by_label[run.label] = _compute_run_seconds(run, results)


def _format_remaining_time(labels: list[str], seconds_by_label: dict[str, float]) -> str:
    """Format the remaining time, assuming that a run lasts as long as its method's last one."""
    untimed, seconds = (
        set(labels) - set(seconds_by_label),
        sum(seconds_by_label.get(label, 0) for label in labels),
    )
    untimed_text = f"{len(untimed)} not yet timed"
    if not untimed:
        return f"{format_remaining_time(seconds)} in all"
    return f"{format_remaining_time(seconds)}, and {untimed_text}" if seconds else untimed_text


def _compute_run_seconds(run: MethodRun, results: list[Result]) -> float:
    """Return the recorded duration of a run, even if an earlier call executed it."""
    fit_seconds = results[0].fit_seconds * isinstance(run.candidate, TrainingPlan)
    slice_seconds = sum(row["seconds"] or 0 for result in results for row in result.rows)
    return fit_seconds + slice_seconds * run.data.task.depth


def _validate_run(run: MethodRun, directory: RunDirectory) -> None:
    """Reject a run that would fail hours later, or whose model has seen a test subject."""
    candidate, task = run.candidate, run.data.task
    if isinstance(candidate, ExternalCandidate):
        for test_set in run.test_sets:
            find_reconstructions(candidate.directory, test_set.data.select_test_slices())
        return
    directory.require_unused_or_matching(get_run_identity(run))
    path = (
        candidate.path if isinstance(candidate, CheckpointCandidate) else candidate.weights_path
    ) or Path(run.label)
    with prefix_errors_with_path(path):
        candidate.method.require_family(task.family)
        if candidate.method.guided and not task.guided:
            raise InputError(f"this model reads a guide image, which {task.name} lacks.")
    seen_digests = set(candidate.method.provenance.slice_hashes)
    for subject in (subject for test_set in run.test_sets for subject in test_set.data.split.test):
        if seen_digests.intersection(list_digests([subject])):
            raise InputError(
                f"{path} was trained or tuned on the test subject {subject.name}; "
                "choose others with data.test=[...]."
            )


def build_sections(
    title: str,
    results: list[Result],
    data: ScanDataModule,
    context: ComparisonContext,
    repetitions: RepetitionPlan,
    notes: list[str],
) -> list[Section]:
    """Build one report section for each origin of the test slices.

    Args:
        title: The sections' title, to which the origin is appended.
        results: One result for each method.
        data: The data on which the methods were tested.
        context: Supplies the scoring settings and the baseline.
        repetitions: Supplies the folds, whose subject counts the sections show.
        notes: The notes for the first section.

    Returns:
        The sections, in reverse alphabetical order of origin.
    """
    splits = repetitions.folds or [data.split]
    setup: dict[str, Any] = {
        "subjects" + f", fold {number}" * (len(splits) > 1): {
            subset: f"{len(subjects)} ({len(list_digests(subjects))} slices)"
            for subset, subjects in split.get_sets().items()
        }
        for number, split in enumerate(splits, start=1)
    }
    setup |= {"scoring": context.scoring.get_identity()}
    test_items = (data.with_split(split).select_test_slices().items for split in splits)
    origins = sorted(
        {slice_record.origin for items in test_items for _, slice_record in items}, reverse=True
    )
    return [
        Section(
            f"{title}: {origin}" if origin else title,
            data.task.family,
            [result.filter_by_origin(origin) for result in results],
            notes if origin == origins[0] else [],
            setup | get_data_identity(data),
            {"origin": origin} if origin else {},
            baseline=context.baseline,
            simulation=describe_simulation(data.task, data.split),
            warnings=[
                message for message in data.split.remarks if isinstance(message, WarningMessage)
            ],
        )
        for origin in origins
    ]


def list_report_notes(runs: Sequence[MethodRun], data: ScanDataModule) -> list[str]:
    """List the report's notes on the data and the candidates.

    Args:
        runs: The comparison's runs.
        data: The comparison's data.

    Returns:
        The notes, without the warnings, which go to `Section.warnings`.
    """
    notes = [item for item in data.split.remarks if not isinstance(item, WarningMessage)]
    candidates = [run.candidate for run in runs]
    if (depth := data.task.depth) > 1:
        scored_slices = "the middle half" if data.task.family == "ct" else "all"
        notes.append(
            f"Each test case is a volume of {depth} slices, named by its middle one. It is scored "
            f"by the mean over {scored_slices} of them, and counts as one slice in the tables."
        )
    if isinstance(data.task, CbctSuperResolution):
        notes += build_cbct_remarks(data.task, data.split.test)
    if plan := next((item for item in candidates if isinstance(item, TrainingPlan)), None):
        notes.append(
            f"Each method may try {plan.max_trials} settings on "
            f"{len(data.select_validation_slices())} "
            "validation slices. The sizes and training recipes of models are not searched."
        )
    if any(isinstance(candidate, CheckpointCandidate) for candidate in candidates):
        notes.append(
            "Checkpoints are scored as they are. No test slice is among those that one records as "
            "seen, but that check cannot recognise a cropped or resampled copy, or another scan of "
            "the same subject."
        )
    provenances = {
        e.label: e.candidate.method.provenance
        for e in runs
        if isinstance(e.candidate, CheckpointCandidate)
    }
    if names := ", ".join(
        label
        for label, provenance in provenances.items()
        if provenance.steps and not provenance.curve
    ):
        notes.append(f"Whether training had settled is not recorded for {names}.")
    if any(isinstance(candidate, ExternalCandidate) for candidate in candidates):
        notes.append("How external reconstructions were trained and tuned is not checked here.")
    return notes
