"""Flat-field correction: conversion of detector counts to line integrals."""

from dataclasses import dataclass

import numpy as np

from ddl_torch.io.arrays.lazy_array import LazyArray
from ddl_torch.io.files.opening import require_finite

_MIN_FLAT_COUNT = 5


@dataclass(eq=False)
class FlatField:
    """The flat and dark references of a scan, and counts of the repairs made with them.

    Attributes:
        flats: Frames with the beam on and no object, (rows, frames, bins), or a constant level.
        darks: Frames with the beam off, (rows, frames, bins), or a constant level.
        dead_pixel_count: Detector pixels without signal that have been interpolated.
        starved_ray_count: Rays without counts that have been raised to a minimum.
    """

    flats: LazyArray | float
    darks: LazyArray | float
    dead_pixel_count: int = 0
    starved_ray_count: int = 0

    def compute_levels(self, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """Compute the mean dark frame and the dark-corrected mean flat frame.

        Args:
            rows: The detector rows to read.

        Returns:
            dark and flat - dark, in counts. Both broadcast to (rows, 1, bins).
        """
        dark, flat = (
            _read_frames(f, rows).mean(1, keepdims=True) for f in (self.darks, self.flats)
        )
        return dark, flat - dark

    def convert_to_line_integrals(self, counts: np.ndarray, rows: slice) -> np.ndarray:
        """Compute -ln((counts - dark) / (flat - dark)) in place.

        Dead pixels are interpolated along the bins, and rays without counts are raised to a
        minimum. Both are counted.

        Args:
            counts: Detector readings, float32 (rows, views, bins). They are overwritten.
            rows: The detector rows that `counts` holds.

        Returns:
            `counts`, which now holds finite line integrals.
        """
        dark, open_beam = self.compute_levels(rows)
        is_live = np.broadcast_to(
            open_beam > 1e-3 * np.median(open_beam).clip(min=0), counts[:, :1].shape
        )
        counts -= dark
        # Zero counts become 0.5. Normalised data have no count unit, and are clamped near 1e-5.
        min_count = 0.5 if np.median(open_beam) > 20 else 1e-5 * float(open_beam.max())
        self.starved_ray_count += int(np.count_nonzero((counts < min_count) & is_live))
        self.dead_pixel_count += int(np.count_nonzero(~is_live))
        np.maximum(counts, max(min_count, 1e-30), out=counts)
        np.divide(np.where(is_live, open_beam, 1), counts, out=counts)
        np.log(counts, out=counts)
        for views, (is_valid,) in zip(counts, is_live, strict=True):
            if not is_valid.any():
                views[:] = 0
            elif not is_valid.all():
                valid_bins, dead_bins = np.flatnonzero(is_valid), np.flatnonzero(~is_valid)
                views[:, dead_bins] = [
                    np.interp(dead_bins, valid_bins, view[valid_bins]) for view in views
                ]
        return counts

    def estimate_photons(self, rows: slice) -> float | None:
        """Estimate the Poisson count that has the noise of the flats, for any detector gain.

        Args:
            rows: The detector rows to read.

        Returns:
            Photons per ray, to two significant digits. None if there are fewer than 5 flats or 16
            illuminated pixels, or if the estimate is outside (1, 1e9).
        """
        frames = _read_frames(self.flats, rows).astype(np.float64) - self.compute_levels(rows)[0]
        frame_count, is_illuminated = frames.shape[1], frames.mean(1) > 0
        if frame_count < _MIN_FLAT_COUNT or is_illuminated.sum() < 16:
            return None
        frames = frames.transpose(1, 0, 2)[:, is_illuminated]
        normalised_frames = frames / frames.mean(0)
        # The beam's drift is not noise.
        variance = np.median(
            (normalised_frames - normalised_frames.mean(1, keepdims=True)).var(0, ddof=1)
        )
        median_of_chi_squared = (1 - 2 / (9 * (frame_count - 1))) ** 3
        photons = median_of_chi_squared / max(float(variance), 1e-30)
        return float(f"{photons:.2g}") if 1 < photons < 1e9 else None


def _read_frames(source: LazyArray | float, rows: slice) -> np.ndarray:
    if not isinstance(source, LazyArray):
        return np.full((1, 1, 1), source, np.float32)
    frames = np.asarray(source.read(rows), np.float32)
    require_finite(frames, source.path)
    return frames


def has_counts_without_air(views: np.ndarray) -> bool:
    """Test for raw counts of an object that covers the detector: large integers in every ray.

    Args:
        views: One detector row as stored, (views, bins).

    Returns:
        Whether the values are such counts.
    """
    is_large = np.quantile(views, 0.05) > max(100, 0.01 * np.quantile(views, 0.95))
    is_integer = is_large and views.max() < 2**24 and (views == np.rint(views)).all()
    return bool(is_integer and not _has_air_at_ends(views))


def _has_air_at_ends(views: np.ndarray) -> bool:
    """Test whether some of the (view, bin) `views` fall to near 0 at an end of the detector.

    Counts do so too, but at a dead or collimated end in every view, and behind an opaque object
    in the central bins as well.
    """
    bin_count = views.shape[1]
    is_low = views < 0.1 * np.median(views, axis=1, keepdims=True)
    # Requiring two adjacent bins excludes single dropouts.
    end_fractions = np.array([is_low[:, end].all(1).mean() for end in (np.s_[:2], np.s_[-2:])])
    central_bins = is_low[:, bin_count // 4 : bin_count - bin_count // 4]
    central_fraction = (central_bins[:, 1:] & central_bins[:, :-1]).any(1).mean()
    is_air = (end_fractions > max(0.02, 2 * central_fraction)) & (end_fractions < 0.9)
    return bool(is_air.any())


def looks_like_counts(views: np.ndarray) -> bool:
    """Test for raw counts: bright detector ends, where line integrals would be near zero.

    Magnitude alone is not enough: line integrals of an image in arbitrary units reach thousands.

    Args:
        views: One detector row as stored, (views, bins).

    Returns:
        Whether the values are probably counts.
    """
    edges = views[:, [0, -1]]
    air_level = np.median(edges)
    has_bright_edges = np.quantile(edges, 0.1) > 0.7 * np.quantile(views, 0.95) > 0
    # A weak absorber hardly lowers the mean, so values above 100 get a looser threshold.
    if has_bright_edges and views.mean() < (1.02 if air_level > 100 else 0.98) * air_level:
        return True
    # If the object covers one end, counts are still large and have an interior minimum.
    has_interior_minimum = 0 < views.mean(0).argmin() < views.shape[1] - 1
    min_edge_mean, max_edge_mean = np.sort(edges.mean(0))
    return bool(has_interior_minimum and min_edge_mean > 100 and max_edge_mean > 1.1 * views.mean())
