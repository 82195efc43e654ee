"""Classification and interpolation of infinite line integrals, which -log(0) produces."""

from typing import NamedTuple

import numpy as np

from ddl_torch.inference.ct.dropouts import interpolate_bins
from ddl_torch.inference.ct.lost_views import interpolate_views


class InfiniteRays(NamedTuple):
    """The faults that infinite rays form.

    Attributes:
        lost_views: (rows, views), True where a view is replaced as a whole.
        bad_bin_count: The number of bins that are infinite in every view, summed over the rows.
        dropout_count: The number of other infinite rays outside the lost views.
    """

    lost_views: np.ndarray
    bad_bin_count: int
    dropout_count: int


def interpolate_infinite_rays(sinograms: np.ndarray, angles: np.ndarray) -> InfiniteRays:
    """Replace +inf in place: lost views in angle, dead rows across rows, other rays across bins.

    Args:
        sinograms: Line integrals, (rows, views, bins). At least one row is mostly finite.
        angles: (views,), in radians, ascending.

    Returns:
        The faults that were replaced.
    """
    lost_views, is_dead_row = np.zeros(sinograms.shape[:2], bool), np.zeros(len(sinograms), bool)
    bad_bin_count = dropout_count = 0
    for row in np.flatnonzero(np.isinf(sinograms.max((1, 2)))):
        is_infinite = np.isinf(sinograms[row])
        fractions = is_infinite.mean(1)
        if fractions.min() > 0.5:
            is_dead_row[row] = True
            bad_bin_count += sinograms.shape[2]
            continue
        # Dead bins and opaque objects affect all views alike, so the median is the baseline.
        lost_views[row] = fractions > min(0.1 + 2 * np.median(fractions), 0.9)
        remaining = is_infinite[~lost_views[row]]
        is_dead_bin = remaining.all(0)
        bad_bin_count += int(is_dead_bin.sum())
        dropout_count += int(remaining[:, ~is_dead_bin].sum())
        interpolate_bins(sinograms[row], is_infinite & ~lost_views[row, :, None])
        if lost_views[row].any():
            interpolate_views(sinograms[row], angles, lost_views[row])
    if is_dead_row.any():
        interpolate_views(sinograms, np.arange(len(sinograms)) / len(sinograms), is_dead_row)
        lost_views[is_dead_row] = lost_views[~is_dead_row].all(0)
    return InfiniteRays(lost_views, bad_bin_count, dropout_count)
