"""Map a scan's units to the range of 0 to 1 that tasks, methods and metrics use."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ddl_torch.io import Scan
from ddl_torch.preprocessing.stuck_pixels import replace_stuck_pixels

Units = Literal["auto", "hu", "relative"]

_PERCENTILE_SAMPLE_COUNT, _HISTOGRAM_SAMPLE_COUNT = 4_000_000, 250_000
_MIN_HU, _PADDING_HU = -1024.0, -1500.0
_OTHER_MODALITIES = ("MR", "PT", "NM", "US")


@dataclass(frozen=True)
class Window:
    """A linear map of `low` to 0 and `low + span` to 1, without clipping.

    Attributes:
        low: The lower end, in the scan's units.
        span: The width, in the scan's units.
        hounsfield: Whether the units are HU.
        reason: Why this window was selected, for display.
    """

    low: float
    span: float
    hounsfield: bool = False
    reason: str = ""

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Map values to the range of 0 to 1.

        Args:
            values: Values in the scan's units, of any shape.
        """
        return (values - np.float32(self.low)) / np.float32(self.span)

    def denormalise(self, values: np.ndarray) -> np.ndarray:
        """Map normalised values back to the scan's units.

        Args:
            values: Values on the scale of 0 to 1, of any shape.
        """
        return values * np.float32(self.span) + np.float32(self.low)

    def replace_padding(self, values: np.ndarray, *, noisy: bool = False) -> np.ndarray:
        """Raise CT padding, such as -3024, to -1024 HU, or it would ring into the field of view.

        Args:
            values: Values in the scan's units, of any shape. Only HU are changed.
            noisy: Raise only values up to -1500 HU, because clipping noise would bias air.
        """
        if not self.hounsfield:
            return values
        return np.where(values <= (_PADDING_HU if noisy else _MIN_HU), _MIN_HU, values)

    def apply_clamped(self, values: np.ndarray) -> np.ndarray:
        """Apply the window and clamp CT at air, since an object has no negative attenuation.

        Args:
            values: Values in the scan's units, of any shape.
        """
        return np.maximum(self.apply(values), 0) if self.hounsfield else self.apply(values)


def create_hounsfield_window(reason: str = "") -> Window:
    """Return the window from -1000 to 1000 HU.

    Args:
        reason: Why the values are taken as HU, for display.
    """
    return Window(-1000.0, 2000.0, hounsfield=True, reason=reason)


def compute_min_max_window(scan: Scan, default_window: Window) -> Window:
    """Return the window from the scan's minimum to its maximum, ignoring stuck pixels.

    Args:
        scan: The scan. All its slices are read.
        default_window: The result of `find_window`. If it is in HU, the minimum is at least air.
    """
    images = _read_repaired(scan, default_window.span)
    lows, highs = zip(*((image.min(), image.max()) for image in images), strict=True)
    low = float(max(min(lows), default_window.low) if default_window.hounsfield else min(lows))
    return replace(default_window, low=low, span=max(float(max(highs)) - low, 0.0) or 1.0)


def find_window(
    scan: Scan, units: Units = "auto", values: Iterable[np.ndarray] | None = None
) -> Window:
    """Select the intensity window of a scan.

    Args:
        scan: The scan.
        units: `hu`, `relative`, or `auto` to decide from the header and the histogram.
        values: The valid values of each slice. By default all, with stuck pixels replaced.

    Returns:
        -1000 to 1000 for HU, 0 to 255 for 8-bit images, or else up to the 99.9th percentile.
    """
    if units == "hu" or (units == "auto" and scan.units == "HU"):
        return create_hounsfield_window("values are HU")
    if scan.units == "grey":
        return Window(0.0, 255.0, reason="values are 8-bit grey levels")
    step = int(np.prod(scan.shape)) // _PERCENTILE_SAMPLE_COUNT | 1
    planes = _read_repaired(scan) if values is None else values
    sample = np.concatenate([part.ravel()[::step].copy() for part in planes])
    if units == "auto" and scan.modality not in _OTHER_MODALITIES and _has_ct_histogram(sample):
        return create_hounsfield_window("values are taken as HU, because air lies near -1000")
    low, high = map(float, np.percentile(sample, [0.1, 99.9]))
    if high <= low:
        low, high = float(sample.min()), float(sample.max())
    low = min(low, 0.0)
    reason = f"values are taken as relative, with a range of {low:.4g} to {high:.4g}"
    return Window(low, high - low or 1.0, reason=reason)


def describe_inferred_units(scan: Scan, window: Window, units: Units) -> list[str]:
    """Describe the units of a window, if they were inferred from the pixel values.

    Args:
        scan: The scan.
        window: The result of `find_window`.
        units: The user's setting.

    Returns:
        One note, or none if `scan` or `units` states the units.
    """
    if scan.units is not None or units != "auto":
        return []
    return [f"{window.reason}; --units {'relative' if window.hounsfield else 'hu'} overrides this"]


def _read_repaired(scan: Scan, span: float | None = None) -> Iterator[np.ndarray]:
    return (replace_stuck_pixels(plane, scan_span=span)[0] for plane in scan.slices())


def _has_ct_histogram(sample: np.ndarray) -> bool:
    """Test for a peak of air at -1000 that is the lower end of the data, as only CT has it.

    Phase maps, differences and other signed images reach -1000 too, but they either pass through
    it without a peak or are symmetric about zero. A crop of a CT scan may hold too little air for
    a peak, and is recognised by its peak of soft tissue and by values that stop at air.
    """
    sample = sample[:: sample.size // _HISTOGRAM_SAMPLE_COUNT | 1].copy()

    def get_fraction(centre: float) -> float:
        return int(np.count_nonzero(np.abs(sample - centre) < 100)) / sample.size

    air = get_fraction(-1000)
    if air <= 0.005:
        return False
    # Padding is a constant, and may lie anywhere below air.
    values, counts = np.unique(sample[sample < -1100], return_counts=True)
    padding_count = counts[values < -1300].max(initial=0)
    below_air = int(counts.sum() - padding_count) / sample.size
    far_below_air = int(counts[values < -1300].sum() - padding_count) / sample.size
    tissue, trough = get_fraction(0), min(get_fraction(centre) for centre in range(-700, -200, 100))
    is_symmetric = 0.75 < get_fraction(1000) / air < 1.33
    if air > 1.25 * trough:
        return far_below_air < air and not (is_symmetric and tissue < 2 * air)
    return tissue > 1.25 * trough and below_air < 0.05 * air and not is_symmetric
