"""Estimation of the centre of rotation on the detector from a sinogram."""

import math
from typing import NamedTuple

import numpy as np
import scipy  # which loads ndimage only on use

from ddl_torch.operators import FanBeam, Geometry
from ddl_torch.tasks.ct.redundancy_weights import FULL_TURN_RAD, compute_angular_coverage

_MIN_VIEW_COUNT, _MIN_BIN_COUNT = 10, 16
_COARSE_BIN_COUNT, _COARSE_VIEW_COUNT, _FINE_RAY_COUNT = 128, 48, 1 << 17
# Conjugate rays match if their mean squared difference is below this fraction of their variance.
_MAX_MISMATCH = 0.25
_MIN_PAIR_COUNT = 200


class AxisEstimate(NamedTuple):
    """An estimate of where the rotation axis projects onto the detector.

    Attributes:
        bin: The fractional bin index, counted from 0.
        error: Its standard error, in bins.
    """

    bin: float
    error: float


def find_axis(sinogram: np.ndarray, geometry: Geometry) -> AxisEstimate | None:
    """Estimate the rotation axis from conjugate rays or view centroids, whichever is more precise.

    Args:
        sinogram: Line integrals, (views, bins). For a cone, use the rows nearest to its central
            plane.
        geometry: The scan geometry. Its offset and image grid are ignored.

    Returns:
        The estimate, or None if the data do not determine it, as with an arc below 170°, fewer than
        10 views or fewer than 16 bins.
    """
    orbit = _Orbit(geometry)
    sinogram = np.asarray(sinogram, np.float64)[orbit.views]
    view_count, bin_count = sinogram.shape
    # On a shorter arc, a shift of the axis looks like a shift of the object.
    is_short_arc = orbit.extent < math.radians(170)
    if (
        is_short_arc
        or view_count < _MIN_VIEW_COUNT
        or bin_count < _MIN_BIN_COUNT
        or not np.ptp(sinogram)
    ):
        return None
    estimates = (
        _estimate_from_conjugate_rays(sinogram, orbit),
        _estimate_from_centroids(sinogram, orbit),
    )
    return min(filter(None, estimates), key=lambda axis: axis.error, default=None)


def measure_conjugate_mismatch(sinogram: np.ndarray, geometry: Geometry) -> float | None:
    """Compare the rays that run along one line in opposite directions.

    Args:
        sinogram: Line integrals, (views, bins).
        geometry: The scan geometry, whose offset locates the axis.

    Returns:
        Their mean squared difference over the sum of their variances: 0 for consistent data and
        about 1 for unrelated rays. None if too few rays have a conjugate.
    """
    orbit, bin_count = _Orbit(geometry), sinogram.shape[1]
    stride, doubled_axis = math.ceil(bin_count / _COARSE_BIN_COUNT), round(2 * geometry.axis_bin)
    sinogram = np.asarray(sinogram, np.float64)[orbit.views]
    smoothed = scipy.ndimage.gaussian_filter1d(sinogram, max(1, stride / 2), mode="nearest")
    # Mirroring maps bins onto bins only about a multiple of half a bin.
    smoothed = scipy.ndimage.shift(
        smoothed, (0, doubled_axis / 2 - geometry.axis_bin), order=1, mode="nearest"
    )
    views, bins = (
        orbit.select_paired_views(bin_count, _COARSE_VIEW_COUNT),
        _find_overlap_bins(doubled_axis, bin_count)[::stride],
    )
    if len(smoothed) < _MIN_VIEW_COUNT or not (len(views) and len(bins)):
        return None
    rays, conjugates = orbit.sample_conjugate_pairs(smoothed, views, bins, doubled_axis)
    if (is_paired := np.isfinite(conjugates)).sum() < _MIN_PAIR_COUNT:
        return None
    rays, conjugates = rays[is_paired], conjugates[is_paired]
    variance = rays.var() + conjugates.var()
    return float(np.mean((rays - conjugates) ** 2) / variance) if variance else None


