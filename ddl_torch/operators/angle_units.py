"""Detection of view angles that are given in degrees where radians are expected."""

import math

import numpy as np
from numpy.typing import NDArray

# A smaller span is plausible in radians: a little over two turns.
_MIN_SPAN = 15.0
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_GOLDEN_STEPS_DEG = (180 / _GOLDEN_RATIO, 360 / _GOLDEN_RATIO**2, 360 / _GOLDEN_RATIO)
_MIN_IRREGULAR_VIEW_COUNT = 16


def are_degrees(angles: NDArray[np.float64]) -> bool:
    """Test whether view angles are plausible only as degrees.

    A large span alone is not enough, since golden-angle and multi-turn scans have one in radians.

    Args:
        angles: (views,), finite, in any order.

    Returns:
        True if the span is at least 15 and the spacing is typical of degrees.
    """
    span = float(np.ptp(angles))
    if span < _MIN_SPAN:
        return False
    unique_angles = np.unique(angles)
    steps = np.diff(unique_angles)
    if _are_multiples(unique_angles, 0.25, tolerance=1e-6):
        return True
    if np.ptp(steps) < 1e-3 * steps[0]:
        step = span / len(steps)
        arcs = [arc for arc in (span, span + step) if arc < 721]
        is_golden = np.isclose(step, _GOLDEN_STEPS_DEG, rtol=1e-4).any()
        return bool(is_golden) or any(_are_multiples(arc, 5, tolerance=2e-7 * arc) for arc in arcs)
    # Encoder readings or random views of a half or full turn. A subset of golden-angle views may
    # have the same span, but its steps are multiples of one increment.
    is_turn = any(0.94 * arc < span < 1.01 * arc for arc in (180, 360))
    increments = steps.min() / np.arange(1, 7)
    is_lattice = any(_are_multiples(steps, increment, 1e-3 * increment) for increment in increments)
    return is_turn and len(unique_angles) >= _MIN_IRREGULAR_VIEW_COUNT and not is_lattice


def _are_multiples(values: NDArray[np.float64] | float, unit: float, tolerance: float) -> bool:
    return bool(np.all(np.abs(values - unit * np.rint(np.divide(values, unit))) <= tolerance))
