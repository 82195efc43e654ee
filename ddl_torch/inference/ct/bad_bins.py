"""Detection of detector bins and rows that are dead, stuck or hot in every view of a CT scan."""

from collections.abc import Iterator

import numpy as np
import scipy  # which loads ndimage only on use

# In line integrals: 55 times fewer counts than in the adjacent ray, which noise does not explain.
DROPOUT_JUMP = 4.0
# -ln(counts / flat) stays below this. Larger line integrals are in arbitrary units.
MAX_LINE_INTEGRAL = 25.0
_MIN_VIEW_COUNT, _SCREENED_VIEW_COUNT = 5, 12
# The edges of a bad run exceed the steps between the bins around it by this factor.
_MIN_SHARPNESS = 4.0
_CONTEXT_BIN_COUNT = 8
_MAX_WIDTH_ON_AXIS = 3
_MAX_ZEROED_WIDTH, _MIN_NOTCH_VIEW_COUNT = 3, 3


def find_bad_bins(sinograms: np.ndarray, scales: np.ndarray, *, from_counts: bool) -> np.ndarray:
    """Find runs of bins that do not respond to the object, or that no object can produce.

    Args:
        sinograms: Line integrals without lost views, (rows, views, bins).
        scales: (rows,), a typical high line integral.
        from_counts: Whether the line integrals were computed from counts.

    Returns:
        (rows, bins), True where a bin is bad.
    """
    row_count, view_count, bin_count = sinograms.shape
    is_bad = np.zeros((row_count, bin_count), bool)
    if view_count < _MIN_VIEW_COUNT or bin_count < 2 * _CONTEXT_BIN_COUNT:
        return is_bad
    max_width = max(bin_count // 10, 3)
    screened = sinograms[:, :: max(1, view_count // _SCREENED_VIEW_COUNT)]
    variation = np.abs(np.diff(screened, axis=1)).mean(1)
    local_variation = scipy.ndimage.grey_closing(variation, (1, max_width + 1), mode="mirror")
    is_static = variation < 0.1 * local_variation
    steps = np.diff(screened.mean(1))
    is_edge = np.abs(steps) > 0.15 * scales[:, None]
    for row in np.flatnonzero(is_static.any(1) | is_edge.any(1)):
        edges = [0, *(np.flatnonzero(is_edge[row]) + 1), bin_count]
        runs = {
            *_iterate_static_runs(is_static[row], variation[row]),
            *_pair_edges(edges, steps[row], max_width),
        }
        for start, stop in runs:
            if _is_bad_run(sinograms[row], start, stop, scales[row], from_counts):
                is_bad[row, _include_flanks(sinograms[row].mean(0), start, stop)] = True
    return is_bad


def find_zeroed_bins(
    sinograms: np.ndarray, scales: np.ndarray, *, covers_half_turn: bool
) -> np.ndarray:
    """Find narrow runs of bins that are exactly 0 in every view while the bins beside them are not.

    Unlike `find_bad_bins`, this needs no valid context beyond one bin on each side.

    Args:
        sinograms: Line integrals, (rows, views, bins).
        scales: (rows,), a typical high line integral.
        covers_half_turn: Whether each row is a slice that is seen over at least half a turn. No
            gap between two objects then stays at one bin.

    Returns:
        (rows, bins), True where a bin is zeroed.
    """
    view_count, bin_count = sinograms.shape[1:]
    is_zeroed = np.zeros((len(sinograms), bin_count), bool)
    if view_count < _MIN_VIEW_COUNT:
        return is_zeroed
    is_candidate = ~sinograms[:, :: max(1, view_count // _SCREENED_VIEW_COUNT)].any(1)
    # Air and padding form runs that reach an end of the detector.
    is_candidate &= ~np.logical_and.accumulate(is_candidate, axis=1)
    is_candidate &= ~np.logical_and.accumulate(is_candidate[:, ::-1], axis=1)[:, ::-1]
    for row in np.flatnonzero(is_candidate.any(1)):
        labels, _ = scipy.ndimage.label(~sinograms[row].any(0))
        for (run,) in scipy.ndimage.find_objects(labels):
            if run.start == 0 or run.stop == bin_count or run.stop - run.start > _MAX_ZEROED_WIDTH:
                continue
            neighbours = sinograms[row][:, [run.start - 1, run.stop]]
            notch_count = (neighbours.min(1) > 0.02 * scales[row]).sum()
            is_zeroed[row, run] = neighbours.all(1).mean() > 0.9 or (
                covers_half_turn and notch_count >= _MIN_NOTCH_VIEW_COUNT
            )
    return is_zeroed


def find_bad_rows(projections: np.ndarray) -> np.ndarray:
    """Find single and paired rows of a cone's detector that are dead between two valid rows.

    Args:
        projections: Line integrals, (views, rows, bins).

    Returns:
        (rows,), True where a row is bad.
    """
    screened = projections[:: max(1, len(projections) // _SCREENED_VIEW_COUNT)]
    row_minima, row_maxima = (np.median(values, 0) for values in (screened.min(2), screened.max(2)))
    # Without noise, a constant row may be the air between two objects.
    is_noisy = _measure_response(screened[..., 0]) > 0
    is_dense = row_minima > scipy.ndimage.grey_opening(row_minima, 3) + DROPOUT_JUMP
    is_constant = (row_minima == row_maxima) & scipy.ndimage.binary_closing(is_noisy, np.ones(3))
    return (is_dense & (row_maxima < MAX_LINE_INTEGRAL)) | is_constant


def _iterate_static_runs(is_static: np.ndarray, variation: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the runs of static bins at whose ends the view-to-view variation rises abruptly."""
    padded = np.concatenate([[False], is_static, [False]])
    bounds = np.flatnonzero(padded[1:] != padded[:-1]).tolist()
    for start, stop in zip(bounds[::2], bounds[1::2], strict=True):
        neighbour_variation = min(
            variation[max(start - 1, 0)], variation[min(stop, len(variation) - 1)]
        )
        if variation[start:stop].max() < 0.15 * neighbour_variation:
            yield start, stop


def _pair_edges(edges: list[int], steps: np.ndarray, max_width: int) -> Iterator[tuple[int, int]]:
    """Yield the runs between opposite steps, or between a step and the detector's end."""
    if len(edges) == 2:
        return
    signs = np.concatenate([[0], np.sign(steps), [0]])
    for index, start in enumerate(edges):
        for stop in edges[index + 1 : index + 4]:
            if stop - start <= max_width and signs[start] != signs[stop]:
                yield start, stop


def _is_bad_run(
    sinogram: np.ndarray, start: int, stop: int, scale: float, from_counts: bool
) -> bool:
    """Test bins `start` to `stop` in all views against the bins beside them."""
    neighbours = [index for index in (start - 1, stop) if 0 <= index < sinogram.shape[1]]
    run_values, neighbour_values = sinogram[:, start:stop], sinogram[:, neighbours]
    differences = sinogram[:, np.clip(neighbours, start, stop - 1)] - neighbour_values
    jumps, tolerance = np.median(differences, axis=0), 0.02 * scale
    is_stuck = (
        np.abs(np.diff(run_values, axis=0)).mean() < 0.1 * _measure_response(neighbour_values).min()
    )
    is_dense, is_at_end = jumps.min() > 0, len(neighbours) == 1
    if is_at_end and stop - start > 2 and not is_dense:  # The sinogram is padded.
        return False
    # Behind an opaque object no bin responds, and the bins beside it reach the same value.
    is_opaque = np.median(run_values) > max(neighbour_values.max() - 0.5, DROPOUT_JUMP)
    if is_stuck and not (is_opaque or is_at_end):
        return bool(np.median(np.abs(differences).min(1)) > tolerance)

    context = [
        sinogram[:, :start][:, -_CONTEXT_BIN_COUNT:],
        sinogram[:, stop:][:, :_CONTEXT_BIN_COUNT],
    ]
    typical_step = np.quantile(np.abs(np.hstack([np.diff(side.mean(0)) for side in context])), 0.7)
    jump = jumps.min() if is_dense else -jumps.max()
    if jump < max(0.15 * scale, _MIN_SHARPNESS * typical_step):
        return False
    run_level, context_level = np.median(run_values), min(np.median(s) for s in context if s.size)
    if not is_dense:
        # No object has a gap in the same bins of every view, since outer layers cover inner ones.
        response = _measure_response(run_values).max()
        is_damped = response < 0.7 * np.median(_measure_response(np.hstack(context)))
        is_gap = context_level - run_level > 0.5 * jump
        return bool(is_gap and run_level < (0.7 if is_damped else 0.1) * max(context_level, 0))
    if is_opaque and jump < DROPOUT_JUMP and neighbour_values.max() > run_level - 0.5:
        return False
    is_narrow = stop - start <= _MAX_WIDTH_ON_AXIS
    if is_stuck and is_narrow:
        return True
    # A centred wire or tube is dense in the same bins of every view, on both sides of the axis.
    profile = sinogram.mean(0).clip(min=1e-30)
    for axis in ((len(profile) - 1) / 2, np.average(range(len(profile)), weights=profile)):
        mirror_start, mirror_stop = (max(0, round(2 * axis) - index) for index in (stop, start - 2))
        if profile[mirror_start:mirror_stop].max(initial=0) > run_level - jump / 2:
            is_wire = start - 1 <= axis <= stop
            if not (is_narrow and (is_at_end or (from_counts and is_wire))):
                return False
    is_dead = np.median(run_values, axis=0).min() > np.median(neighbour_values) + DROPOUT_JUMP
    return bool(is_stuck or (is_dead and run_level < MAX_LINE_INTEGRAL))


def _measure_response(bins: np.ndarray) -> np.ndarray:
    """Return each bin's median change from view to view."""
    return np.median(np.abs(np.diff(bins, axis=0)), axis=0)


def _include_flanks(profile: np.ndarray, start: int, stop: int) -> slice:
    """Widen a run over the bins that a defect of the scintillator blurs, up to 3 on each side."""
    steps = np.diff(profile)
    if start < _CONTEXT_BIN_COUNT or stop > len(profile) - _CONTEXT_BIN_COUNT:
        return slice(start, stop)
    sign, height = np.sign(steps[start - 1]), min(abs(steps[start - 1]), abs(steps[stop - 1]))
    flanks = np.stack([sign * steps[start - 4 : start - 1][::-1], -sign * steps[stop : stop + 3]])
    width = int(np.cumprod(flanks.min(0) > 0.1 * height).sum())
    return slice(start - width, stop + width)
