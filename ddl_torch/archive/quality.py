"""Quality settings of a lossy archive, and the measurement of its errors."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ddl_torch.archive.codecs.slab import ErrorBound
from ddl_torch.archive.images import SliceStack
from ddl_torch.errors import InputError

_PEAK_QUANTILE = 0.001
_REPEAT_ROW_STEP = 4
_MIN_PADDING_RUN = 8


@dataclass(frozen=True)
class Quality:
    """The requested quality. At most one field is set; none means lossless.

    Attributes:
        max_error: The maximum absolute error of any voxel, in grey levels.
        psnr: The minimum PSNR of every slice, in dB.
        scale: The in-plane downscaling factor.
    """

    max_error: int | None = None
    psnr: float | None = None
    scale: float | None = None

    def __post_init__(self) -> None:
        if sum(value is not None for value in vars(self).values()) > 1:
            raise InputError("Choose one of --max-error, --psnr and --scale.")
        if self.max_error is not None and self.max_error not in range(1 << 16):
            raise InputError(
                f"--max-error must be an integer from 0 to 65535, got {self.max_error}."
            )
        if self.psnr is not None and not 10 <= self.psnr <= 120:
            raise InputError(
                f"--psnr must be from 10 to 120 dB (typically 40 to 60), got {self.psnr}."
            )
        if self.scale is not None and not 1 < self.scale <= 4:
            raise InputError(f"--scale must be above 1 and at most 4, got {self.scale}.")

    @property
    def is_lossy(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        options = [(name.replace("_", "-"), value) for name, value in vars(self).items() if value]
        return next((f"--{name} {value:g}" for name, value in options), "lossless")


@dataclass(frozen=True)
class StackStatistics:
    """Statistics of a stack's values, from which its error bounds are computed.

    Attributes:
        peak: The PSNR peak: the range from the 0.1th to the 99.9th percentile of the rescaled
            values, excluding padding.
        slopes: The absolute rescale slope of each plane, (planes,).
        voxel_counts: The number of voxels other than padding, (planes,).
        distinct_value_count: The number of distinct rescaled values.
        repeated_fraction: The fraction of foreground voxels that equal their left neighbour.
        padding: The declared padding value, or None.
        padding_overlaps_tissue: Whether `padding` is strictly inside the range of stored values.
    """

    peak: float
    slopes: np.ndarray
    voxel_counts: np.ndarray
    distinct_value_count: int
    repeated_fraction: float
    padding: int | None
    padding_overlaps_tissue: bool

    def compute_error_bound(self, quality: Quality, plane_range: slice) -> ErrorBound:
        """Convert a quality setting to the error bound of one slab.

        Args:
            quality: The requested quality.
            plane_range: The slab's planes within the stack.

        Returns:
            The bound, in stored integer values.
        """
        slopes = self.slopes[plane_range]
        budgets = None
        if quality.psnr:
            max_mse = (self.peak / slopes) ** 2 / 10 ** (quality.psnr / 10)
            budgets = np.floor(max_mse * self.voxel_counts[plane_range] * (1 - 1e-9))
        # The bound holds both in stored integers and in rescaled values.
        max_error = int((quality.max_error or 0) / max(1, slopes.max()))
        return ErrorBound(max_error, budgets, quality.scale, self.padding)


def compute_stack_statistics(stack: SliceStack) -> StackStatistics:
    """Compute the statistics of a stack in one pass over its planes.

    Args:
        stack: The stack to read.

    Returns:
        Its peak, slopes, voxel counts and padding.

    Raises:
        InputError: If its files declare different padding values or cannot be decoded.
    """
    paddings = {image.padding for image in stack.images} - {None}
    if len(paddings) > 1:
        raise InputError("its slices disagree on the padding value")
    padding = next(iter(paddings), None)
    scalings = [scaling for image in stack.images for scaling in image.scalings]
    histograms, repeat_counts = [], []
    for plane in stack.read_planes(raw=False):
        plane = plane.astype(np.int32)
        low, histogram = plane.min(), np.bincount(plane.ravel() - plane.min())
        (levels,) = histogram.nonzero()
        counts = histogram - np.bincount(
            plane[_detect_padding(plane)] - low, minlength=len(histogram)
        )
        histograms.append((levels + low, counts[levels] * (levels + low != padding)))
        repeat_counts.append(_count_repeats(plane[::_REPEAT_ROW_STEP], histogram.argmax() + low))

    stored = np.concatenate([levels for levels, _ in histograms])
    values = np.concatenate([h[0] * a + b for h, (a, b) in zip(histograms, scalings, strict=True)])
    repeat_count, pair_count = np.sum(repeat_counts, axis=0)
    return StackStatistics(
        peak=_compute_peak(values, np.concatenate([counts for _, counts in histograms])),
        slopes=np.abs([slope for slope, _ in scalings]),
        voxel_counts=np.array([counts.sum() for _, counts in histograms]),
        distinct_value_count=len(np.unique(values)),
        repeated_fraction=float(repeat_count / max(pair_count, 1)),
        padding=padding,
        padding_overlaps_tissue=padding is not None and stored.min() < padding < stored.max(),
    )


def _count_repeats(rows: np.ndarray, background: int) -> tuple[int, int]:
    """Count the foreground voxels that equal their left neighbour, and all foreground voxels."""
    foreground = rows[:, 1:] != background
    repeats = foreground & (rows[:, 1:] == rows[:, :-1])
    return int(np.count_nonzero(repeats)), int(np.count_nonzero(foreground))


def _detect_padding(plane: np.ndarray) -> np.ndarray:
    """Mask undeclared padding: constant runs from the row ends, of a value that has a long run."""

    def detect_leading_runs(rows: np.ndarray) -> np.ndarray:
        runs = np.logical_and.accumulate(rows == rows[:, :1], axis=1)
        is_long_run = runs[:, min(_MIN_PADDING_RUN, rows.shape[1]) - 1]
        return runs & np.isin(rows[:, :1], rows[is_long_run, 0])

    return detect_leading_runs(plane) | detect_leading_runs(plane[:, ::-1])[:, ::-1]


def _compute_peak(values: np.ndarray, counts: np.ndarray) -> float:
    """Compute the percentile range, with both ranks rounded inwards so that it is a lower bound."""
    order = np.argsort(values)
    cumulative_counts = counts[order].cumsum()
    if cumulative_counts[-1] < 2:
        return 0.0
    rank = math.ceil(_PEAK_QUANTILE * (cumulative_counts[-1] - 1))
    low, high = values[order][
        np.searchsorted(cumulative_counts, [rank, cumulative_counts[-1] - 1 - rank], "right")
    ]
    return max(float(high - low), 0.0)


@dataclass(frozen=True)
class ErrorMetrics:
    """The errors of one scan. Padding contributes to the error sums but not to the voxel counts.

    Attributes:
        label: The scan's name.
        rmse: Root mean squared error, in rescaled values.
        worst_error: The maximum absolute error, in rescaled values.
        psnr: PSNR over all slices, in dB.
        lowest_psnr: The minimum PSNR of any slice, in dB.
    """

    label: str
    rmse: float
    worst_error: float
    psnr: float
    lowest_psnr: float

    def satisfies_quality(self, quality: Quality) -> bool:
        """Check the errors against a quality setting.

        Args:
            quality: The requested quality.

        Returns:
            Whether its `max_error` or `psnr` holds. True if neither is set.
        """
        within_bound = self.worst_error <= (quality.max_error or math.inf)
        return within_bound and self.lowest_psnr >= (quality.psnr or -math.inf)


def measure_errors(
    label: str,
    statistics: StackStatistics,
    pairs: Iterable[tuple[int, tuple[np.ndarray, np.ndarray]]],
) -> ErrorMetrics:
    """Measure the errors of decoded planes.

    Args:
        label: The name to report.
        statistics: The statistics of the original stack.
        pairs: For each plane, its index in the stack, and its original and decoded stored values,
            (rows, columns) each.

    Returns:
        The error metrics, in rescaled values.
    """
    squared_errors, voxel_counts, worst_error = [], [], 0.0
    for index, (original, restored) in pairs:
        errors = (restored.astype(np.float64) - original).ravel() * statistics.slopes[index]
        squared_errors.append(float(np.einsum("i,i", errors, errors)))
        voxel_counts.append(max(statistics.voxel_counts[index], 1))
        worst_error = max(worst_error, float(np.abs(errors).max()))

    def compute_psnr(mean_square: float) -> float:
        if not mean_square or not statistics.peak:
            return -math.inf if mean_square else math.inf
        return 10 * math.log10(statistics.peak**2 / mean_square)

    overall_mse = sum(squared_errors) / sum(voxel_counts)
    max_slice_mse = float(np.divide(squared_errors, voxel_counts).max())
    return ErrorMetrics(
        label,
        math.sqrt(overall_mse),
        worst_error,
        compute_psnr(overall_mse),
        compute_psnr(max_slice_mse),
    )
