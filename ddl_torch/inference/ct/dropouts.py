"""Detection of CT rays that read no counts, too many or a wrong value in some views only.

A candidate is a run of bins between two opposite steps that are far larger than the steps around
it. Wires and plates look the same within one view. A wire is excluded because it continues in the
next views, and a plate or a slit because it leaves the sum of its view unchanged.
"""

from typing import NamedTuple

import numpy as np
import scipy  # which loads ndimage only on use

from ddl_torch.inference.ct.bad_bins import DROPOUT_JUMP, MAX_LINE_INTEGRAL

# As a fraction of the scale, and as a multiple of the steps around a candidate.
_MIN_JUMP, _MIN_SHARPNESS = 0.2, 6.0
_CONTEXT_BIN_COUNT = 6
# Wider runs are candidates only if they are saturated or have no counts.
_MAX_SPIKE_WIDTH = 3
_TRACE_VIEW_COUNT = 3
# After this many separate dropouts, their value alone identifies the others.
_MIN_REPEAT_COUNT = 4


class _BinRuns(NamedTuple):
    """Runs of bins within a view. `jumps` holds the smaller of each run's two steps, signed."""

    views: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    jumps: np.ndarray

    def select(self, mask: np.ndarray) -> _BinRuns:
        return _BinRuns(*(values[mask] for values in self))

    def create_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        mask = np.zeros(shape, bool)
        for view, start, stop in zip(self.views, self.starts, self.stops, strict=True):
            mask[view, start:stop] = True
        return mask


