"""The power of k-space samples, and the detection of DC and of rounding error from it."""

import numpy as np

_PEAK_SAMPLE_COUNT = 33
# Relative to the root mean square of k-space. A float32 FFT and its inverse leave about 2e-7.
_MAX_ROUNDING_ERROR = 1e-5


def compute_power(block: np.ndarray) -> np.ndarray:
    """Sum the squared magnitudes over coils.

    Args:
        block: complex64 k-space, (coil, z, y, x), in any units.

    Returns:
        (z, y, x) float32, relative to its maximum. All zeros for an empty block.
    """
    power = _sum_squares(block, np.float32)
    if not 1e-15 < power.max() < np.inf:  # the squares underflow or overflow in float32
        power = _sum_squares(block, np.float64)
    with np.errstate(invalid="ignore"):  # non-finite samples are refused later
        relative = (power / (power.max() or 1)).astype(np.float32, copy=False)
    # Beside a huge spike, a measured sample must not underflow to the zero of an unmeasured one.
    return np.maximum(relative, (power > 0) * np.finfo(np.float32).tiny)


def _sum_squares(block: np.ndarray, dtype: type[np.floating]) -> np.ndarray:
    parts = np.ascontiguousarray(block, np.complex64).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        squares = np.einsum("c...,c...->...", parts, parts, dtype=dtype)
        return squares[..., 0::2] + squares[..., 1::2]


def find_centre(power: np.ndarray) -> np.ndarray:
    """Estimate the index of DC to about one sample, as the median index of the strongest samples.

    Args:
        power: The power of each sample, with any number of axes. It may contain a few spikes.

    Returns:
        One index for each axis.
    """
    candidates = np.flatnonzero(power >= 1e-3 * power.max())
    if len(candidates) < _PEAK_SAMPLE_COUNT:
        candidates = np.flatnonzero(power >= power.max() * np.finfo(np.float32).eps ** 2)
    count = min(_PEAK_SAMPLE_COUNT, len(candidates))
    strongest = candidates[np.argpartition(power.ravel()[candidates], -count)[-count:]]
    return np.sort(np.unravel_index(strongest, power.shape))[:, count // 2]


def remove_rounding_error(block: np.ndarray) -> np.ndarray:
    """Restore the exact zeros of unmeasured samples after a round trip through the FFT.

    Args:
        block: complex64 k-space, (coil, z, y, x).

    Returns:
        A copy with zeros, or the argument if its smallest samples are not a separate population.
    """
    # All coils share one sampling pattern, so two of them rule out most blocks at little cost.
    if not _find_rounding_error(compute_power(block[:: (len(block) + 1) // 2])).any():
        return block
    is_error = _find_rounding_error(compute_power(block))
    return np.where(is_error, 0, block) if is_error.any() else block


def _find_rounding_error(power: np.ndarray) -> np.ndarray:
    limit = _MAX_ROUNDING_ERROR**2 * power.mean()
    is_error = (power > 0) & (power < limit)
    if error_count := np.count_nonzero(is_error):
        # Noise, and the spectrum of a smooth object, continue above the limit without a gap.
        gap_count = np.count_nonzero((power >= limit) & (power < 100 * limit))
        signal_count = np.count_nonzero(power >= limit)
        is_error &= signal_count > 0.005 * power.size  # and not just a huge spike
        is_error &= gap_count < 0.05 * min(error_count, signal_count)
        # A few scattered samples are no gaps, but measurements that were quantised to zero.
        is_error &= error_count > 0.05 * power.size or any(
            is_error.all(axis).any() for axis in range(power.ndim) if power.shape[axis] > 1
        )
    return is_error
