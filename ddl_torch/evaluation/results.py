"""The evaluation results of each method, and their aggregation over folds and seeds."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from ddl_torch.data import select_evenly_spaced
from ddl_torch.evaluation.metrics import METRICS, select_primary_metric

# The kind of a row that shows what a method does with a wrong input. It is not ranked.
CONTROL = "control"
DISPLAYED_SUBJECT_COUNT = 4

Row = dict[str, Any]
_LEADING_MEAN_COLUMNS = (*METRICS, "niqe", "held_out_db", "residual", "seconds")
_TRAILING_MEAN_COLUMNS = (
    "body_psnr",
    "body_ssim",
    "data_residual",
    "lesion_kept",
    "warm_start_seconds",
)


@dataclass
class Result:
    """The evaluation of one method.

    It holds only plain values and tensors, so that it is loaded without executing code.

    Attributes:
        label: The method's name in the report.
        kind: The method's category, such as `classical` or `learned`, or `CONTROL`.
        error: The error message, if the method failed.
        rows: The metrics of each slice.
        fit_seconds: The time spent on fitting and tuning.
        parameters: The parameter count.
        peak_bytes: The peak tensor memory of a reconstruction, including the weights.
        warm_start: The name of the method that computes its initial image.
        pretraining: A description of any pre-training.
        machine: A description of the machine that it was timed on.
        steps: The number of training steps.
        still_improving: Whether training ended before convergence.
        trials: The number of tuning trials.
        search_cut_short: Whether the trials ran out before the search had finished.
        validation_db: The primary metric on the validation set.
        seed_offsets: With several seeds, each seed's mean minus the overall mean, in dB.
        settings: The method's settings.
        remarks: Warnings for the report.
        pictures: The displayed rows, with previews under `image` and `target`.
        worst: The lowest-scoring row of each origin, with the same previews.
        atoms: The dictionary atoms, (K, h, w).
    """

    label: str
    kind: str = ""
    error: str | None = None
    rows: list[Row] = field(default_factory=list)
    fit_seconds: float = 0.0
    parameters: int = 0
    peak_bytes: int = 0
    warm_start: str = ""
    pretraining: str = ""
    machine: str = ""
    steps: int = 0
    still_improving: bool = False
    trials: int = 0
    search_cut_short: bool = False
    validation_db: float | None = None
    seed_offsets: list[float] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    pictures: list[Row] = field(default_factory=list)
    worst: list[Row] = field(default_factory=list)
    atoms: Tensor | None = None

    @property
    def primary_metric(self) -> str:
        """The name of the column by which it is ranked."""
        return select_primary_metric(
            [name for name, value in self.rows[0].items() if value is not None]
        )

    def average_by_subject(self, column: str) -> dict[str, float]:
        """Return the mean of a column for each subject that has it, sorted by subject.

        Args:
            column: A key of `rows`.
        """
        values = defaultdict(list)
        for row in self.rows:
            if row.get(column) is not None:
                values[row["subject"]].append(row[column])
        return {subject: fmean(numbers) for subject, numbers in sorted(values.items())}

    def mean(self, column: str) -> float:
        """Average a column over slices and then over subjects, so that subjects weigh equally.

        Args:
            column: A key of `rows`.
        """
        return fmean(self.average_by_subject(column).values())

    def has_column(self, column: str) -> bool:
        """Return whether any row has a value in a column.

        Args:
            column: A key of `rows`.
        """
        return any(row.get(column) is not None for row in self.rows)

    def get_worst_preview(self) -> Row | None:
        """Return the lowest-scoring row with its previews, or None if there is none."""
        metric_name = self.primary_metric
        return min(self.worst, key=lambda row: row[metric_name], default=None)

    def filter_by_origin(self, origin: str) -> Result:
        """Return a copy with only the slices of one origin.

        Args:
            origin: A value of the `origin` column, or "" for rows without one.
        """
        rows, pictures, worst = (
            [row for row in all_rows if row.get("origin", "") == origin]
            for all_rows in (self.rows, self.pictures, self.worst)
        )
        return replace(self, rows=rows, pictures=pictures, worst=worst)

    def build_summary(self) -> Row:
        """Return its row of `summary.csv`, without the comparison against the baseline."""
        identity_columns = {"method": self.label, "kind": self.kind}
        if self.error is not None:
            return identity_columns | {"status": "failed"}
        metric_name = self.primary_metric
        gain = (
            self.mean(metric_name) - self.mean(f"warm_start_{metric_name}")
            if self.warm_start
            else None
        )
        seed_deviation = float(np.std(self.seed_offsets, ddof=1)) if self.seed_offsets else None
        return (
            identity_columns
            | {"status": "ok"}
            | {
                column: self.mean(column)
                for column in _LEADING_MEAN_COLUMNS
                if self.has_column(column)
            }
            | {"fit_seconds": self.fit_seconds, "parameters": self.parameters}
            | {"warm_start": self.warm_start, "gain_over_warm_start": gain}
            | {"pretraining": self.pretraining}
            | {"subjects": len(self.average_by_subject(metric_name)), "slices": len(self.rows)}
            | {
                column: self.mean(column)
                for column in _TRAILING_MEAN_COLUMNS
                if self.has_column(column)
            }
            | {"peak_megabytes": self.peak_bytes / 1e6 or None, "steps": self.steps}
            | {"tuning_trials": self.trials, "still_improving": self.still_improving}
            | {"seed_deviation": seed_deviation}
        )


def merge_folds(results: Sequence[Result]) -> Result:
    """Concatenate one method's results on different subjects.

    Args:
        results: One result for each fold.

    Returns:
        The first failed result, or else all rows, with a `fold` column if there are several folds.
    """
    rows, pictures, worst = (
        [row for result in results for row in getattr(result, field_name)]
        for field_name in ("rows", "pictures", "worst")
    )
    if len(results) > 1:
        rows = [
            row | {"fold": fold}
            for fold, fold_result in enumerate(results, start=1)
            for row in fold_result.rows
        ]
        pictures = select_evenly_spaced(pictures, DISPLAYED_SUBJECT_COUNT)
    return _merge_results(results, rows=rows, pictures=pictures, worst=worst)


def average_seeds(results: Sequence[Result]) -> Result:
    """Average one method's results on the same slices.

    Args:
        results: One result for each training seed.

    Returns:
        The first failed result, or else the row-wise mean, with the previews of the first seed.
    """
    if len(results) == 1 or any(result.error for result in results):
        return _merge_results(results)
    rows = [
        {
            column: fmean(row[column] for row in slice_rows) if isinstance(value, float) else value
            for column, value in slice_rows[0].items()
        }
        for slice_rows in zip(*(result.rows for result in results), strict=True)
    ]
    means = [result.mean(result.primary_metric) for result in results]
    return _merge_results(results, rows=rows, seed_offsets=[mean - fmean(means) for mean in means])


def _merge_results(results: Sequence[Result], **changes: Any) -> Result:
    if failure := next((result for result in results if result.error), None):
        return failure
    validation = [r.validation_db for r in results if r.validation_db is not None]
    return replace(
        results[0],
        fit_seconds=fmean(result.fit_seconds for result in results),
        peak_bytes=max(result.peak_bytes for result in results),
        still_improving=2 * sum(result.still_improving for result in results) >= len(results),
        search_cut_short=any(result.search_cut_short for result in results),
        trials=max(result.trials for result in results),
        validation_db=fmean(validation) if validation else None,
        remarks=list(dict.fromkeys(remark for result in results for remark in result.remarks)),
        **changes,
    )
