"""Raw MRI data as measurements, and their images in terms of the scanner's own coils."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import repeat
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddl_torch._utils.console import track_progress
from ddl_torch._utils.tensors import compute_norm, sum_per_item
from ddl_torch.errors import prefix_errors_with_path
from ddl_torch.inference.guide import GUIDE_REORIENTED_NOTE, align_guide, iterate_guide_slices
from ddl_torch.inference.mri.options import KspaceOptions
from ddl_torch.inference.residual import ResidualMonitor
from ddl_torch.inference.source import Solve, Source
from ddl_torch.io import (
    RawScan,
    RawSlice,
    Scan,
    check_complex_output,
    check_output,
    stage_output,
    write_kspace,
    write_scan,
)
from ddl_torch.io.arrays import cfl
from ddl_torch.io.files.output_guard import Output, guard_outputs
from ddl_torch.io.mri.arrays import ArrayScan
from ddl_torch.io.mri.layout_checks import DC_OFFSET_PREFIX, warn_of_dc_offset
from ddl_torch.io.mri.spikes import SpikeFilter
from ddl_torch.io.scan import NO_SPACING_NOTE
from ddl_torch.operators import crop_or_pad
from ddl_torch.tasks import MriMeasurement
from ddl_torch.tasks.measurement import replace_zeros_with_one
from ddl_torch.tasks.mri.calibration import (
    DEFAULT_ACS_SIZE,
    compute_virtual_coils,
)
from ddl_torch.tasks.mri.coil_compression import DEFAULT_COIL_COUNT
from ddl_torch.tasks.mri.coils import normalise_sensitivity_maps, root_sum_of_squares
from ddl_torch.tasks.mri.espirit import compute_unit_phasor
from ddl_torch.tasks.mri.g_factor import compute_g_factor
from ddl_torch.tasks.mri.simulation import apply_soft_tissue_window


class _Slice(NamedTuple):
    raw: RawSlice
    guide: Tensor | None  # (1, 1, rows, columns)
    maps: Tensor | None  # the caller's, (coils, y, x)


# On clean measured scans the residual stays under the estimated noise.
_MAX_NOISE_RATIO = 1.8
_MAX_RELATIVE_RESIDUAL = 0.05
_LIKELY_CAUSES = (
    "check that --axes matches the coils, slices and partitions, try --sets 2 for an object "
    "that is folded over, and look for motion or a weight that is too high"
)


class KspaceSource(Source[_Slice]):
    """Reconstructs k-space, and undoes whitening and compression in the shading and phase.

    Args:
        scan: The raw data.
        options: The processing and the auxiliary outputs. `scan` already has `oversampling`.
        guide: A registered CT scan, for a guided model.
        device: Where measurements are created.
        calibrate: Whether the method needs coil maps.
        sensitivity_maps: Maps in place of ESPIRiT's, of `scan.shape`: (slices, coils, y, x).
        noise_sigma: The sigma of a complex sample in the data's units, or None to estimate it.
    """

    batch_pixel_count = 0  # the coils of one slice are already a batch

    def __init__(
        self,
        scan: RawScan,
        options: KspaceOptions,
        guide: Scan | None,
        device: torch.device,
        *,
        calibrate: bool,
        sensitivity_maps: Tensor | None = None,
        noise_sigma: float | None = None,
    ) -> None:
        if options.voxel_mm is not None:
            scan = scan.with_spacing(options.voxel_mm)
        self.sensitivity_maps, self.noise_sigma = sensitivity_maps, noise_sigma
        self.scan, self.options, self.device, self.calibrate = scan, options, device, calibrate
        header = scan.output_header if isinstance(scan, ArrayScan) else scan.header
        self.guide = guide
        if guide is not None:
            self.guide = align_guide(guide, scan.header)
            header = replace(header, files=(*header.files, *guide.files))
        super().__init__(header)
        self.max_coil_count = options.coils or DEFAULT_COIL_COUNT
        self.spike_filter = SpikeFilter(scan)
        self.residual_monitor = ResidualMonitor(
            max_noise_ratio=_MAX_NOISE_RATIO,
            max_relative_residual=_MAX_RELATIVE_RESIDUAL,
            likely_causes=_LIKELY_CAUSES,
        )
        self.strongest_slice: tuple[float, np.ndarray] | None = None  # its peak and its k-space
        self.accelerations: list[float] = []
        self.is_aliased = False

    @property
    def input_slice_count(self) -> int:
        return self.scan.shape[0]  # A 3D array may be solved along another axis than z.

    def read_slices(self) -> Iterator[_Slice]:
        guides = iterate_guide_slices(self.guide, self.scan.kept) if self.guide else repeat(None)
        maps = repeat(None) if self.sensitivity_maps is None else self.sensitivity_maps
        raw_slices = (self.scan if self.options.keep_kspace else self.spike_filter).slices()
        return map(_Slice, raw_slices, guides, maps, strict=False)

    def reconstruct_slices(self, solve: Solve, depth: int) -> Iterator[np.ndarray]:
        return self._reslice(super().reconstruct_slices(solve, depth))

    def reconstruct_slab(self, slab: list[_Slice], solve: Solve) -> np.ndarray:
        measurement, peak = self._create_measurement(slab, calibrate=self.calibrate)
        image = solve(measurement.equalise_scales())
        needs_phase = image.is_complex() or self.options.complex or self.calibrate
        if needs_phase and not image.is_complex():
            image = image * compute_unit_phasor(measurement.reconstruct_direct()[:, :1])
        self._record_statistics(measurement, image, slab[0].raw.kspace, float(peak))
        if not needs_phase and measurement.coil_compression.matrix is None:
            # Maps of unit power change no magnitude.
            return self._crop_to_output(peak * root_sum_of_squares(image)[:, 0])
        coil_images = measurement.compute_coil_images(image)
        # Outside the support of the maps there is no shading to restore, so the image is kept.
        magnitude = root_sum_of_squares(coil_images)
        result = torch.where(magnitude > 0, magnitude, root_sum_of_squares(image))
        if self.options.complex:
            result = result * self._compute_phase(coil_images, self._stack_maps(slab))
        return self._crop_to_output(peak * result[:, 0])

    def create_messages(self) -> list[str]:
        notes, coil_count = list(self.scan.notes), self.scan.shape[1]
        if NO_SPACING_NOTE in notes:
            notes[notes.index(NO_SPACING_NOTE)] += ", unless --voxel-mm gives it"
        if self.scan.noise_covariance is not None:
            notes.append("the coils are whitened by the file's noise records")
        if coil_count > self.max_coil_count:
            notes.append(
                f"{coil_count} coils are compressed to {self.max_coil_count}; --coils changes that"
            )
        if self.is_aliased and self.options.sets is None:
            notes.append("the object is folded over, so two sets of maps are used")
        if self.accelerations and (acceleration := fmean(self.accelerations)) > 1.005:
            notes.append(
                f"zeros are taken as unsampled, which makes the acceleration {acceleration:.2f}"
            )
        if self.strongest_slice and not any(note.startswith(DC_OFFSET_PREFIX) for note in notes):
            notes += warn_of_dc_offset(self.strongest_slice[1])
        notes += self.spike_filter.create_messages() + self.residual_monitor.create_messages()
        return notes + [GUIDE_REORIENTED_NOTE] * bool(
            self.guide and GUIDE_REORIENTED_NOTE in self.guide.notes
        )

    @contextmanager
    def write_auxiliary_outputs(self, output: Path) -> Iterator[None]:
        """Write any maps and g-factor, which are kept only if `output` is written too."""
        options = self.options
        maps_path, g_factor_path = (
            path and Path(path) for path in (options.maps, options.g_factor)
        )
        auxiliary_outputs = ((maps_path, "--maps"), (g_factor_path, "--g-factor"))
        outputs = [
            Output(output),
            *(Output(path, flag) for path, flag in auxiliary_outputs if path),
        ]
        guard_outputs(outputs, (self.header.path, *self.header.files))
        if maps_path:
            check_complex_output(maps_path, " for --maps")
        if g_factor_path:
            check_output(g_factor_path, self.header)
        if options.complex:
            check_complex_output(output, " for --complex")
        with ExitStack() as stack:
            if maps_path:
                self._write_maps(stack.enter_context(stage_output(maps_path)))
            if g_factor_path:
                planes = (
                    self._crop_to_output(compute_g_factor(measurement)[0, 0])
                    for measurement in self._iterate_measurements("g-factor")
                )
                staged_path = stack.enter_context(stage_output(g_factor_path))
                write_scan(
                    staged_path,
                    self.header,
                    self._reslice(planes),
                    description="ddl-torch g-factor",
                )
            yield

    def _write_maps(self, path: Path) -> None:
        """Write sensitivity maps, such that coil images = sum over sets of maps * complex images.

        The complex images are those that `--complex` writes.
        """
        (slice_count, *size), coil_count = self.header.shape, self.scan.shape[1]
        set_count = max(
            measurement.operator.maps.shape[1]
            for measurement in self._iterate_measurements("counting sets")
        )

        def generate_maps() -> Iterator[np.ndarray]:
            for measurement in self._iterate_measurements("maps"):
                maps = normalise_sensitivity_maps(
                    measurement.coil_compression.apply_inverse(measurement.operator.maps[0])
                )
                maps = maps * self._compute_phase(maps).conj()
                maps = torch.cat([maps, maps.new_zeros(set_count - len(maps), *maps.shape[1:])])
                yield self._crop_to_output(maps if set_count > 1 else maps[0])

        write_kspace(
            path,
            (slice_count, *[set_count] * (set_count > 1), coil_count, *size),
            self._reslice(generate_maps()),
            volume_count=self.header.volumes,
            layout=cfl.choose_layout(self.header),
            sources=self.header.files,
        )

    def _reslice(self, results: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Put results, one for each input slice, on the grid of `header`."""
        return self.scan.reslice(results) if isinstance(self.scan, ArrayScan) else iter(results)

    def _iterate_measurements(self, label: str) -> Iterator[MriMeasurement]:
        for item in track_progress(self.read_slices(), label, self.scan.shape[0]):
            with prefix_errors_with_path(self.header.path):
                measurement, _ = self._create_measurement([item], calibrate=True)
            yield measurement

    def _create_measurement(
        self, slab: list[_Slice], *, calibrate: bool
    ) -> tuple[MriMeasurement, Tensor]:
        """Return the measurement of k-space divided by its peak, and that peak.

        The division prevents squared magnitudes from underflowing.
        """
        raw_slices, guides, _ = zip(*slab, strict=True)
        kspace, reference = (
            self._stack_on_device([raw_slice.kspace for raw_slice in raw_slices]),
            None,
        )
        peak = replace_zeros_with_one(torch.view_as_real(kspace).abs().max())
        if all(raw_slice.reference is not None for raw_slice in raw_slices):
            reference = (
                self._stack_on_device([raw_slice.reference for raw_slice in raw_slices]) / peak
            )
        measurement = MriMeasurement.from_kspace(
            kspace / peak,
            calibrate=calibrate,
            sets=self.options.sets,
            reference=reference,
            sensitivity_maps=self._stack_maps(slab),
            noise_sigma=None if self.noise_sigma is None else self.noise_sigma / float(peak),
            noise_covariance=self.scan.noise_covariance,
            max_coil_count=self.max_coil_count,
        )
        if self.guide:
            guide = crop_or_pad(apply_soft_tissue_window(torch.cat(guides)), kspace.shape[2:])
            measurement = replace(measurement, guide=guide.to(self.device))
        return measurement, peak

    def _stack_maps(self, slab: list[_Slice]) -> Tensor | None:
        maps = [item.maps for item in slab if item.maps is not None]
        return torch.stack(maps).to(self.device) if maps else None

    def _record_statistics(
        self, measurement: MriMeasurement, image: Tensor, kspace: np.ndarray, peak: float
    ) -> None:
        """Collect what the messages report. `measurement` and `image` are in units of `peak`."""
        if not measurement.scale.any():
            return
        self.accelerations.append(float(measurement.get_acquisition_parameters()["acceleration"]))
        self.is_aliased |= image.shape[1] > 1
        if self.strongest_slice is None or peak > self.strongest_slice[0]:
            self.strongest_slice = peak, kspace
        if self.calibrate:  # Without maps, an image does not predict the coils' samples.
            sample_counts = sum_per_item(measurement.operator.mask) * measurement.data.shape[1]
            self.residual_monitor.add_energies(
                residual=peak**2
                * float(compute_norm(measurement.compute_residual(image)).square().sum()),
                data=peak**2 * float(compute_norm(measurement.data).square().sum()),
                noise=peak**2 * float((measurement.noise.square() * sample_counts).sum()),
            )

    def _compute_phase(self, coil_images: Tensor, maps: Tensor | None = None) -> Tensor:
        """Return the phase relative to `maps`, or else that of the strongest virtual coil."""
        weights = self._virtual_coil if maps is None else maps
        return compute_unit_phasor((weights.conj() * coil_images).sum(-3, keepdim=True))

    @cached_property
    def _virtual_coil(self) -> Tensor:
        """(coils, 1, 1) weights for the whole file, so that slices and echoes agree in phase."""
        sides = [min(DEFAULT_ACS_SIZE, side) for side in self.scan.shape[2:]]
        centres = [
            crop_or_pad(torch.from_numpy(item.raw.kspace), sides) for item in self.read_slices()
        ]
        return compute_virtual_coils(torch.cat(centres, 1))[:, :1, None].to(self.device)

    def _stack_on_device(self, arrays: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(arrays)).to(self.device)

    def _crop_to_output(self, images: Tensor) -> np.ndarray:
        return crop_or_pad(images, self.scan.kept).cpu().numpy()
