"""Rate control: minimise the encoded size, subject to a squared-error budget for each plane.

The transform codec is smaller at low bit rates and the predictive codec at high ones, so both are
evaluated. Each plane's quantisation step is adjusted until its error just meets its budget. Both
codecs are followed by a post-filter and sparse corrections.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ddl_torch.archive.codecs import corrections, fields, post_filter, predictive, transform
from ddl_torch.archive.codecs.fields import FieldReader, require_consistent

_PREDICTED, _TRANSFORMED = 0, 1
# libaom speeds. The step search uses the fast one; the slow one saves up to 10% at low bit rates.
_FAST_SPEED, _DEFAULT_SPEED, _SLOW_SPEED = 7, 6, 5
_LOW_BIT_RATE = 0.8  # bits per voxel


@dataclass(frozen=True)
class _Candidate:
    data: bytes
    correction_data: bytes
    filtered: np.ndarray
    error_ratios: np.ndarray  # each plane's squared error before corrections / its budget

    def __len__(self) -> int:
        return len(self.data) + len(self.correction_data)


@dataclass(frozen=True)
class _RateTarget:
    values: np.ndarray
    max_value: int
    budgets: np.ndarray
    voxel_counts: np.ndarray  # of non-zero voxels, since zeros tend to decode exactly

    @property
    def rmse(self) -> np.ndarray:
        return np.sqrt(self.budgets / self.voxel_counts)

    def compute_bit_rate(self, byte_count: float) -> float:
        return 8 * byte_count / self.voxel_counts.sum()

    def estimate_final_size(self, candidate: _Candidate) -> float:
        """Estimate the size in bytes if every plane met its budget exactly.

        Halving the squared error costs half a bit per voxel, or a fraction of the size at low
        rates.
        """
        byte_count = len(candidate.data)
        return byte_count * math.exp(
            np.log(candidate.error_ratios).mean() / max(1, 1.4 * self.compute_bit_rate(byte_count))
        )

    def has_converged(self, candidate: _Candidate) -> bool:
        return len(candidate) < 1.012 * self.estimate_final_size(candidate)

    def build_candidate(self, codec_id: int, data: bytes, unfiltered: np.ndarray) -> _Candidate:
        weights = post_filter.fit_post_filter(self.values, unfiltered, len(data))
        filtered = post_filter.apply_post_filter(FieldReader(weights), unfiltered).clip(
            0, self.max_value
        )
        errors = self.values - filtered
        squared_errors = np.einsum("zyx,zyx->z", errors, errors, dtype=np.float64)
        correction_data = corrections.encode_corrections(errors, self.budgets)
        data = fields.encode_scalars(codec_id) + data + weights
        return _Candidate(
            data, correction_data, filtered, (squared_errors + 1) / (self.budgets + 1)
        )


def encode_planes(
    values: np.ndarray, max_value: int, budgets: np.ndarray
) -> tuple[bytes, np.ndarray]:
    """Encode planes with the smallest candidate that meets every budget.

    Args:
        values: Integers from 0 to `max_value`, (planes, rows, columns).
        max_value: The upper limit of the values.
        budgets: The maximum sum of squared errors, (planes,).

    Returns:
        The encoded fields, and the values that the decoder will produce.
    """
    voxel_counts = np.maximum(np.count_nonzero(values, axis=(1, 2)), values[0].size / 8)
    target = _RateTarget(values, max_value, budgets, voxel_counts)
    predictive_candidates = _iterate_predictive_candidates(target)
    predictive_size = target.estimate_final_size(best := next(predictive_candidates))
    best = min(chain([best], _iterate_transform_candidates(target, predictive_size)), key=len)
    if predictive_size < 1.05 * len(best):
        best = min(chain([best], predictive_candidates), key=len)
    restored = corrections.apply_corrections(FieldReader(best.correction_data), best.filtered).clip(
        0, max_value
    )
    return best.data + best.correction_data, restored


def decode_planes(reader: FieldReader, shape: tuple[int, ...], max_value: int) -> np.ndarray:
    """Decode planes, then apply the post-filter and the corrections.

    Args:
        reader: Positioned at the output of `encode_planes`.
        shape: (planes, rows, columns).
        max_value: The upper limit of the values.

    Returns:
        int32 values of that shape.
    """
    (codec_id,) = reader.read_scalars(1)
    require_consistent(codec_id in (_PREDICTED, _TRANSFORMED))
    if codec_id == _PREDICTED:
        unfiltered = predictive.decode_planes(reader, shape, max_value)
    else:
        unfiltered = transform.decode_planes(reader, shape).clip(0, max_value)
    filtered = post_filter.apply_post_filter(reader, unfiltered).clip(0, max_value)
    return corrections.apply_corrections(reader, filtered).clip(0, max_value)


def _iterate_predictive_candidates(target: _RateTarget) -> Iterator[_Candidate]:
    values, max_value = target.values, target.max_value
    steps, predictor = math.sqrt(12) * target.rmse, None
    for _ in range(4):
        fixed_point_steps = np.rint(steps.clip(1, 2 * max_value + 1) * predictive.UNIT_STEP)
        predictor = predictor or predictive.fit_predictor(values, max_value, fixed_point_steps)
        encoding = predictive.encode_planes(values, max_value, fixed_point_steps, predictor)
        candidate = target.build_candidate(_PREDICTED, encoding.to_bytes(), encoding.restored)
        yield candidate
        if target.has_converged(candidate):
            return
        steps = steps * (candidate.error_ratios**-0.55).clip(0.5, 2)


def _iterate_transform_candidates(
    target: _RateTarget, predictive_size: float
) -> Iterator[_Candidate]:
    """Yield transform candidates, unless they are unlikely to beat `predictive_size` bytes."""
    values, rmse = target.values, target.rmse
    # Twelve bits resolve the allowed error over this range. Metal beyond it is left to corrections.
    span = int(
        transform.MAX_SAMPLE * np.median(rmse) / (1.3 * math.sqrt(transform.MAX_GROUP_PLANES))
    )
    low, high = np.quantile(values.ravel()[:: values.size // 100_000 | 1], [0.001, 0.999])
    if span <= high - low or not transform.supports_shape(values.shape):
        return
    floor = int(max(0, low - (span - high + low) / 4))
    clipped = values.clip(floor, floor + span)
    # The fewer the bits, the more coefficients vanish at no cost in error.
    steps = np.maximum(rmse, np.median(rmse) / 2) * (
        2.9 + 2 / (target.compute_bit_rate(predictive_size) + 0.1)
    )

    def encode_candidate(speed: int) -> _Candidate:
        data, unfiltered = transform.encode_planes(clipped, steps, speed)
        return target.build_candidate(_TRANSFORMED, data, unfiltered.clip(0, target.max_value))

    def adjust_steps(error_ratios: np.ndarray, exponent: float) -> np.ndarray:
        new_steps = steps * (error_ratios**-exponent).clip(0.4, 2.5)
        return new_steps.clip(np.median(new_steps) / 3, np.median(new_steps) * 3)

    yield (first := encode_candidate(_FAST_SPEED))
    is_low_rate = target.compute_bit_rate(target.estimate_final_size(first)) < _LOW_BIT_RATE
    if target.estimate_final_size(first) > (1.25 if is_low_rate else 1.05) * predictive_size:
        return
    step_exponent = 0.9 if is_low_rate else 0.6
    previous_steps, steps = steps, adjust_steps(first.error_ratios, step_exponent)
    yield (second := encode_candidate(_FAST_SPEED))
    if abs(log_error_change := np.log(second.error_ratios / first.error_ratios).mean()) > 0.02:
        step_exponent = np.clip(np.log(steps / previous_steps).mean() / log_error_change, 0.5, 1.8)
    # The slower speeds give smaller errors at the same steps.
    steps = adjust_steps(second.error_ratios * (0.9 if is_low_rate else 0.95), step_exponent)
    for _ in range(3):
        yield (candidate := encode_candidate(_SLOW_SPEED if is_low_rate else _DEFAULT_SPEED))
        if target.has_converged(candidate):
            return
        steps = adjust_steps(candidate.error_ratios * 1.003, step_exponent)
