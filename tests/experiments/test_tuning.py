import math
from dataclasses import dataclass

import pytest
import torch

from ddl_torch.experiments.tuning import tune_settings
from ddl_torch.methods import Method
from ddl_torch.tasks import Example, SrMeasurement


@dataclass(frozen=True)
class Settings:
    weight: float = 1.0
    mode: str = "worse"
    steps: int = 10


class KnownOptimum(Method):
    optimal_weight, sufficient_steps = 1, 10

    def reconstruct(self, measurement):
        self.calls.append(self.settings)
        error = 1 / min(self.settings.steps, self.sufficient_steps) + abs(
            math.log(self.settings.weight / self.optimal_weight)
        )
        return measurement.reconstruct_direct() + error * (
            2 if self.settings.mode == "worse" else 1
        )

    def search_space(self):
        return {"weight": [0.5, 1.0, 2.0], "mode": ["worse", "better"], "steps": [5, 10]}


def run_tuning(max_trials=40, slice_count=1, default=None, **optimum):
    method = KnownOptimum(default or Settings(), None)
    vars(method).update(optimum, calls=[])
    measurement = SrMeasurement.from_images(torch.zeros(1, 1, 8, 8), 2)
    examples = [Example(measurement, torch.zeros(1, 1, 16, 16))] * slice_count
    result, solutions = tune_settings(method, examples, max_trials=max_trials)
    call_count = len(method.calls)
    assert (method.settings, method.provenance.trials) == (default or Settings(), 0)
    torch.testing.assert_close(solutions, [result(measurement)] * slice_count)
    return result, call_count


@pytest.mark.parametrize("optimal_weight", [1 / 32, 1, 64])
def test_search_extends_until_optimum_is_interior(optimal_weight):
    method, _ = run_tuning(optimal_weight=optimal_weight)
    assert method.settings == Settings(pytest.approx(optimal_weight, rel=0.02), "better", 10)
    assert not method.provenance.edges


def test_step_count_grows_while_psnr_improves():
    assert run_tuning(sufficient_steps=80)[0].settings.steps == 80


def test_trial_limit_is_enforced_and_truncation_recorded():
    method, call_count = run_tuning(max_trials=5, optimal_weight=64)
    assert (call_count, method.provenance.trials) == (5, 5)
    assert (method.settings.weight, method.provenance.edges) == (8, ["weight", "mode", "steps"])


@pytest.mark.parametrize("max_trials", [1, 2, 3, 40])
def test_optimal_default_outside_candidates_is_kept(max_trials):
    method, _ = run_tuning(max_trials=max_trials, default=Settings(weight=11.0), optimal_weight=11)
    assert method.settings.weight == 11


def test_default_better_than_candidates_does_not_stop_extension():
    method, _ = run_tuning(default=Settings(weight=11.0), optimal_weight=64)
    assert method.settings.weight == pytest.approx(64, rel=0.02)


def test_pruning_saves_calls_without_changing_result():
    (method, call_count), (single_slice_method, trial_count) = (
        run_tuning(slice_count=12),
        run_tuning(),
    )
    assert method.settings == single_slice_method.settings
    assert call_count < 0.6 * 12 * trial_count
