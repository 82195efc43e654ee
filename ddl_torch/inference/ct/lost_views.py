"""Detection and interpolation of CT views that are blank, without counts or otherwise lost.

The sum of a view over the detector, its mass, is constant for a parallel beam and smooth in the
angle for others. A lost view breaks that abruptly.
"""

import numpy as np

from ddl_torch.inference.ct.bad_bins import DROPOUT_JUMP
from ddl_torch.tasks.ct.redundancy_weights import FULL_TURN_RAD

_MIN_VIEW_COUNT = 6
_MIN_SHADOW_WIDTH = 6  # in bins
# A step in mass is abrupt above this fraction of the mass and this multiple of the typical step.
_MIN_STEP_FRACTION, _MIN_STEP_RATIO = 0.1, 5.0


def find_lost_views(sinograms: np.ndarray, angles: np.ndarray, min_step: float) -> np.ndarray:
    """Find the views whose mass is inconsistent with that of their neighbours.

    Args:
        sinograms: Line integrals, (rows, views, bins).
        angles: (views,), in radians, ascending.
        min_step: Smaller steps in mass are noise or flicker of the beam.

    Returns:
        (rows, views), True where a view is lost.
    """
    lost = np.zeros(sinograms.shape[:2], bool)
    if len(angles) < _MIN_VIEW_COUNT:
        return lost
    masses = np.einsum("rvb->rv", sinograms)
    gaps = np.diff(angles) / np.median(np.diff(angles))
    steps = np.abs(np.diff(masses)) / gaps.clip(min=1)
    typical_steps = np.sort(steps)[:, (2 * len(gaps) - 1) // 3]
    typical_masses = np.sort(masses)[:, len(angles) // 2]
    thresholds = np.maximum(_MIN_STEP_FRACTION * typical_masses, _MIN_STEP_RATIO * typical_steps)
    is_abrupt = steps > thresholds.clip(min=min_step)[:, None]
    for row in np.flatnonzero(is_abrupt.any(1)):
        segments = np.split(np.arange(len(angles)), np.flatnonzero(is_abrupt[row]) + 1)
        threshold = max(thresholds[row], min_step)
        lost[row] = _classify_segments(sinograms[row], angles, segments, threshold)
    return lost


def _classify_segments(
    sinogram: np.ndarray, angles: np.ndarray, segments: list[np.ndarray], threshold: float
) -> np.ndarray:
    """Compare each run of views that has an atypical mass with the nearest typical view."""
    masses, lost = sinogram.sum(1), np.zeros(len(sinogram), bool)
    is_typical = np.abs(masses - np.sort(masses)[len(masses) // 2]) <= threshold
    valid_views = np.concatenate([views for views in segments if is_typical[views].any()])
    for views in segments:
        for view in [] if is_typical[views].any() else views:
            nearest_view = valid_views[np.abs(angles[valid_views] - angles[view]).argmin()]
            if abs(masses[view] - masses[nearest_view]) > threshold:
                angle_step = np.abs(angles[views] - angles[nearest_view]).min()
                lost[view] = _is_corrupt(sinogram[view], sinogram[nearest_view], angle_step)
    return lost


def _is_corrupt(view: np.ndarray, reference: np.ndarray, angle_step: float) -> bool:
    """Test that no object explains the change of mass from `reference` to `view`."""
    bin_count, peak = len(view), np.quantile(reference, 0.95)
    change = view - reference
    lower_quartile, upper_quartile, upper_decile = np.quantile(change, [0.25, 0.75, 0.9])
    # Another exposure shifts every ray, where an object changes only those that cross it.
    if change.sum() > 0:
        is_offset = lower_quartile > 0.5 * change.mean() and upper_quartile < 2 * lower_quartile
        return bool(
            is_offset
            or (
                upper_decile > max(DROPOUT_JUMP, 2 * peak)
                and np.ptp(view[change >= upper_decile]) < 1
            )
        )
    # The mass of an opaque wire depends on how it falls on the bins.
    if reference.sum() < (_MIN_SHADOW_WIDTH if np.ptp(view) else 2) * reference.max():
        return False
    # A small object may have left the detector, if it was near one end.
    weights = (reference - np.median(reference)).clip(min=0) ** 2
    centroid = np.arange(bin_count) @ weights / max(weights.sum(), 1e-30)
    margin = bin_count * (0.1 + min(angle_step, 0.2))
    if np.median(reference) < 0.1 * reference.max() and not margin < centroid < bin_count - margin:
        return False
    # Beam hardening lowers the mass of a plate seen edge-on, but not its peak.
    is_blank = np.quantile(view, 0.95) < 0.1 * peak and view.max() < 0.5 * reference.max()
    is_offset = upper_quartile < 0.5 * change.mean()
    is_cut = change[(view <= 0) & (reference > 0)].sum() < 0.7 * change.sum()
    return bool(is_blank or is_offset or (is_cut and view.max() < 1.2 * reference.max()))


def interpolate_views(views: np.ndarray, angles: np.ndarray, lost: np.ndarray) -> None:
    """Replace lost views in place, linearly in the angle between the nearest valid ones.

    Args:
        views: (views, ...).
        angles: (views,), in radians, ascending.
        lost: (views,), True where a view is replaced. At least one must be False.
    """
    valid = np.flatnonzero(~lost)
    knots = angles[valid]
    if 0 < angles[0] + FULL_TURN_RAD - angles[-1] < 1.5 * np.diff(angles).max():
        valid, knots = (
            np.r_[valid[-1], valid, valid[0]],
            np.r_[knots[-1] - FULL_TURN_RAD, knots, knots[0] + FULL_TURN_RAD],
        )
    for index in np.flatnonzero(lost):
        lower_index, fraction = divmod(float(np.interp(angles[index], knots, range(len(knots)))), 1)
        previous_view, next_view = (
            views[valid[int(lower_index)]],
            views[valid[min(int(lower_index) + 1, len(valid) - 1)]],
        )
        views[index] = previous_view + fraction * (next_view - previous_view)
