"""Redundancy weights for analytic CT reconstruction, which make every line count once."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.operators import FanBeam, Geometry
from ddl_torch.operators.geometry import FloatArray

FULL_TURN_RAD = 2 * math.pi
# A short scan measures some lines twice. Tapering its ends over this angle keeps weights smooth.
_TAPER_ANGLE = math.radians(20)


class AngularCoverage(NamedTuple):
    """The angular coverage of a scan, in radians.

    Attributes:
        arcs: The angular interval that each view represents, (views,).
        start: The angle at which the scanned arc begins, or 0 if it covers the period.
        extent: The length of the scanned arc, at most one period.
    """

    arcs: FloatArray
    start: float
    extent: float


def compute_angular_coverage(geometry: Geometry, period: float) -> AngularCoverage:
    """Compute the angular coverage of a scan's views.

    A gap over 3 times the next largest counts as unscanned. Repeated views divide their interval.

    Args:
        geometry: The scan geometry.
        period: Angles that differ by a multiple of this are equivalent; π or 2π.

    Returns:
        The interval of each view, and the scanned arc.
    """
    wrapped_angles = np.round(np.asarray(geometry.angles) % period, 6) % round(period, 6)
    unique_angles, inverse_indices, repeat_counts = np.unique(
        wrapped_angles, return_inverse=True, return_counts=True
    )
    gaps = np.diff(unique_angles, append=unique_angles[0] + period)
    start, extent = 0.0, period
    if len(gaps) > 1 and gaps.max() > 3 * (step := np.sort(gaps)[-2]):
        max_gap_index = gaps.argmax()
        start = unique_angles[max_gap_index] + gaps[max_gap_index] - step / 2
        extent = period - gaps[max_gap_index] + step
        gaps[max_gap_index] = step
    return AngularCoverage(
        ((gaps + np.roll(gaps, 1)) / 2 / repeat_counts)[inverse_indices], start, extent
    )


def compute_redundancy_weights(geometry: Geometry) -> FloatArray:
    """Compute the angular interval of each ray, divided among the rays on the same line.

    The weights are smooth, after Parker for a short scan and after Wang for a displaced detector.
    For a fan they include the cosine of the fan angle.

    Args:
        geometry: The scan geometry.

    Returns:
        Weights in radians, (views, bins), or (views, 1) for a centred parallel beam.
    """
    if isinstance(geometry, FanBeam):
        fan_angle = np.arctan(geometry.compute_bin_positions() / geometry.source_to_detector_mm)
        return _compute_conjugate_weights(geometry, fan_angle) * np.cos(fan_angle)
    # Where both sides of the detector measure a line, opposite views may be interleaved.
    half_turn_arcs = compute_angular_coverage(geometry, math.pi).arcs[:, None]
    if geometry.offset_mm == 0:
        return half_turn_arcs
    direct_weight, conjugate_weight = _compute_detector_taper(geometry)
    asymmetry = np.abs(direct_weight - conjugate_weight) / (direct_weight + conjugate_weight)
    return half_turn_arcs + asymmetry * (
        _compute_conjugate_weights(geometry, np.zeros(1)) - half_turn_arcs
    )


def is_displaced(geometry: Geometry) -> bool:
    """Test whether the detector is displaced.

    Args:
        geometry: The scan geometry.

    Returns:
        True if its offset is at least 5% of the detector's width.
    """
    return abs(geometry.offset_mm) >= geometry.detectors * geometry.detector_mm / 20


def check_detector_coverage(sinogram: Tensor, geometry: Geometry) -> None:
    """Reject a displaced detector that leaves lines through the object unmeasured.

    Args:
        sinogram: Line integrals, (..., bins).
        geometry: The scan geometry.

    Raises:
        InputError: If the axis lies outside the detector, or if the object extends beyond the
            detector's short side and the arc is between 170° and 350°.
    """
    offset_mm, width_mm = abs(geometry.offset_mm), geometry.detectors * geometry.detector_mm
    if offset_mm >= width_mm / 2:
        raise InputError(
            f"the rotation axis lies outside the detector, which is {width_mm:g} mm wide and "
            f"displaced by {offset_mm:g} mm, so no ray meets the image's middle; check the offset."
        )
    if not is_displaced(geometry):
        return
    # A scan of limited angle is known to lack lines, and a nearly full turn lacks few.
    degrees = math.degrees(compute_angular_coverage(geometry, FULL_TURN_RAD).extent)
    if not 170 < degrees < 350:
        return
    mean_profile = sinogram.detach().flatten(0, -2).mean(0).abs()
    short_edge, long_edge = mean_profile[[0, -1] if geometry.offset_mm > 0 else [-1, 0]]
    if short_edge - long_edge > mean_profile.max() / 20:
        raise InputError(
            f"the object reaches beyond the short side of a detector displaced by {offset_mm:g} mm;"
            f" such a scan needs a full turn, but this one covers {degrees:.0f}°."
        )


def _compute_conjugate_weights(geometry: Geometry, fan_angle: FloatArray) -> FloatArray:
    """Divide each view's angular interval between a ray and its conjugate."""
    arcs, start, extent = compute_angular_coverage(geometry, FULL_TURN_RAD)
    direct_weight, conjugate_weight = _compute_detector_taper(geometry)
    if extent < FULL_TURN_RAD:

        def compute_arc_taper(angle: FloatArray) -> FloatArray:
            arc_position = (angle - start) % FULL_TURN_RAD
            return _compute_taper(np.minimum(arc_position, extent - arc_position) / _TAPER_ANGLE)

        angles = np.asarray(geometry.angles)[:, None]
        direct_weight, conjugate_weight = (
            direct_weight * compute_arc_taper(angles),
            conjugate_weight * compute_arc_taper(angles + math.pi - 2 * fan_angle),
        )
    return arcs[:, None] * direct_weight / (direct_weight + conjugate_weight)


def _compute_detector_taper(geometry: Geometry) -> tuple[FloatArray, FloatArray]:
    """Return the weights of each bin and its mirror image: 1, tapered at the short side's end."""
    offset_mm = abs(geometry.offset_mm)
    short_side_mm = geometry.detectors * geometry.detector_mm / 2 - offset_mm
    # The taper is no wider than the one-sided region, so that a small offset changes little.
    taper_mm = max(min(short_side_mm, 2 * offset_mm), geometry.detector_mm / 2)
    position_mm = geometry.compute_bin_positions() * math.copysign(1, geometry.offset_mm)
    direct_weight, conjugate_weight = (
        _compute_taper((short_side_mm + side * position_mm) / taper_mm) for side in (1, -1)
    )
    return direct_weight, conjugate_weight


def _compute_taper(progress: FloatArray) -> FloatArray:
    return np.sin(math.pi / 2 * np.clip(progress, 0, 1)) ** 2
