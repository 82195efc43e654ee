"""Predictive codec: each voxel is predicted from 44 causal neighbours in three slices.

Quantised residuals are sorted by the magnitude of neighbouring residuals, so that each run passed
to Pcodec has one distribution. Weights are fitted in floating point, but stored and applied as
integers.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from ddl_torch.archive.codecs import fields
from ddl_torch.archive.codecs import predictive_cpu as cpu
from ddl_torch.archive.codecs.fields import FieldReader, require_consistent

UNIT_STEP = 1 << cpu.STEP_BITS

_CLASS_COUNT = 8
_FIT_PLANE_COUNT = 6
_FIT_SAMPLE_COUNT = 120_000
_TAP_RANGE = range(-cpu.TAP_RADIUS, cpu.TAP_RADIUS + 1)
# Taps are relative to the left neighbour, which is not a tap, so constants are predicted exactly.
_TAPS = [
    (z, y, x)
    for z, radius_squared in ((0, 10), (-1, 5), (-2, 1))
    for y, x in product(_TAP_RANGE, _TAP_RANGE)
    if y * y + x * x <= radius_squared and (z, y, x) < (0, 0, -1)
]


@dataclass(frozen=True)
class Predictor:
    """Linear prediction weights for each class of local activity.

    Attributes:
        weights: Fixed-point weights, (1 + classes, taps). Row 0 is for a slab's first plane.
        class_by_level: The class of each activity level, (levels,).
    """

    weights: np.ndarray
    class_by_level: np.ndarray


@dataclass(frozen=True)
class PredictiveEncoding:
    """The result of one encoder pass, before the entropy coding in `to_bytes`.

    Attributes:
        predictor: The weights that were used.
        steps: Quantisation steps, (planes,), with `UNIT_STEP` per grey level.
        symbols: Quantised residuals in raster order, (voxels,).
        contexts: The entropy-coding context of each symbol, (voxels,).
        padded_values: The decoded values, with the predictor's margins.
    """

    predictor: Predictor
    steps: np.ndarray
    symbols: np.ndarray
    contexts: np.ndarray
    padded_values: np.ndarray

    @property
    def restored(self) -> np.ndarray:
        """The values that the decoder will produce, (planes, rows, columns)."""
        return cpu.crop_margins(self.padded_values)

    def to_bytes(self) -> bytes:
        """Entropy-code the steps, the predictor and the symbols of each context."""
        counts = np.bincount(self.contexts, minlength=cpu.CONTEXT_COUNT)
        sorted_symbols = self.symbols[np.argsort(self.contexts, kind="stable")]
        side_information = (
            self.steps,
            self.predictor.weights,
            self.predictor.class_by_level,
            counts,
        )
        return b"".join(
            map(
                fields.encode_integers,
                (*side_information, *np.split(sorted_symbols, counts.cumsum()[:-1])),
            )
        )


def encode_bounded(values: np.ndarray, max_value: int, max_error: int) -> PredictiveEncoding:
    """Fit a predictor, and encode planes with a bound on the absolute error.

    Args:
        values: Integers from 0 to `max_value`, (planes, rows, columns).
        max_value: The upper limit of the values.
        max_error: The maximum error of any voxel, in grey levels. 0 is lossless.

    Returns:
        The symbols and the decoded values.
    """
    steps = np.full(len(values), UNIT_STEP * (2 * min(max_error, max_value) + 1))
    return encode_planes(values, max_value, steps, fit_predictor(values, max_value, steps))


def encode_planes(
    values: np.ndarray, max_value: int, steps: np.ndarray, predictor: Predictor
) -> PredictiveEncoding:
    """Predict each voxel, and quantise its residual.

    Args:
        values: Integers from 0 to `max_value`, (planes, rows, columns).
        max_value: The upper limit of the values.
        steps: Quantisation steps, (planes,), with `UNIT_STEP` per grey level.
        predictor: The prediction weights.

    Returns:
        The symbols and the decoded values.
    """
    padded_values, steps = cpu.allocate_padded(values.shape), steps.astype(np.int32)
    symbols, contexts = values.astype(np.int32, order="C").ravel(), np.empty(values.size, np.uint8)
    taps = (_compute_tap_offsets(padded_values), predictor.weights, predictor.class_by_level)
    cpu.predict(
        padded_values, *taps, steps, max_value, symbols, contexts, np.empty((0, 2), np.int64)
    )
    return PredictiveEncoding(predictor, steps, symbols, contexts, padded_values)


def decode_planes(reader: FieldReader, shape: tuple[int, ...], max_value: int) -> np.ndarray:
    """Decode predictively encoded planes.

    Args:
        reader: Positioned at the output of `PredictiveEncoding.to_bytes`.
        shape: (planes, rows, columns).
        max_value: The upper limit of the values.

    Returns:
        int32 values of that shape.
    """
    steps = reader.read_integers(shape[0])
    weights, class_by_level = (
        reader.read_integers(1 + _CLASS_COUNT, len(_TAPS)),
        reader.read_integers(cpu.LEVEL_COUNT),
    )
    counts = reader.read_integers(cpu.CONTEXT_COUNT).astype(np.int64)
    require_consistent(counts.min() >= 0 and counts.sum() == np.prod(shape))
    require_consistent(class_by_level.min() >= 0 and class_by_level.max() < _CLASS_COUNT)
    symbols = np.concatenate([reader.read_integers(count) for count in counts])
    cursors = np.stack([counts.cumsum() - counts, counts.cumsum()], axis=1)
    padded_values = cpu.allocate_padded(shape)
    taps = (_compute_tap_offsets(padded_values), weights, class_by_level)
    require_consistent(
        cpu.predict(padded_values, *taps, steps, max_value, symbols, np.empty(0, np.uint8), cursors)
    )
    return cpu.crop_margins(padded_values)


def _compute_tap_offsets(padded_values: np.ndarray) -> np.ndarray:
    return np.array(_TAPS) @ np.array(padded_values.strides, np.int64) // padded_values.itemsize


def fit_predictor(values: np.ndarray, max_value: int, steps: np.ndarray) -> Predictor:
    """Fit a predictor to the central planes, alternating encoding and weighted least squares.

    The weights are fitted to decoded neighbours, which are all that the decoder has.

    Args:
        values: Integers from 0 to `max_value`, (planes, rows, columns).
        max_value: The upper limit of the values.
        steps: Quantisation steps, (planes,), with `UNIT_STEP` per grey level.

    Returns:
        The fitted predictor.
    """
    first = max(0, (len(values) - _FIT_PLANE_COUNT) // 2)
    values, steps = (part[first : first + _FIT_PLANE_COUNT] for part in (values, steps))
    weights = np.zeros((1 + _CLASS_COUNT, len(_TAPS)), np.int32)
    weights[:, _TAPS.index((0, -1, 0))], weights[:, _TAPS.index((0, -1, -1))] = 3072, -2048
    predictor = Predictor(weights, np.zeros(cpu.LEVEL_COUNT, np.int32))
    for sample_count in (_FIT_SAMPLE_COUNT // 4, _FIT_SAMPLE_COUNT):
        predictor = _refit_predictor(
            values, encode_planes(values, max_value, steps, predictor), sample_count
        )
    return predictor


def _refit_predictor(
    values: np.ndarray, encoding: PredictiveEncoding, sample_count: int
) -> Predictor:
    # Flat regions are predicted by any weights, and values at 0 have been clipped.
    sample_indices = np.flatnonzero(
        (encoding.contexts % cpu.LEVEL_COUNT > 0) & (values.ravel() > 0)
    )
    sample_indices = sample_indices[:: len(sample_indices) // sample_count | 1]
    levels = encoding.contexts[sample_indices] % cpu.LEVEL_COUNT
    z, y, x = np.unravel_index(sample_indices, values.shape)
    flat_indices = np.ravel_multi_index(
        (z + cpu.PAST_PLANES, y + cpu.TAP_RADIUS, x + cpu.TAP_RADIUS), encoding.padded_values.shape
    )
    flat = encoding.padded_values.ravel()
    left = flat[flat_indices - 1]
    # Weighting by the expected and actual residual makes least squares minimise the code length.
    expected_residuals = (2 ** (levels / 3) - 1) / 15 + 0.5
    sample_weights = (
        expected_residuals * (expected_residuals + np.abs(encoding.symbols[sample_indices]))
    ) ** -0.5 / encoding.steps[z]
    neighbours = (
        flat[flat_indices[:, None] + _compute_tap_offsets(encoding.padded_values)] - left[:, None]
    ) * sample_weights[:, None]
    targets = (values[z, y, x] - left) * sample_weights

    # High activity levels are rare but cost many bits, so they get narrower classes.
    cumulative_fraction = np.bincount(levels, minlength=cpu.LEVEL_COUNT).cumsum() / max(
        len(levels), 1
    )
    class_by_level = np.searchsorted(
        1 - np.linspace(1, 0, _CLASS_COUNT + 1)[1:-1] ** 1.5, cumulative_fraction
    )
    weights = encoding.predictor.weights.copy()
    for row in range(len(weights)):
        class_mask = (z > 0) & (class_by_level[levels] == row - 1) if row else np.ones(len(z), bool)
        tap_mask = np.array([row > 0 or tap[0] == 0 for tap in _TAPS])
        if class_mask.sum() > 4 * len(_TAPS):
            design_matrix = neighbours[class_mask][:, tap_mask]
            gram = design_matrix.T @ design_matrix + 1e-2 / UNIT_STEP**2 * np.eye(tap_mask.sum())
            solution = np.linalg.solve(gram, design_matrix.T @ targets[class_mask])
            weights[row, tap_mask] = np.rint(solution.clip(-8, 8) * (1 << cpu.WEIGHT_BITS))
    return replace(
        encoding.predictor, weights=weights, class_by_level=class_by_level.astype(np.int32)
    )
