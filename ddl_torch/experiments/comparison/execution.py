"""Execution of one run: training and testing, unless an earlier call has stored its results."""

from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from ddl_torch._utils.console import print_status, track_progress
from ddl_torch.evaluation.evaluate import evaluate_method
from ddl_torch.evaluation.results import CONTROL, Result
from ddl_torch.experiments.checkpointing import save_atomically
from ddl_torch.experiments.comparison.candidates import (
    ComparisonContext,
    EvaluationSet,
    ExternalCandidate,
    MethodRun,
)
from ddl_torch.experiments.comparison.cases import (
    compute_fingerprint,
    generate_cases,
    is_same_fingerprint,
)
from ddl_torch.experiments.comparison.external_results import evaluate_files, find_reconstructions
from ddl_torch.experiments.run_directory import RunDirectory, get_data_identity
from ddl_torch.experiments.storage_errors import find_storage_error
from ddl_torch.experiments.train import run_training_pipeline
from ddl_torch.experiments.training_plan import TrainingPlan
from ddl_torch.methods import Method

RunResults = dict[str, list[Result]]  # by the name of the test set


def get_run_identity(run: MethodRun) -> dict[str, Any]:
    """Return the settings that a resumed run must match; none for external reconstructions.

    Args:
        run: The run to describe.
    """
    if isinstance(run.candidate, ExternalCandidate):
        return {}
    return get_data_identity(run.data) | run.candidate.get_identity()


def execute_run(run: MethodRun, context: ComparisonContext, *, cold: bool) -> RunResults:
    """Train a run's candidate if it needs it, and score it on each test set.

    Args:
        run: The run to execute.
        context: The settings that all runs share.
        cold: Whether this is the method's first run in this process, so that its caches are empty.

    Returns:
        The results by the name of the test set. A failure gives results whose `error` is set; only
        storage errors propagate.
    """
    label, candidate, run_results = run.label, run.candidate, {}
    directory = RunDirectory.from_path(context.output_directory).get_method_directory(
        run.subdirectory
    )
    if identity := get_run_identity(run):
        directory.record_identity(identity)
    try:
        if isinstance(candidate, ExternalCandidate):
            return {
                item.name: [_evaluate_external(label, candidate, item, context)]
                for item in run.test_sets
            }
        if isinstance(candidate, TrainingPlan):
            method = run_training_pipeline(candidate, run.data, directory, context.device)
        else:
            method = candidate.method.to(context.device)
        cache: dict[object, list[Result]] = {}  # some sweeps repeat the same measurements
        for test_set in run.test_sets:
            key = repr(test_set.data.task), id(test_set.data.split.test), test_set.lesion_contrast
            if key not in cache:
                needs_warm_up = cold or bool(
                    test_set.name
                )  # a sweep's next value may need other caches
                cache[key] = _evaluate_method(
                    label, method, test_set, directory, context, cold=needs_warm_up
                )
            run_results[test_set.name] = cache[key]
    except Exception as error:  # the other methods continue after one has failed
        if find_storage_error(error):  # every other method would fail too
            raise
        print_status(f"{label} failed: {type(error).__name__}: {error}")
        # The message stays on the terminal, as it may hold a path.
        kind = "external" if isinstance(candidate, ExternalCandidate) else candidate.method.kind
        failure = Result(label, kind, error=type(error).__name__)
        return {test_set.name: [failure] for test_set in run.test_sets} | run_results
    return run_results


def _evaluate_external(
    label: str, candidate: ExternalCandidate, test_set: EvaluationSet, context: ComparisonContext
) -> Result:
    files = find_reconstructions(candidate.directory, test_set.data.select_test_slices())
    cases = track_progress(generate_cases(test_set, context.device), "scoring", len(files))
    return evaluate_files(label, files, cases, test_set.data.task, context.scoring)


def _evaluate_method(
    label: str,
    method: Method,
    test_set: EvaluationSet,
    directory: RunDirectory,
    context: ComparisonContext,
    *,
    cold: bool,
) -> list[Result]:
    """Return a method's result and, if it reads a guide image, that of its control."""
    data = test_set.data
    slice_keys = [
        subject.pseudonym + slice_record.digest
        for subject, slice_record in data.select_test_slices().items
    ]

    def load_or_evaluate(name: str, *, control: bool) -> Result:
        kind = "control" if control else "test"
        path = directory.private / test_set.name / f"{kind}-scores-{method.provenance.steps}.pt"
        cases = generate_cases(test_set, context.device, control=control)
        current_fingerprint = compute_fingerprint(first_case := next(cases))
        if path.exists():
            stored = torch.load(path, map_location="cpu", weights_only=True)
            if stored["slices"] == slice_keys and is_same_fingerprint(
                stored["measured"], current_fingerprint
            ):
                search_status = {"search_cut_short": bool(method.provenance.edges)}
                return Result(**stored["result"] | search_status)
            print_status(f"{name}: its stored scores are of other measurements; testing again")
        all_cases = track_progress(
            chain([first_case], cases), "testing", len(data.select_test_slices())
        )
        new_result = evaluate_method(name, method, all_cases, context.scoring, warm_up=cold)
        save_atomically(
            {"slices": slice_keys, "measured": current_fingerprint, "result": vars(new_result)},
            path,
        )
        return new_result

    result = load_or_evaluate(label, control=False)
    if not method.guided:
        return [result]
    control_name = "wrong MR" if data.task.family == "ct" else "wrong CT"
    if len({subject.name for subject in data.split.list_subjects()}) == 1:
        return [
            replace(
                result,
                remarks=[*result.remarks, f"No other subject can give a {control_name} image."],
            )
        ]
    return [
        result,
        replace(load_or_evaluate(f"{label} ({control_name})", control=True), kind=CONTROL),
    ]
