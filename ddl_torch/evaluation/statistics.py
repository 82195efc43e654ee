"""Intervals for paired differences between methods, with the subject as the unit."""

from collections.abc import Sequence

import numpy as np
from scipy import special

CONFIDENCE = 0.95
# With fewer subjects, there are too few distinct resamples for a useful interval.
MIN_SUBJECT_COUNT = 5

_RESAMPLE_COUNT = 4000
# A resample of two similar subjects has almost no variance, and would widen every interval tenfold.
# Its variance is therefore at least this factor times the sample's, divided by the subject count.
_VARIANCE_FLOOR_FACTOR = 0.4


def compute_margins(
    differences: np.ndarray, seed_means: Sequence[Sequence[float]] = (), folds: Sequence[int] = ()
) -> np.ndarray:
    """Compute the half-widths of simultaneous confidence intervals of mean differences.

    This is the symmetric bootstrap-t, with the largest statistic over the contrasts (Westfall and
    Young 1993). Subjects that share a trained model have correlated scores, which resampling cannot
    detect, so t intervals between seeds and between folds are added in quadrature.

    Args:
        differences: Paired differences, (subjects, contrasts).
        seed_means: For each contrast, its mean under each training seed.
        folds: The fold of each subject.

    Returns:
        Half-widths at `CONFIDENCE`, (contrasts,), in the units of `differences`.
    """
    subject_count, contrast_count = differences.shape

    def compute_t_margin(variance: np.ndarray, run_count: int) -> np.ndarray:
        tail = (1 - CONFIDENCE) / (2 * contrast_count)
        return special.stdtrit(run_count - 1, 1 - tail) * np.sqrt(variance)

    resample_counts = np.random.default_rng(0).multinomial(
        subject_count, [1 / subject_count] * subject_count, _RESAMPLE_COUNT
    )
    with np.errstate(all="ignore"):
        centred, variance = (
            differences - differences.mean(0),
            _compute_variance_of_mean(differences),
        )
        shifts = resample_counts @ centred / subject_count
        variances = (resample_counts @ centred**2 / subject_count - shifts**2) / (subject_count - 1)
        variances = np.maximum(variances, _VARIANCE_FLOOR_FACTOR / subject_count * variance)
        statistics = np.nan_to_num(np.abs(shifts) / np.sqrt(variances), posinf=0)
        half_widths = np.quantile(statistics.max(1), CONFIDENCE) * np.sqrt(variance)
        if len(labels := np.unique(folds)) > 1:
            means = np.array([differences[folds == label].mean(0) for label in labels])
            excess_variance = (_compute_variance_of_mean(means) - variance).clip(0)
            half_widths = np.hypot(half_widths, compute_t_margin(excess_variance, len(labels)))
        for contrast, contrast_means in enumerate(seed_means):
            if len(contrast_means) > 1:
                seed_margin = compute_t_margin(
                    _compute_variance_of_mean(np.array(contrast_means)), len(contrast_means)
                )
                half_widths[contrast] = np.hypot(half_widths[contrast], seed_margin)
    return np.nan_to_num(half_widths, nan=np.inf, posinf=np.inf)


def _compute_variance_of_mean(values: np.ndarray) -> np.ndarray:
    return values.var(0, ddof=1) / len(values)
