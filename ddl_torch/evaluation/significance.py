"""Significance of the differences between methods, and the verdict that reports print."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ddl_torch.evaluation.metrics import PRIMARY_METRICS
from ddl_torch.evaluation.results import Result
from ddl_torch.evaluation.statistics import CONFIDENCE, MIN_SUBJECT_COUNT, compute_margins

_WEAK_BASELINE_DB = 0.1


@dataclass(frozen=True)
class Difference:
    """The paired difference between a method and a reference method.

    Attributes:
        mean: The mean gain over subjects, in dB.
        margin: The half-width of its confidence interval in dB, or None with too few subjects.
        win_count: The number of subjects with a positive gain.
        subject_count: The number of subjects.
        undertrained: Whether either training ended before convergence.
        undertuned: Whether tuning was incomplete for the reference, or for a method without gain.
    """

    mean: float
    margin: float | None
    win_count: int
    subject_count: int
    undertrained: bool
    undertuned: bool = False

    @property
    def interval(self) -> tuple[float, float] | None:
        """The confidence interval in dB, or None with too few subjects."""
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    @property
    def verdict(self) -> str:
        """The text of the report's `verdict` column."""
        if self.undertrained:
            return "none: still improving"
        if self.undertuned:
            return "none: search cut short"
        if self.margin is None:
            return "too few subjects"
        if abs(self.mean) > self.margin:
            return "better" if self.mean > 0 else "worse"
        return "no clear difference"


def compute_subject_gains(result: Result, other: Result) -> list[float]:
    """Return each subject's difference in the primary metric, in dB.

    Args:
        result: The method's result.
        other: The result to subtract, on the same subjects.
    """
    scores, other_scores = (r.average_by_subject(result.primary_metric) for r in (result, other))
    return [scores[subject] - other_scores[subject] for subject in scores]


def compute_differences(pairs: Sequence[tuple[Result, Result]]) -> list[Difference]:
    """Compute paired differences with simultaneous confidence intervals.

    Args:
        pairs: (method, reference) results, all on the same subjects.

    Returns:
        The gain of the method over the reference, for each pair.
    """
    if not pairs:
        return []
    gains = np.array([compute_subject_gains(*pair) for pair in pairs]).T
    seed_differences = [
        np.subtract(a.seed_offsets or [0], b.seed_offsets or [0]).tolist() for a, b in pairs
    ]
    folds = [round(fold) for fold in pairs[0][0].average_by_subject("fold").values()]
    has_enough_subjects = len(gains) >= MIN_SUBJECT_COUNT
    half_widths = (
        compute_margins(gains, seed_differences, folds).tolist()
        if has_enough_subjects
        else [None] * len(pairs)
    )
    return [
        Difference(
            mean=sum(column.tolist()) / len(column),
            margin=half_widths[index],
            win_count=int((column > 0).sum()),
            subject_count=len(column),
            undertrained=first.still_improving or second.still_improving,
            undertuned=second.search_cut_short or (first.search_cut_short and column.sum() <= 0),
        )
        for index, ((first, second), column) in enumerate(zip(pairs, gains.T, strict=True))
    ]


@dataclass(frozen=True)
class SignificanceReport:
    """The comparison of methods against a baseline and against each other.

    Attributes:
        ranked: The successful results, best first.
        baseline_label: The label of the baseline, if the user selected one.
    """

    ranked: list[Result]
    baseline_label: str | None = None

    @cached_property
    def baseline(self) -> Result:
        """The selected baseline, or else the best classical method on validation.

        If one has no validation score, the test score decides, which can only lower the gains.
        """
        if requested := next(
            (candidate for candidate in self.ranked if candidate.label == self.baseline_label), None
        ):
            return requested
        if any(result.validation_db is None for result in self._classical_results):
            return self._classical_results[0]
        candidates = self._classical_results or self.ranked
        return max(
            candidates,
            key=lambda candidate: (candidate.validation_db or -math.inf, candidate.label),
        )

    @property
    def _classical_results(self) -> list[Result]:
        return [result for result in self.ranked if result.kind == "classical"]

    @cached_property
    def gains(self) -> dict[str, Difference]:
        """The difference of every other method from the baseline, by label."""
        others = [result for result in self.ranked if result is not self.baseline]
        paired_differences = compute_differences([(result, self.baseline) for result in others])
        return {result.label: gain for result, gain in zip(others, paired_differences, strict=True)}

    @property
    def converged_results(self) -> list[Result]:
        """The results that are not still improving, best first."""
        return [result for result in self.ranked if not result.still_improving]

    def describe_verdict(self) -> list[str]:
        """Return sentences on the best method, on methods without a verdict and on the baseline."""
        unconverged_labels = [result.label for result in self.ranked if result.still_improving]
        lines = (
            [self._describe_best_method(has_unconverged=bool(unconverged_labels))]
            if len(self.converged_results) > 1
            else []
        )
        if unconverged_labels:
            lines.append(
                f"No verdict on {', '.join(unconverged_labels)}: still improving when training "
                "ended."
            )
        undertuned_labels = [result.label for result in self.ranked if result.search_cut_short]
        if undertuned_labels and len(self.ranked) > 1:
            lines.append(
                f"No verdict against {', '.join(undertuned_labels)}: the search for settings was "
                "cut short; raise tuning_trials."
            )
        if self._classical_results and self._classical_results[0] is not self.ranked[0]:
            gain = self.gains.get(self._classical_results[0].label)
            if gain and gain.mean >= _WEAK_BASELINE_DB:
                lines.append(
                    f"The baseline {self.baseline.label} is {gain.mean:.2f} dB below the classical "
                    f"method {self._classical_results[0].label}."
                )
        return lines

    def _describe_best_method(self, *, has_unconverged: bool) -> str:
        best, *other_results = self.converged_results
        # The best is selected by its score, so it needs simultaneous intervals (Hsu 1984).
        best_gains = compute_differences([(best, other) for other in other_results])
        runner_up, runner_up_gain = other_results[0], best_gains[0]
        text = f"{best.label} has the highest {PRIMARY_METRICS[best.primary_metric]}"
        text += " of those that get a verdict" * has_unconverged
        text += f", {runner_up_gain.mean:.2f} dB above {runner_up.label}"
        if (gain := self.gains.get(best.label)) and not (gain.undertrained or gain.undertuned):
            if self.baseline is not runner_up:
                text += f" and {gain.mean:.2f} dB above the baseline {self.baseline.label}"
            if interval := gain.interval:
                text += f" ({CONFIDENCE:.0%} interval {interval[0]:.2f} to {interval[1]:.2f})"
        if runner_up_gain.subject_count == 1:
            return f"{text}, but one test subject is too few to tell whether that is chance."
        if runner_up_gain.margin is None:
            return (
                f"{text}, but {runner_up_gain.subject_count} test subjects are too few to "
                "tell whether "
                f"that is chance (it is ahead of {runner_up.label} on {runner_up_gain.win_count})."
            )
        tied_labels = [
            other.label
            for other, difference in zip(other_results, best_gains, strict=True)
            if difference.mean <= (difference.margin or 0)
        ]
        if not tied_labels and any(
            result.search_cut_short for result in (self.baseline, *other_results)
        ):
            return (
                f"{text}; on {runner_up_gain.subject_count} test subjects, more tuning may "
                "change that."
            )
        conclusion = (
            f"over {', '.join(tied_labels)} may be chance"
            if tied_labels
            else "over every other method is clear"
        )
        return f"{text}; on {runner_up_gain.subject_count} test subjects, its lead {conclusion}."
