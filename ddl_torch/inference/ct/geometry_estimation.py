"""The geometry of a measured CT scan, from its options, its data and defaults."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ddl_torch.errors import InputError
from ddl_torch.inference.ct.fault_masking import FaultMasker
from ddl_torch.inference.ct.reconstruction_grid import add_reconstruction_grid
from ddl_torch.io import Projections, Scan, SinogramOptions, create_blank_scan
from ddl_torch.messages import WarningMessage
from ddl_torch.operators import ConeBeam, FanBeam, Geometry, ParallelBeam
from ddl_torch.tasks.axis import AxisEstimate, find_axis, measure_conjugate_mismatch
from ddl_torch.tasks.ct.redundancy_weights import (
    FULL_TURN_RAD,
    check_detector_coverage,
    compute_angular_coverage,
)

# An estimated shift of the axis is applied only above this many bins and standard errors.
_MIN_SHIFT_BINS, _MIN_SHIFT_ERRORS = 0.25, 4
# The rotation is reversed only if that lowers a mismatch of at least this size by this factor.
_MIN_MISMATCH, _MIN_MISMATCH_RATIO = 1e-4, 3.0
# On a shorter arc, the few opposite rays confuse the direction with a shift of the axis.
_MIN_REVERSAL_ARC = np.radians(205)
# Views that are interpolated across a wider gap are excluded from the axis search.
_MAX_INTERPOLATED_GAP = np.radians(15)


class GeometryEstimate:
    """Completes a scan's geometry: its distinct angles, axis, direction of rotation and grid.

    Args:
        scan: The open scan.
        options: The user's options, whose grid overrides the recorded one.

    Attributes:
        geometry: The rays, with distinct angles in rising order, and the image grid.
        header: The shape, spacing and units of the images.
        sample: The (view, bin) mean of a few rows, with their faults masked.
        sample_masker: The masker of those rows, or None if faults are kept.
        truncated: Whether the object is wider than the detector.
        notes: Messages about what was estimated or assumed.
    """

    def __init__(self, scan: Projections, options: SinogramOptions) -> None:
        self.notes = list(scan.notes)
        try:
            self._view_indices, angles = self._find_distinct_angles(scan.angles_deg)
            beam = self._create_beam(scan.settings, angles, scan.shape[2])
            beam = self._estimate_beam(scan, beam)
            self._check_coverage(scan, beam)
            self.geometry, slice_mm = add_reconstruction_grid(beam, scan, options)
        except (ValueError, OverflowError) as error:  # Geometries raise ValueError.
            raise InputError(f"{scan.path}: {str(error).removesuffix('.')}.") from None
        shape = (getattr(self.geometry, "slices", len(scan.rows)), *self.geometry.size)
        spacing = (slice_mm, self.geometry.pixel_mm, self.geometry.pixel_mm)
        water_per_mm = scan.settings.water_per_mm
        header = create_blank_scan(
            shape, spacing, modality="CT", units="HU" if water_per_mm else None
        )
        self.header = replace(
            header,
            path=scan.path,
            files=scan.files,
            spacing_known=scan.settings.detector_mm is not None,
            orientation_known=False,
            position_known=False,
        )
        if scan.placement is not None:
            self.header = self._add_patient_position(scan, *scan.placement)
        if not water_per_mm:
            self.notes.append("water_per_mm is not given, so the result is in 1/mm and not HU")

    def merge_views(self, block: np.ndarray) -> np.ndarray:
        """Sort views by angle, and average those that repeat one, without their infinite rays.

        Args:
            block: Line integrals, (row, view, bin), with the views as stored.

        Returns:
            (row, view, bin) with the views of `geometry`; `block` itself if they are the same.
        """
        if (np.diff(self._view_indices) > 0).all():
            return block
        counts = np.bincount(self._view_indices)
        ordered = block[:, np.argsort(self._view_indices, kind="stable")]
        starts = counts.cumsum() - counts
        sums = np.add.reduceat(ordered, starts, axis=1)
        sums /= counts[:, None]
        if np.isinf(sums.max()):
            is_finite = np.isfinite(ordered)
            finite_sums = np.add.reduceat(np.where(is_finite, ordered, 0), starts, axis=1)
            finite_counts = np.add.reduceat(is_finite, starts, axis=1, dtype=np.float32)
            np.divide(finite_sums, finite_counts, out=sums, where=finite_counts > 0)
        return sums

    def create_masker(self) -> FaultMasker | None:
        """Return a masker for the views of `geometry`, unless faults are to be kept."""
        if self.sample_masker is None:
            return None
        return self.sample_masker.copy_and_reset(np.asarray(self.geometry.angles))

    def describe_geometry(self) -> Iterator[str]:
        """Yield one line of text for each part of the geometry."""
        geometry = self.geometry
        first, last = np.degrees([geometry.angles[0], geometry.angles[-1]])
        yield f"{len(geometry.angles)} angles from {first:.4g}° to {last:.4g}°"
        if isinstance(geometry, FanBeam):
            yield (
                f"{'cone' if isinstance(geometry, ConeBeam) else 'fan'} beam on a flat detector: "
                f"the source is {geometry.source_to_axis_mm:.5g} mm from the axis and "
                f"{geometry.source_to_detector_mm:.5g} mm from the detector"
            )
        else:
            yield "parallel beam; source distances would make it a fan or a cone"
        yield (
            f"bins are {geometry.detector_mm:.4g} mm wide, and the axis projects onto bin "
            f"{geometry.axis_bin:.2f}"
        )
        if isinstance(geometry, ConeBeam):
            yield (
                f"rows are {geometry.row_mm:.4g} mm high, and their middle lies "
                f"{geometry.row_offset_mm:.4g} mm from the source's plane"
            )
        shape = " x ".join(map(str, self.header.shape))
        spacing = " x ".join(f"{length:.4g}" for length in self.header.spacing_mm)
        yield f"images: {shape} voxels of {spacing} mm, in {self.header.units or '1/mm'}"

    def _add_patient_position(
        self, scan: Projections, directions: np.ndarray, centre_mm: np.ndarray | None
    ) -> Scan:
        """Return the header with the patient position that the file states for the whole scan."""
        middle = (np.array(self.header.shape) - 1) / 2
        if not isinstance(self.geometry, ConeBeam):
            middle[0] = ((scan.data.shape[0] - 1) / 2 - scan.rows.start) / scan.rows.step
        origin = -directions @ (middle * self.header.spacing_mm)
        return replace(
            self.header,
            directions=directions,
            origin=origin if centre_mm is None else centre_mm + origin,
            orientation_known=True,
            position_known=centre_mm is not None,
        )

    def _find_distinct_angles(self, degrees: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each view's index among the sorted distinct angles, and those in radians."""
        _, groups = np.unique(np.round(degrees * 1e4) % 360e4, return_inverse=True)
        group_degrees = np.full(groups.max() + 1, np.inf)
        np.minimum.at(group_degrees, groups, degrees)
        if len(group_degrees) == 1 < len(degrees):
            raise InputError(f"all {len(degrees)} views have one angle; give --angles.")
        if repeat_count := len(degrees) - len(group_degrees):
            self.notes.append(
                f"views that repeat an angle, and are averaged with it: {repeat_count}"
            )
        return group_degrees.argsort().argsort()[groups], np.radians(np.sort(group_degrees))

    def _create_beam(
        self, settings: SinogramOptions, angles: np.ndarray, bin_count: int
    ) -> Geometry:
        """Return the in-plane geometry for a centred axis, with a one-point placeholder grid."""
        if settings.detector_mm is None:
            if lengths := [
                name for name in settings.list_specified_names() if name.endswith("_mm")
            ]:
                raise InputError(f"{lengths[0]} needs the width of a bin too; give --detector-mm.")
            self.notes.append("a bin is taken to be 1 mm wide; --detector-mm gives its width")
        parameters: dict[str, Any] = {"size": (1, 1), "pixel_mm": 1e-12, "angles": angles}
        parameters |= {"detectors": bin_count, "detector_mm": settings.detector_mm or 1}
        to_axis, to_detector = settings.source_to_axis_mm, settings.source_to_detector_mm
        if settings.beam == "parallel" or to_axis is None or to_detector is None:
            return ParallelBeam(**parameters)
        return FanBeam(**parameters, source_to_axis_mm=to_axis, source_to_detector_mm=to_detector)

    def _estimate_beam(self, scan: Projections, beam: Geometry) -> Geometry:
        """Set `sample`, and return `beam` with the axis and direction of rotation that fit it."""
        self.sample, valid = self._mask_sample(scan, np.asarray(beam.angles))
        fit = _fit_axis(scan.settings, self.sample[valid], beam.subset(valid.tolist()))
        if opposite := _fit_opposite_rotation(scan.settings, self.sample[valid], fit.beam):
            fit, beam = opposite, _reverse_rotation(beam)
            self._view_indices, self.sample = (
                self._view_indices.max() - self._view_indices,
                self.sample[::-1].copy(),
            )
            self.notes.append(
                WarningMessage(
                    "the views agree with each other only in the opposite direction of rotation, "
                    "so the angles are negated; if the bins are reversed instead, the image is "
                    "mirrored. Negate --angles, as in 0:-360, to confirm the direction"
                )
            )
        self.notes += fit.messages
        return replace(beam, offset_mm=fit.beam.offset_mm)

    def _mask_sample(self, scan: Projections, angles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean of the sampled rows without faults, and its valid views."""
        sample, valid = self.merge_views(scan.sample.mean(0)[None])[0], np.arange(len(angles))
        self.sample_masker: FaultMasker | None = None
        if scan.settings.keep_bad_rays:
            return sample, valid
        rows = self.merge_views(scan.sample.copy())
        self.sample_masker = FaultMasker.from_sample(
            rows, angles, is_cone=scan.settings.beam == "cone", from_counts=bool(scan.flat_field)
        )
        lost = self.sample_masker.mask_faults(rows)
        if self.sample_masker.describe_faults() or np.isinf(sample.max()):
            sample, valid = rows.mean(0), _select_usable_views(angles, lost.all(0))
        return sample, valid

    def _check_coverage(self, scan: Projections, beam: Geometry) -> None:
        check_detector_coverage(torch.from_numpy(self.sample), beam)
        edge_integrals = np.quantile(self.sample[:, [0, -1]], 0.75, axis=0)
        if beam.offset_mm and compute_angular_coverage(beam, FULL_TURN_RAD).extent == FULL_TURN_RAD:
            edge_integrals = edge_integrals[int(beam.offset_mm > 0)]  # only the wide side counts
        self.truncated = bool(edge_integrals.max() > 0.15 * np.quantile(self.sample, 0.99) > 0)
        # In a scan of air, the ends and the densest rays are both noise.
        noise_sigma = np.median(np.abs(np.diff(self.sample, axis=0))) if len(self.sample) > 1 else 0
        if self.truncated and edge_integrals.max() > 3 * noise_sigma:
            text = "the object is wider than the detector, so values err towards the rim"
            if not scan.flat_field and scan.settings.flats is None:
                text += (
                    "; if the data are counts or transmission and not line integrals, give --flats"
                )
            self.notes.append(WarningMessage(text))


def _select_usable_views(angles: np.ndarray, lost: np.ndarray) -> np.ndarray:
    """Return the indices of the valid views, and of lost views within narrow gaps between them.

    The axis search takes the widest gap for the angular step, and would misjudge a half turn.
    """
    bounds = np.r_[-np.inf, angles[~lost], np.inf]
    gaps = np.diff(bounds)[np.cumsum(~lost)]
    return np.flatnonzero(~lost | (gaps <= _MAX_INTERPOLATED_GAP))


class _AxisFit(NamedTuple):
    beam: Geometry
    messages: list[str]


def _fit_axis(settings: SinogramOptions, sample: np.ndarray, beam: Geometry) -> _AxisFit:
    """Return `beam` with the offset that `settings` give, or else that `sample` shows."""
    if settings.centre is None and settings.offset_mm is not None:
        return _AxisFit(replace(beam, offset_mm=settings.offset_mm), [])
    middle, messages = (beam.detectors - 1) / 2, []
    if settings.centre in (None, "auto"):
        centre, message = _choose_axis(find_axis(sample, replace(beam, offset_mm=0)), middle)
        messages.append(message)
    else:
        centre = middle if settings.centre == "middle" else float(settings.centre)
    return _AxisFit(replace(beam, offset_mm=(middle - centre) * beam.detector_mm), messages)


def _choose_axis(axis: AxisEstimate | None, middle: float) -> tuple[float, str]:
    """Return the bin that is taken for the axis, and a message about it."""
    centre, shift = middle, abs(axis.bin - middle) if axis else 0
    is_doubtful = False
    if axis and shift > max(_MIN_SHIFT_BINS, _MIN_SHIFT_ERRORS * axis.error):
        centre = axis.bin
        finding = f"is found at bin {centre:.2f}, {shift:.2f} from the detector's middle"
    elif axis and axis.error < _MIN_SHIFT_BINS:
        finding = f"is found at the detector's middle, bin {middle:g}"
    else:
        hint = f" (they suggest {axis.bin:.1f} ± {axis.error:.1f})" if axis else ""
        finding = (
            f"cannot be told from these views{hint}, and is taken at the middle, bin {middle:g}"
        )
        is_doubtful = bool(axis and shift > max(1, 2 * axis.error))
    text = f"the rotation axis {finding}; --centre sets it"
    return centre, WarningMessage(text) if is_doubtful else text


def _fit_opposite_rotation(
    settings: SinogramOptions, sample: np.ndarray, beam: Geometry
) -> _AxisFit | None:
    """Return the fit with negated angles, if it matches the data better.

    Only fan-beam data determine the direction of rotation. Negating the angles of a parallel beam
    mirrors the image.
    """
    arc = compute_angular_coverage(beam, FULL_TURN_RAD).extent
    if not isinstance(beam, FanBeam) or arc < _MIN_REVERSAL_ARC:
        return None
    mismatch = measure_conjugate_mismatch(sample, beam)
    if mismatch is None or mismatch < _MIN_MISMATCH:
        return None
    sample, opposite = sample[::-1], _reverse_rotation(beam)
    # On a full turn both directions give about the same axis, which saves a second search.
    if arc == FULL_TURN_RAD and (measure_conjugate_mismatch(sample, opposite) or 0) > mismatch:
        return None
    fit = _fit_axis(settings, sample, opposite)
    opposite_mismatch = measure_conjugate_mismatch(sample, fit.beam)
    if opposite_mismatch is None or _MIN_MISMATCH_RATIO * opposite_mismatch > mismatch:
        return None
    return fit


def _reverse_rotation(beam: Geometry) -> Geometry:
    """Negate the angles, and keep them in rising order."""
    return replace(beam, angles=[-angle for angle in reversed(beam.angles)])