class _Orbit:
    """The indices of the distinct `views` in arc order, and their `angles` from the first."""

    def __init__(self, geometry: Geometry) -> None:
        _, start, self.extent = compute_angular_coverage(geometry, FULL_TURN_RAD)
        arc_positions = np.round((np.asarray(geometry.angles) - start) % FULL_TURN_RAD, 6) % round(
            FULL_TURN_RAD, 6
        )
        arc_positions, self.views = np.unique(arc_positions, return_index=True)
        self.angles, self.step = arc_positions - arc_positions[0], self.extent / len(arc_positions)
        self.is_full_turn = self.extent == FULL_TURN_RAD
        # On a half turn only the end views have conjugates, which lie one step outside the arc.
        self.is_half_turn = self.extent < math.pi + 2.5 * self.step
        focus_mm = geometry.source_to_detector_mm if isinstance(geometry, FanBeam) else math.inf
        self._tangent_per_bin = geometry.detector_mm / focus_mm

    def compute_fan_angle(self, bins: np.ndarray | float) -> np.ndarray:
        """Return the fan angle, in radians, of rays that end `bins` bins from the central ray."""
        return np.arctan(self._tangent_per_bin * bins)

    def interpolate_views(
        self, sinogram: np.ndarray, angles: np.ndarray, extrapolation_steps: float = 0
    ) -> np.ndarray:
        """Interpolate each bin linearly at its `angles`.

        The result is NaN more than `extrapolation_steps` view steps outside an open arc.
        """
        knots = np.append(self.angles, FULL_TURN_RAD) if self.is_full_turn else self.angles
        margin = 0 if self.is_full_turn else (extrapolation_steps + 0.05) * self.step
        angles = (angles + margin) % FULL_TURN_RAD - margin
        lower_index = (np.searchsorted(knots, angles) - 1).clip(0, len(knots) - 2)
        fraction = (angles - knots[lower_index]) / np.diff(knots)[lower_index]
        bins = np.arange(sinogram.shape[1])
        values = (1 - fraction) * sinogram[lower_index, bins]
        values += fraction * sinogram[(lower_index + 1) % len(sinogram), bins]
        return np.where(angles <= knots[-1] + margin, values, np.nan)

    def select_paired_views(self, bin_count: int, max_count: int) -> np.ndarray:
        """Return up to `max_count` indices of views in which some ray may have a conjugate."""
        max_separation = np.maximum(self.angles, self.angles[-1] - self.angles)
        min_separation = math.pi - 2 * self.compute_fan_angle(bin_count) - 2 * self.step
        views = np.flatnonzero(self.is_full_turn | (max_separation > min_separation))
        return views[:: math.ceil(len(views) / max_count) or 1]

    def sample_conjugate_pairs(
        self, sinogram: np.ndarray, views: np.ndarray, bins: np.ndarray, doubled_axis: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rays at `views` and `bins`, and their conjugate rays.

        The axis is at `doubled_axis` / 2, so an integer mirrors bins onto bins. Interpolating would
        smooth the noise, and so bias the axis towards positions between bins.
        """
        conjugate_angles = (
            self.angles[views, None] + math.pi - 2 * self.compute_fan_angle(bins - doubled_axis / 2)
        )
        conjugate_rays = self.interpolate_views(
            sinogram[:, doubled_axis - bins],
            conjugate_angles,
            extrapolation_steps=self.is_half_turn,
        )
        return sinogram[views[:, None], bins], conjugate_rays


def _estimate_from_conjugate_rays(sinogram: np.ndarray, orbit: _Orbit) -> AxisEstimate | None:
    """Estimate the axis by matching conjugate rays, which is robust to truncation."""
    bin_count = sinogram.shape[1]
    # On a half turn, blur over the distance that a feature moves between adjacent views.
    blur_sigma = max(1, orbit.is_half_turn * orbit.step * bin_count / 4)
    smoothed = scipy.ndimage.gaussian_filter1d(sinogram, blur_sigma, mode="nearest")
    stride = math.ceil(bin_count / _COARSE_BIN_COUNT)
    if (doubled_axis := _search_coarse_axis(smoothed, orbit, stride)) is None:
        return None
    views = orbit.select_paired_views(
        bin_count, max(_FINE_RAY_COUNT // bin_count, _COARSE_VIEW_COUNT)
    )
    for _ in range(4 * stride + 8):
        overlap_bins = _find_overlap_bins(doubled_axis, bin_count)[1:-1]
        trials = [
            orbit.sample_conjugate_pairs(smoothed, views, overlap_bins, doubled_axis + shift)
            for shift in (-1, 0, 1)
        ]
        squared_errors = np.stack([(rays - conjugates) ** 2 for rays, conjugates in trials])
        left_error, centre_error, right_error = np.where(
            np.isfinite(squared_errors).all(0), squared_errors, 0
        )
        slopes, curvatures = (
            (right_error - left_error) / 2,
            right_error + left_error - 2 * centre_error,
        )
        if min(left_error.sum(), right_error.sum()) < centre_error.sum():
            doubled_axis -= int(np.sign(slopes.sum()))
        elif (curvature := float(curvatures.sum())) > 0:
            shift = -float(slopes.sum()) / curvature
            # Errors of adjacent rays are correlated, and each pair is counted twice.
            block_gradients = _sum_blocks(slopes + shift * curvatures)
            return AxisEstimate(
                (doubled_axis + shift) / 2,
                math.sqrt(2 * (block_gradients**2).sum()) / curvature / 2,
            )
    return None


def _search_coarse_axis(sinogram: np.ndarray, orbit: _Orbit, stride: int) -> int | None:
    """Return twice the axis position to within `stride` bins, or None if no position matches."""
    bin_count = sinogram.shape[1]
    smoothed = scipy.ndimage.gaussian_filter1d(sinogram, stride / 2, mode="nearest")
    views = orbit.select_paired_views(bin_count, _COARSE_VIEW_COUNT)
    # A narrow overlap may match by chance unless a full turn confirms it.
    min_overlap = bin_count // (16 if orbit.is_full_turn else 2) + 2 * stride
    # In empty air, only rounding errors would be compared.
    best_position, min_mismatch, min_variance = None, _MAX_MISMATCH, 1e-6 * smoothed.var()
    for doubled_axis in range(min_overlap, 2 * bin_count - 1 - min_overlap, stride):
        rays, conjugates = orbit.sample_conjugate_pairs(
            smoothed, views, _find_overlap_bins(doubled_axis, bin_count)[::stride], doubled_axis
        )
        if (is_paired := np.isfinite(conjugates)).sum() >= _MIN_BIN_COUNT:
            rays, conjugates = rays[is_paired], conjugates[is_paired]
            error, variance = np.mean((rays - conjugates) ** 2), rays.var() + conjugates.var()
            if error < min_mismatch * variance and variance > min_variance:
                best_position, min_mismatch = doubled_axis, error / variance
    return best_position


def _find_overlap_bins(doubled_axis: int, bin_count: int) -> np.ndarray:
    """Return the bins whose mirror images about `doubled_axis` / 2 lie on the detector."""
    return np.arange(max(0, doubled_axis - bin_count + 1), min(doubled_axis, bin_count - 1) + 1)


def _sum_blocks(values: np.ndarray) -> np.ndarray:
    for axis, length in enumerate(values.shape):
        values = np.add.reduceat(values, np.arange(0, length, math.ceil(length / 8)), axis)
    return values


def _estimate_from_centroids(sinogram: np.ndarray, orbit: _Orbit) -> AxisEstimate | None:
    """Estimate the axis as the offset of the sinusoid of an untruncated object's centroid."""
    if (object_bins := _find_object_bins(sinogram)) is None:
        return None
    # Beam drift leaves an offset in the air bins, which would bias the centroid.
    air_level = np.delete(sinogram, object_bins, axis=1).mean(1, keepdims=True)
    object_rays, axis = sinogram[:, object_bins] - air_level, (sinogram.shape[1] - 1) / 2
    for _ in range(4):  # Rebinning a fan to parallel rays needs the axis, so iterate.
        fan_angle = orbit.compute_fan_angle(object_bins - axis)
        rebinned = (
            orbit.interpolate_views(object_rays, orbit.angles[:, None] + fan_angle)
            * np.cos(fan_angle) ** 3
        )
        is_complete = rebinned.sum(1) > 0
        if is_complete.sum() < max(len(is_complete) / 2, 6):
            return None
        mass, angles = rebinned[is_complete].sum(1), orbit.angles[is_complete]
        centroids = rebinned[is_complete] @ ((object_bins - axis) * np.cos(fan_angle)) / mass
        design_matrix = np.stack([np.ones_like(angles), np.cos(angles), np.sin(angles)], 1)
        pseudo_inverse = np.linalg.pinv(design_matrix)
        axis += float(pseudo_inverse[0] @ centroids)
    residual_sigma = np.std(centroids - design_matrix @ (pseudo_inverse @ centroids))
    # Beam hardening makes the mass vary, and its errors do not average out over views.
    mass_error = mass.std() / mass.mean() * len(object_bins) / 8
    gain = np.linalg.norm(pseudo_inverse[0]) * math.sqrt(len(angles) / 8)
    return AxisEstimate(axis, float(math.hypot(residual_sigma, mass_error) * gain))


def _find_object_bins(sinogram: np.ndarray) -> np.ndarray | None:
    """Return the bins that the object covers in any view, plus a margin; None if truncated."""
    bin_count = sinogram.shape[1]
    envelope = scipy.ndimage.gaussian_filter1d(sinogram, 1.5, mode="nearest").max(0)
    air_level, peak = min(envelope[0], envelope[-1]), envelope.max()
    covered = np.flatnonzero(envelope > air_level + 0.03 * (peak - air_level))
    if not len(covered) or covered[0] < 2 or covered[-1] > bin_count - 3 or air_level > peak / 4:
        return None
    left_margin, right_margin = (
        min(max(2, bin_count // 32), n // 2) for n in (covered[0], bin_count - 1 - covered[-1])
    )
    return np.arange(covered[0] - left_margin, covered[-1] + right_margin + 1)
