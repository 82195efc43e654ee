"""Masking of the lost views, bad bins and dropouts in a user's CT scan."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ddl_torch.inference.ct.bad_bins import find_bad_bins, find_bad_rows, find_zeroed_bins
from ddl_torch.inference.ct.dropouts import find_dropouts, interpolate_bins, screen_rows
from ddl_torch.inference.ct.infinite_rays import interpolate_infinite_rays
from ddl_torch.inference.ct.lost_views import find_lost_views, interpolate_views
from ddl_torch.messages import WarningMessage

# Rays per chunk, so that temporary arrays stay in the cache.
_CHUNK_SIZE = 1 << 18
_SAMPLED_VIEW_COUNT = 15
_MIN_SCALE_IN_SIGMAS = 40
# A bin that drops out in a larger fraction of the views is not trusted in the others.
_MAX_DROPOUT_FRACTION = 0.2
_MIN_HALF_TURN_RAD = np.radians(170)


@dataclass(kw_only=True, eq=False)
class FaultMasker:
    """Replaces faulty rays in place by interpolation, and counts them.

    Attributes:
        angles: (views,), in radians, ascending.
        scale: A typical high line integral of the scan, and the lower bound of each row's scale.
        mass: A typical sum of a view over its bins.
        noise_sigma: The noise standard deviation of a typical ray.
        is_cone: Whether the rows form one cone beam, and not separate slices.
        from_counts: Whether the line integrals were computed from counts.
        lost_views: The indices of the views that have been masked in any row.
        bad_bin_count: The number of masked bins, summed over the rows.
        dropout_count: The number of masked dropout rays.
    """

    angles: np.ndarray
    scale: float
    mass: float
    noise_sigma: float
    is_cone: bool
    from_counts: bool
    lost_views: set[int] = field(default_factory=set)
    bad_bin_count: int = 0
    dropout_count: int = 0

    @classmethod
    def from_sample(
        cls, sample: np.ndarray, angles: np.ndarray, *, is_cone: bool, from_counts: bool
    ) -> Self:
        """Create a masker with statistics that are estimated from a few rows.

        Args:
            sample: Line integrals, (rows, views, bins). They may hold +inf.
            angles: (views,), in radians, ascending.
            is_cone: Whether the rows form one cone beam, and not separate slices.
            from_counts: Whether the line integrals were computed from counts.

        Returns:
            A masker whose fault counts are zero.
        """
        if np.isinf(sample.max()):
            sample = sample.copy()
            interpolate_infinite_rays(sample, angles)
        views = sample[:, :: max(1, len(angles) // _SAMPLED_VIEW_COUNT)]
        # A second difference has 6 times the variance, and the median of |N(0, 1)| is 0.6745.
        curvatures = np.abs(np.diff(views, 2)) if views.shape[2] > 2 else 0
        noise_sigma = float(np.median(curvatures)) / (0.6745 * 6**0.5)
        scale = float(np.median(np.quantile(views, 0.9, axis=2), axis=1).max())
        return cls(
            angles=angles,
            scale=max(scale, _MIN_SCALE_IN_SIGMAS * noise_sigma),
            noise_sigma=noise_sigma,
            mass=float(np.median(views.sum(2), axis=1).max()),
            is_cone=is_cone,
            from_counts=from_counts,
        )

    def copy_and_reset(self, angles: np.ndarray) -> Self:
        """Copy the masker and reset its fault counts.

        Args:
            angles: The view angles of the copy, (views,), in radians, ascending.

        Returns:
            A masker with the same statistics.
        """
        return replace(self, angles=angles, lost_views=set(), bad_bin_count=0, dropout_count=0)

    def mask_faults(self, sinograms: np.ndarray) -> np.ndarray:
        """Interpolate all faults. Rays without a fault keep their exact values.

        Args:
            sinograms: Line integrals, (rows, views, bins). For a cone, all rows in one call.
                Every ray that is +inf is a fault.

        Returns:
            (rows, views), True where a view is lost.
        """
        rows_per_chunk = max(1, _CHUNK_SIZE // sinograms[0].size)
        chunks = [
            slice(start, start + rows_per_chunk)
            for start in range(0, len(sinograms), rows_per_chunk)
        ]
        infinite = interpolate_infinite_rays(sinograms, self.angles)
        self.bad_bin_count += infinite.bad_bin_count
        self.dropout_count += infinite.dropout_count
        if self.is_cone:
            lost = self._mask_projections(sinograms.transpose(1, 0, 2), infinite.lost_views.all(0))
        else:
            lost = np.concatenate(
                [self._mask_views(sinograms[rows], infinite.lost_views[rows]) for rows in chunks]
            )
        for rows in chunks:
            self._mask_rays(sinograms[rows])
        self.lost_views.update(np.flatnonzero((lost | infinite.lost_views).any(0)).tolist())
        return lost

    def create_messages(self) -> list[str]:
        """Return one warning with the counts, if anything was masked."""
        text = f"faulty rays are masked: {self.describe_faults()}; --keep-bad-rays keeps them"
        return [WarningMessage(text)] if self.describe_faults() else []

    def describe_faults(self) -> str:
        """Return the count of each kind of fault, or an empty string if there is none."""
        counts = {
            "lost view": len(self.lost_views),
            "dead, stuck or hot bin": self.bad_bin_count,
            "dropout": self.dropout_count,
        }
        parts = [f"{count:,} {name}{'s' * (count > 1)}" for name, count in counts.items() if count]
        return "; ".join(parts)

    def _get_min_mass_step(self, rays: np.ndarray) -> float:
        return max(0.03 * self.mass, 10 * self.noise_sigma * rays.shape[2] ** 0.5)

    def _mask_views(self, sinograms: np.ndarray, known_lost: np.ndarray) -> np.ndarray:
        lost = find_lost_views(sinograms, self.angles, self._get_min_mass_step(sinograms))
        lost |= known_lost
        for row in np.flatnonzero(lost.any(1)):
            interpolate_views(sinograms[row], self.angles, lost[row])
        return lost

    def _mask_projections(self, projections: np.ndarray, known_lost: np.ndarray) -> np.ndarray:
        """Mask the views and rows of a cone, in which one row's mass need not be smooth."""
        if (bad_rows := find_bad_rows(projections)).any():
            self.bad_bin_count += int(bad_rows.sum()) * projections.shape[2]
            rows = np.arange(len(bad_rows), dtype=float)
            interpolate_views(projections.transpose(1, 0, 2), rows / len(rows), bad_rows)
        (lost,) = find_lost_views(
            projections.mean(1)[None],
            self.angles,
            self._get_min_mass_step(projections) / len(projections[0]) ** 0.5,
        )
        lost |= known_lost
        if lost.any():
            interpolate_views(projections, self.angles, lost)
        return np.tile(lost, (projections.shape[1], 1))

    def _mask_rays(self, sinograms: np.ndarray) -> None:
        middle_views = sinograms[:, :: max(1, len(self.angles) // 3)][:, :3]
        row_scales = np.sort(middle_views)[..., sinograms.shape[2] * 9 // 10].min(1)
        scales = np.maximum(row_scales, self.scale)
        covers_half_turn = not self.is_cone and bool(np.ptp(self.angles) >= _MIN_HALF_TURN_RAD)
        # Zeroed bins come first, because they would distort the context of the other bins.
        zeroed_bins = find_zeroed_bins(sinograms, scales, covers_half_turn=covers_half_turn)
        _interpolate_bad_bins(sinograms, zeroed_bins)
        bad_bins = zeroed_bins | find_bad_bins(sinograms, scales, from_counts=self.from_counts)
        _interpolate_bad_bins(sinograms, bad_bins)
        self.bad_bin_count += int(bad_bins.sum())
        for row in screen_rows(sinograms, scales):
            faulty = find_dropouts(
                sinograms[row],
                self.angles,
                scale=scales[row],
                noise_sigma=self.noise_sigma,
                is_cone=self.is_cone,
            )
            if faulty.any():
                is_unreliable = faulty.sum(0) > max(_MAX_DROPOUT_FRACTION * len(faulty), 8)
                self.dropout_count += int(faulty.sum())
                interpolate_bins(sinograms[row], faulty | is_unreliable | bad_bins[row])


def _interpolate_bad_bins(sinograms: np.ndarray, bad_bins: np.ndarray) -> None:
    for row in np.flatnonzero(bad_bins.any(1)):
        interpolate_bins(sinograms[row], np.broadcast_to(bad_bins[row], sinograms[row].shape))
