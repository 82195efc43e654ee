"""Coordinate search over a method's settings on validation data, with a limit on trials."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ddl_torch._utils.console import show_progress_bar
from ddl_torch.errors import InputError
from ddl_torch.evaluation.metrics import Scoring
from ddl_torch.methods import Method
from ddl_torch.tasks import Example

DEFAULT_MAX_TRIALS = 40

# The gain at the end of a series above which it is extended. Integers count steps, which cost time.
_MIN_EXTENSION_GAIN_DB = {float: 0.002, int: 0.1}
# A trial is pruned once this many slices have all scored this far below the best trial's.
_PRUNING_SLICE_COUNT, _PRUNING_THRESHOLD_DB = 3, 0.1


class TuningResult(NamedTuple):
    """The result of a search.

    Attributes:
        method: The method with the best settings.
        solutions: Its solution of each validation example, in the examples' order.
    """

    method: Method
    solutions: list[Tensor]


class _CoordinateSearch:
    """Scores settings in dB: the PSNR or, without a reference, the fit to held-out samples."""

    def __init__(self, method: Method, examples: Sequence[Example], max_trials: int) -> None:
        self.method, self.max_trials = method, max_trials
        # Examples are grouped by subject. Interleave them, so that pruning samples across subjects.
        stride = math.ceil(len(examples) / _PRUNING_SLICE_COUNT)
        self.examples = sorted(enumerate(examples), key=lambda item: item[0] % stride)
        self.scores: dict[str, float] = {}  # keyed by repr, since settings may hold lists
        self.best_slice_scores: list[float] = []
        self.solutions: dict[str, list[Tensor]] = {}  # of each trial that improved the score

    def can_score(self, settings: Any) -> bool:
        return repr(settings) in self.scores or len(self.scores) < self.max_trials

    def score_settings(self, settings: Any) -> float:
        if not self.can_score(settings):
            return -math.inf
        if (key := repr(settings)) not in self.scores:
            self.scores[key] = self._run_trial(settings)
        return self.scores[key]

    def _run_trial(self, settings: Any) -> float:
        method, scores, solutions = self.method.with_settings(**vars(settings)), [], {}
        for index, example in self.examples:
            solutions[index] = method.solve(example.measurement)
            score = Scoring().compute_primary_metric(solutions[index], example)
            scores.append(float(score.mean().nan_to_num(-1e3)))
            gains = [new - old for new, old in zip(scores, self.best_slice_scores, strict=False)]
            if len(gains) >= _PRUNING_SLICE_COUNT and max(gains) < -_PRUNING_THRESHOLD_DB:
                return fmean(self.best_slice_scores) + fmean(gains)
        if not self.best_slice_scores or fmean(scores) > fmean(self.best_slice_scores):
            self.best_slice_scores = scores
            self.solutions[repr(settings)] = [solutions[index] for index in sorted(solutions)]
        return fmean(scores)

    def search_setting(self, initial: Any, name: str, candidates: list[Any]) -> tuple[Any, bool]:
        """Search the values of one setting, and keep the others as they are.

        A series of positive numbers is extended for as long as its best value lies at an end.

        Args:
            initial: The settings to start from.
            name: The setting to vary.
            candidates: The values to score.

        Returns:
            The best settings, and whether the limit on trials truncated the search.
        """

        def score_value(value: Any) -> float:
            return self.score_settings(replace(initial, **{name: value}))

        # The current value goes first, so the result never scores below the default settings.
        initial_values = [getattr(initial, name), *candidates]
        # A default that beats every candidate may lie beyond them, so it must not end the series.
        is_default = not self.scores or getattr(initial, name) is None
        reference_values = candidates if is_default else initial_values
        is_truncated = min(map(score_value, initial_values)) == -math.inf
        values = [
            value for value in candidates if type(value) in _MIN_EXTENSION_GAIN_DB and value > 0
        ]
        while len(values) > 1 and not is_truncated:
            if max(values, key=score_value) == values[0]:
                values.reverse()
            end, previous = values[-1], values[-2]
            gain, value_type = score_value(end) - score_value(previous), type(end)
            if (
                max(values + reference_values, key=score_value) != end
                or not gain >= _MIN_EXTENSION_GAIN_DB[value_type]
            ):
                break
            try:
                extended = replace(initial, **{name: _extrapolate_series(values)})
            except InputError:  # outside the setting's valid range
                break
            if getattr(extended, name) == end or (is_truncated := not self.can_score(extended)):
                break
            values.append(getattr(extended, name))
            if (
                value_type is int
                and score_value(values[-1]) < score_value(end) + _MIN_EXTENSION_GAIN_DB[int] / 2
            ):
                values.pop()
                break
        return replace(
            initial, **{name: max(initial_values + values, key=score_value)}
        ), is_truncated


def _extrapolate_series(series: list[Any]) -> Any:
    """Return the next term of a geometric series of floats or integers."""
    value = series[-1] ** 2 / series[-2]
    if isinstance(series[-1], float):
        return float(f"{value:.3g}")
    return max(1, round(value)) | all(number % 2 for number in series)  # kernels stay odd


@torch.no_grad()
def tune_settings(
    method: Method,
    examples: Sequence[Example],
    fixed_settings: Sequence[str] = (),
    max_trials: int = DEFAULT_MAX_TRIALS,
) -> TuningResult:
    """Search `method.search_space()` one setting at a time.

    Args:
        method: The method to tune. It is left unchanged, and the result shares its weights.
        examples: The validation examples.
        fixed_settings: The names of the settings to leave as they are.
        max_trials: The maximum number of settings to score.

    Returns:
        The method with the best settings, and its solution of each example.
    """
    search, best_settings = _CoordinateSearch(method, examples, max_trials), method.settings
    search_space = {
        name: values for name, values in method.search_space().items() if name not in fixed_settings
    }
    # Two passes, since the first chooses each setting while the later ones are still untuned.
    search_order, truncated = list(search_space) * min(2, len(search_space)), dict[str, bool]()
    with show_progress_bar("tuning", len(search_order)) as advance:
        for name in search_order:
            best_settings, is_truncated = search.search_setting(
                best_settings, name, search_space[name]
            )
            truncated.setdefault(name, is_truncated)  # the second pass only refines
            advance(1)
    method = method.with_settings(**vars(best_settings))
    method.provenance.trials = len(search.scores)
    method.provenance.edges = [name for name in search_space if truncated[name]]
    solutions = search.solutions.get(repr(best_settings)) or [
        method.solve(e.measurement) for e in examples
    ]
    return TuningResult(method, solutions)
