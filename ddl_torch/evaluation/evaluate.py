"""Run a method on test slices and score its reconstructions."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ddl_torch.evaluation.figures import extract_preview
from ddl_torch.evaluation.metrics import METRICS, Scoring, select_primary_metric
from ddl_torch.evaluation.resource_usage import describe_machine, measure_peak_bytes
from ddl_torch.evaluation.results import Result, Row
from ddl_torch.methods import Method, Solution
from ddl_torch.methods.layout import compute_magnitude
from ddl_torch.tasks import Example, Measurement
from ddl_torch.tasks.mri.self_supervision import SelfSupervisedExample

# Training has not converged if the last third of its steps gained more than this.
CONVERGENCE_THRESHOLD_DB = 0.1


class Case(NamedTuple):
    """One test slice.

    Attributes:
        subject: The subject's pseudonym.
        scan: The index of the scan within the subject.
        slice: The index of the slice within the scan.
        example: The measurement and its target.
        shown: Whether the report displays its images.
        origin: For `cbct_sr`, the classification of the scan.
        healthy: If a lesion was inserted, the same example without it.
    """

    subject: str
    scan: int
    slice: int
    example: Example
    shown: bool
    origin: str = ""
    healthy: Example | None = None


def is_still_improving(curve: Sequence[Sequence[float]]) -> bool:
    """Return whether the last third of training gained over `CONVERGENCE_THRESHOLD_DB`.

    Args:
        curve: [step, score in dB] at each validation. An empty curve counts as converged, and one
            with no point in the first two thirds as improving.
    """
    if not curve:
        return False
    last_step, last_score = curve[-1]
    earlier_scores = [score for step, score in curve if 3 * step <= 2 * last_step]
    return not earlier_scores or last_score - max(earlier_scores) > CONVERGENCE_THRESHOLD_DB


@torch.no_grad()
def evaluate_method(
    label: str, method: Method, cases: Iterable[Case], scoring: Scoring, *, warm_up: bool = True
) -> Result:
    """Reconstruct, time and score every case.

    Args:
        label: The method's name in the report.
        method: The fitted method, on the device of the cases.
        cases: The test slices.
        scoring: The metric settings.
        warm_up: Begin with an untimed call, which compiles kernels and measures peak memory.

    Returns:
        A result with one row for each case.
    """
    provenance = method.provenance
    result = Result(
        label,
        method.kind,
        fit_seconds=provenance.seconds,
        parameters=method.count_parameters(),
        pretraining=provenance.pretraining,
        steps=provenance.steps,
        still_improving=is_still_improving(provenance.curve),
        trials=provenance.trials,
        search_cut_short=bool(provenance.edges),
        validation_db=provenance.validation_db,
        settings=dict(vars(method.settings)),
        atoms=method.render_atoms(),
    )
    for case in cases:
        measurement, target = case.example
        if not result.rows:
            result.remarks, result.machine = (
                _collect_warnings(method, measurement),
                describe_machine(target.device),
            )
        if warm_up and not result.rows:
            weight_bytes = sum(tensor.nbytes for tensor in method.state_dict().values())
            result.peak_bytes = weight_bytes + measure_peak_bytes(
                partial(method, measurement), target.device
            )
        (image, warm_start), seconds = _solve_timed(method, measurement)
        slice_count = target.shape[:-2].numel()
        extra_columns: Row = {
            "data_residual": float(measurement.compute_relative_residual(image).mean())
        }
        if (solver := method.build_warm_start_method(measurement.family)) is not None:
            result.warm_start = solver.name
            initial_image, warm_start_seconds = warm_start or _time_warm_start(solver, measurement)
            metric_name = (
                "held_out_db" if isinstance(case.example, SelfSupervisedExample) else "psnr"
            )
            extra_columns[f"warm_start_{metric_name}"] = float(
                scoring.compute_primary_metric(initial_image, case.example).mean()
            )
            extra_columns["warm_start_seconds"] = warm_start_seconds / slice_count
        if case.healthy is not None:
            extra_columns["lesion_kept"] = _compute_lesion_recovery(
                method, case.example, image, case.healthy
            )
        record_case(result, case, image, scoring, seconds / slice_count, extra_columns)
    return result


def record_case(
    result: Result,
    case: Case,
    image: Tensor,
    scoring: Scoring,
    seconds: float | None,
    extra_columns: Row,
) -> None:
    """Score one reconstruction, and keep its previews if it is shown or is the worst so far.

    Args:
        result: The result to append the row to.
        case: The test slice.
        image: The solution, as `Method.solve` returns it.
        scoring: The metric settings.
        seconds: The run time for each slice, or None if it is unknown.
        extra_columns: Further values of the row.

    Raises:
        FloatingPointError: `image` is not finite.
    """
    if not image.isfinite().all():
        raise FloatingPointError("the reconstruction is not finite")
    measurement, target = case.example
    scores = scoring.score_solution(image, case.example, body=True)
    metric_name, combined_image = select_primary_metric(scores), measurement.combine_channels(image)
    row: Row = {"method": result.label, "subject": case.subject, "slice": case.slice}
    row |= dict.fromkeys(METRICS) | {"seconds": seconds, "scan": case.scan}
    row |= {name: float(values.mean()) for name, values in scores.items()}
    row |= scoring.compute_no_reference_metrics(combined_image) | (
        {"origin": case.origin} if case.origin else {}
    )
    result.rows.append(row := row | extra_columns)

    preview_row = row | {
        "image": extract_preview(combined_image),
        "target": extract_preview(target),
    }
    result.pictures += [preview_row] * case.shown
    same_origin_rows = [other for other in result.worst if other.get("origin", "") == case.origin]
    result.worst = [other for other in result.worst if other.get("origin", "") != case.origin]
    result.worst.append(min([*same_origin_rows, preview_row], key=lambda other: other[metric_name]))


def _collect_warnings(method: Method, measurement: Measurement) -> list[str]:
    search_warnings = [
        f"the search for {name} was not finished when the trials ran out."
        for name in method.provenance.edges
    ]
    return (
        method.check_training_range(measurement) + method.get_privacy_warnings() + search_warnings
    )


def _time_warm_start(solver: Method, measurement: Measurement) -> tuple[Tensor, float]:
    """Run the warm start of a user's method whose solution does not carry it."""
    solution, seconds = _solve_timed(solver, measurement)
    return solution.image, seconds


def _compute_lesion_recovery(
    method: Method, example: Example, image: Tensor, healthy: Example
) -> float:
    """Return the fraction of the lesion's contrast by which the two reconstructions differ."""
    lesion = compute_magnitude(example.target) - compute_magnitude(healthy.target)
    change = compute_magnitude(example.measurement.combine_channels(image)) - compute_magnitude(
        method(healthy.measurement)
    )
    return float((change * lesion).sum() / lesion.square().sum())


def _solve_timed(method: Method, measurement: Measurement) -> tuple[Solution, float]:
    start_time = time.perf_counter()
    solution = method.compute_solution(measurement)
    solution.image.flatten()[0].item()  # waits for the device
    return solution, time.perf_counter() - start_time