def screen_rows(sinograms: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Select the rows that have steps large enough for `find_dropouts`.

    Args:
        sinograms: Line integrals, (rows, views, bins).
        scales: (rows,), a typical high line integral.

    Returns:
        Row indices, in ascending order.
    """
    steps = np.diff(sinograms)
    max_steps = np.minimum(steps.max((1, 2), initial=0), -steps.min((1, 2), initial=0))
    return np.flatnonzero(max_steps > np.minimum(_MIN_JUMP * scales, DROPOUT_JUMP))


def find_dropouts(
    sinogram: np.ndarray, angles: np.ndarray, *, scale: float, noise_sigma: float, is_cone: bool
) -> np.ndarray:
    """Find the faulty rays of one detector row.

    Args:
        sinogram: Line integrals without lost views or bad bins, (views, bins).
        angles: (views,), in radians, ascending.
        scale: A typical high line integral.
        noise_sigma: The noise standard deviation of a typical ray.
        is_cone: Whether an object may pass through this row in a few views only.

    Returns:
        (views, bins), True where a ray is faulty.
    """
    faulty = np.zeros(sinogram.shape, bool)
    runs, is_extreme = _find_candidates(sinogram, scale, is_cone)
    if not len(is_extreme) or len(sinogram) <= _TRACE_VIEW_COUNT:
        return faulty
    candidates, extreme = (r.create_mask(faulty.shape) for r in (runs, runs.select(is_extreme)))
    _extend_along_views(candidates, sinogram)
    interpolated = sinogram.copy()
    interpolate_bins(interpolated, candidates)
    excess = sinogram - interpolated
    mass_steps = np.diff(interpolated.sum(1, dtype=np.float64))
    mass_steps -= scipy.ndimage.median_filter(mass_steps, 5, mode="constant")
    mass_sigma = max(1.5 * np.median(np.abs(mass_steps)), noise_sigma * sinogram.shape[1] ** 0.5)

    labels, _ = scipy.ndimage.label(candidates)
    traced = np.zeros_like(faulty)
    has_steep_edge = np.diff(sinogram).max(1) > DROPOUT_JUMP / 2
    for label, box in enumerate(scipy.ndimage.find_objects(labels), 1):
        component = labels[box] == label
        masses = (excess[box] * component).sum(1)
        # Replacing a real feature leaves the opposite of its mass as a step in the views' sums.
        deficits = [
            -np.sign(mass) * mass_steps[step] - abs(mass) / 2
            for step, mass in ((box[0].start - 1, masses[0]), (box[0].stop - 1, -masses[-1]))
            if 0 <= step < len(mass_steps)
        ]
        if (extreme[box] & component).any():
            is_faulty = max(deficits, default=0) <= 2 * mass_sigma
        else:
            is_faulty = max(deficits, default=np.inf) < -1.5 * mass_sigma
        # An opaque wire makes steep edges in other views too, unless it leaves a cone's row.
        may_be_wire = is_cone or int(np.delete(has_steep_edge, box[0]).sum()) > len(sinogram) / 20
        if _is_trace(sinogram, angles, box, component * excess[box], may_be_wire=may_be_wire):
            traced[box] |= component
        elif is_faulty:
            faulty[box] |= component
    # Where wires explain most dense candidates, the others are gaps in their traces.
    is_dense = excess > 0
    if (traced & is_dense).sum() > (faulty & is_dense).sum():
        faulty &= ~is_dense
    for is_same_kind in (is_dense, ~is_dense):
        confirmed = faulty & extreme & is_same_kind
        if len(np.unique(labels[confirmed])) >= _MIN_REPEAT_COUNT:
            faulty |= _find_repeats(sinogram, confirmed, is_dense=is_same_kind is is_dense)
    return faulty


def interpolate_bins(sinogram: np.ndarray, mask: np.ndarray) -> None:
    """Replace masked rays in place, linearly between the nearest valid bins of their view.

    Args:
        sinogram: (views, bins).
        mask: (views, bins), True where a ray is replaced.
    """
    for view in np.flatnonzero(mask.any(1) & ~mask.all(1)):
        masked, valid = np.flatnonzero(mask[view]), np.flatnonzero(~mask[view])
        sinogram[view, masked] = np.interp(masked, valid, sinogram[view, valid])


def _find_candidates(
    sinogram: np.ndarray, scale: float, is_cone: bool
) -> tuple[_BinRuns, np.ndarray]:
    """Return the isolated runs, and which of them are saturated or have no counts."""
    runs = _find_runs(sinogram, min(_MIN_JUMP * scale, DROPOUT_JUMP))
    if not len(runs.views):
        return runs, np.zeros(0, bool)
    jumps, values = runs.jumps, sinogram[runs.views, runs.starts]
    is_narrow = runs.stops - runs.starts <= _MAX_SPIKE_WIDTH
    max_value = min(values.max(initial=0), MAX_LINE_INTEGRAL)
    has_no_counts = (jumps > DROPOUT_JUMP) & (values > 0.8 * max_value) & (values <= max_value)
    is_saturated = (jumps < 0) & ((values == 0) | (values < -_MIN_JUMP * scale))
    is_peak = is_narrow & (jumps > 0) & ~has_no_counts
    has_wires = len(np.unique(runs.views[is_peak])) > max(len(sinogram) / 10, 1)
    if has_wires:
        has_no_counts &= jumps > 2 * jumps[is_peak].max()
    is_peak &= (jumps > 1.5 * scale) & (not has_wires and not is_cone)
    is_extreme = has_no_counts | is_saturated
    # Among starved rays, a single photon makes a dip.
    is_starved = values - jumps > max(0.8 * sinogram.max(), DROPOUT_JUMP)
    selected = is_extreme | is_peak | (is_narrow & (jumps < 0) & ~is_starved)
    # Most runs in a textured object fail against the very next steps, which is quick to test.
    neighbour_bins = np.stack([runs.starts - 2, runs.stops]).clip(0, sinogram.shape[1] - 2)
    next_steps = np.abs(
        sinogram[runs.views, neighbour_bins + 1] - sinogram[runs.views, neighbour_bins]
    ).min(0)
    selected &= np.abs(jumps) > 3 * next_steps
    if selected.any():
        selected[selected] = _is_isolated(sinogram, runs.select(selected))
    return runs.select(selected), is_extreme[selected]


def _find_runs(sinogram: np.ndarray, min_jump: float) -> _BinRuns:
    """Find the runs between opposite steps of similar size."""
    steps = np.diff(sinogram)
    edges = np.flatnonzero(np.abs(steps) > min_jump)
    views, bins = np.divmod(edges, steps.shape[1])
    edge_steps = steps.ravel()[edges]
    # A narrow run may have steps inside.
    gaps = range(1, _MAX_SPIKE_WIDTH + 1)
    pairs = np.concatenate([np.arange(len(edges) - gap)[:, None] + [0, gap] for gap in gaps])
    first, last = pairs.T
    is_run = (last - first == 1) | (bins[last] - bins[first] <= _MAX_SPIKE_WIDTH)
    ratios = -edge_steps[first] / edge_steps[last]
    first, last = pairs[is_run & (views[first] == views[last]) & (ratios > 0.4) & (ratios < 2.5)].T
    jumps = np.sign(edge_steps[first]) * np.minimum(
        np.abs(edge_steps[first]), np.abs(edge_steps[last])
    )
    return _BinRuns(views[first], bins[first] + 1, bins[last] + 1, jumps)


def _is_isolated(sinogram: np.ndarray, runs: _BinRuns) -> np.ndarray:
    """Test that each run stands out from the bins on both sides, and from their steps."""
    offsets = np.arange(_CONTEXT_BIN_COUNT + 1)
    sides = np.stack([runs.starts[:, None] - 1 - offsets, runs.stops[:, None] + offsets], 1)
    views = (runs.views[:, None] + [-1, 0, 1]).clip(0, len(sinogram) - 1)
    # (runs, views, sides, bins)
    context = sinogram[views[..., None, None], sides.clip(0, sinogram.shape[1] - 1)[:, None]]
    typical_steps = np.quantile(np.abs(np.diff(context)), 0.67, axis=(1, 2, 3))
    heights = sinogram[runs.views, runs.starts][:, None] - np.median(context[:, 1], axis=2)
    is_prominent = (heights / runs.jumps[:, None]).min(1) > 0.5
    return is_prominent & (np.abs(runs.jumps) > _MIN_SHARPNESS * typical_steps)


def _find_repeats(sinogram: np.ndarray, confirmed: np.ndarray, *, is_dense: bool) -> np.ndarray:
    """Find all narrow runs with the value of the `confirmed` dropouts, whatever their context."""
    value = np.median(sinogram[confirmed])
    # The flats make the line integral of zero counts differ a little from bin to bin.
    is_repeat = sinogram > value - 0.3 if is_dense else sinogram == value
    is_repeat &= ~scipy.ndimage.binary_opening(is_repeat, np.ones((1, _MAX_SPIKE_WIDTH + 1)))
    interpolated = sinogram.copy()
    interpolate_bins(interpolated, is_repeat)
    return np.abs(sinogram - interpolated) > (
        DROPOUT_JUMP / 2 if is_dense else 0.02 * sinogram.std()
    )


def _extend_along_views(candidates: np.ndarray, sinogram: np.ndarray) -> None:
    """Add the views in which a bin stays at its faulty value while its neighbours come near it."""
    for bin_index in np.flatnonzero(candidates.any(0)):
        values = sinogram[:, bin_index]
        runs = np.cumsum(np.diff(values, prepend=values[0]) != 0)
        candidates[:, bin_index] = np.isin(runs, runs[candidates[:, bin_index]])


def _is_trace(
    sinogram: np.ndarray,
    angles: np.ndarray,
    box: tuple[slice, ...],
    excess: np.ndarray,
    *,
    may_be_wire: bool,
) -> bool:
    """Test whether the `excess` within `box` moves over the detector as an object does."""
    view_count, bin_count = sinogram.shape
    component, height = excess != 0, excess.flat[np.abs(excess).argmax()]
    centres = component @ np.arange(bin_count)[box[1]] / component.sum(1).clip(min=1)
    if len(component) == view_count or (len(component) > 4 and component.mean() < 0.5):
        return True
    if height > DROPOUT_JUMP and _is_metal_shadow(sinogram, box, component):
        return True
    window = (1, 2 * component.sum(1).max() + 5)
    # A point within the image has at most this speed and acceleration, in bins and radians.
    radius = 0.75 * bin_count
    for end, direction in ((0, -1), (-1, 1)):
        view = range(view_count)[box[0]][end]
        views = view + direction * np.arange(1, _TRACE_VIEW_COUNT + 1)
        if not 0 <= views[-1] < view_count:
            continue
        signed_views = np.sign(height) * sinogram[views]
        heights = signed_views - scipy.ndimage.grey_opening(signed_views, window)
        # An opaque wire that covers half a bin attenuates it by only ln 2.
        is_ridge = heights > (0.5 if may_be_wire and height > DROPOUT_JUMP else 0.2 * abs(height))
        if height > DROPOUT_JUMP and len(component) > _TRACE_VIEW_COUNT:
            is_ridge[:, box[1]] = False  # A failing bin reads low before it drops out.
        angle_offsets = np.abs(angles[views] - angles[view])
        speeds = (
            np.arange(-radius * angle_offsets[-1], radius * angle_offsets[-1] + 1)
            / angle_offsets[-1]
        )
        is_hit = np.ones(len(speeds), bool)
        for ridges, angle_offset in zip(is_ridge, angle_offsets, strict=True):
            is_near_ridge = scipy.ndimage.maximum_filter1d(
                ridges, 2 * int(1.5 + radius * angle_offset**2 / 6) + 1
            )
            is_hit &= is_near_ridge[
                np.rint(centres[end] + speeds * angle_offset).astype(int).clip(0, bin_count - 1)
            ]
        if is_hit.any():
            return True
    return False


def _is_metal_shadow(sinogram: np.ndarray, box: tuple[slice, ...], component: np.ndarray) -> bool:
    """Test whether the `component` within `box` joins opaque rays that span nearly all views."""
    is_opaque = sinogram > np.median(sinogram[box][component]) - DROPOUT_JUMP / 2
    if is_opaque.any(1).mean() < 0.9:
        return False
    labels, _ = scipy.ndimage.label(is_opaque, np.ones((3, 3)))
    shadow = is_opaque & np.isin(labels, labels[box][component])
    # A failing bin stays at one index, where a shadow moves over the detector.
    is_moving = shadow.any(0).sum() > component.shape[1] + _MAX_SPIKE_WIDTH
    return bool(is_moving and shadow.any(1).mean() >= 0.9)
