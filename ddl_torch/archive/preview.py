"""Estimates of the size and error of each quality setting, from a sample of slices."""

import csv
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

import numpy as np

from ddl_torch._utils.console import print_status
from ddl_torch.archive.codecs import slab
from ddl_torch.archive.dicom.derived_headers import LossyDerivation
from ddl_torch.archive.format.slabs import compute_slab_ranges
from ddl_torch.archive.images import SliceStack, find_stacks
from ddl_torch.archive.listing import Listing, list_source, require_outside_source
from ddl_torch.archive.plan import assess_lossy_eligibility
from ddl_torch.archive.quality import Quality, StackStatistics, measure_errors
from ddl_torch.archive.workers import get_thread_count, run_jobs
from ddl_torch.errors import InputError
from ddl_torch.io import write_atomically
from ddl_torch.io.files.opening import AnyPath

_DEFAULT_QUALITIES = [
    Quality(max_error=2),
    Quality(max_error=5),
    Quality(psnr=50),
    Quality(psnr=40),
]


@dataclass(frozen=True)
class TrialOutcome:
    """One row of trial.csv. Sizes and times are extrapolated to the scan; errors are the sample's.

    Attributes:
        choice: The quality setting, such as "psnr 40".
        bytes: The size of the encoded slices.
        ratio: The uncompressed pixel size divided by `bytes`.
        psnr: PSNR over all sampled slices, in dB.
        lowest_psnr: The minimum PSNR of any sampled slice, in dB.
        rmse: Root mean squared error, in rescaled values.
        worst_error: The maximum absolute error, in rescaled values.
        pack_seconds: The time to encode and verify.
        unpack_seconds: The time to decode.
    """

    choice: str
    bytes: int
    ratio: float
    psnr: float
    lowest_psnr: float
    rmse: float
    worst_error: float
    pack_seconds: float
    unpack_seconds: float


@dataclass(frozen=True)
class TrialResult:
    """The result of `trial`.

    Attributes:
        scan: The label of the scan that was sampled.
        shape: Its (slices, rows, columns).
        sampled_slice_count: The number of slices that were encoded.
        outcomes: One per quality setting, starting with lossless.
        figure_path: The path of errors.png.
    """

    scan: str
    shape: tuple[int, int, int]
    sampled_slice_count: int
    outcomes: list[TrialOutcome]
    figure_path: Path


@dataclass(frozen=True)
class _SliceSample:
    stack: SliceStack
    statistics: StackStatistics
    runs: list[tuple[slice, np.ndarray]]

    @property
    def slice_indices(self) -> list[int]:
        return [
            index
            for plane_range, _ in self.runs
            for index in range(plane_range.start, plane_range.stop)
        ]


def trial(
    source: AnyPath,
    output: AnyPath,
    *,
    max_error: Sequence[int] = (),
    psnr: Sequence[float] = (),
    scale: Sequence[float] = (),
    slices: int = 18,
) -> TrialResult:
    """Compare quality settings on a sample of the largest scan in a directory.

    Lossless coding is always included, and a default set of lossy settings if none is given. Each
    `scale` is followed by the `psnr` setting of equal quality.

    Args:
        source: A directory or one file.
        output: The directory for trial.csv and errors.png.
        max_error: Error bounds to evaluate, in grey levels.
        psnr: PSNR targets to evaluate, in dB.
        scale: Downscaling factors to evaluate.
        slices: The number of slices to sample.

    Returns:
        The estimated size, time and errors of each setting.

    Raises:
        InputError: If an argument is invalid, or no scan can be encoded with loss.
    """
    from ddl_torch.archive.preview_figure import draw_errors  # imports matplotlib

    source, output = Path(source), Path(output)
    requested_values = {"max_error": max_error, "psnr": psnr, "scale": scale}
    qualities = [
        Quality(**{name: value})  # type: ignore[arg-type]
        for name, values in requested_values.items()
        for value in values
    ]
    qualities = [Quality(), *(qualities or [*_DEFAULT_QUALITIES, Quality(scale=2)])]
    if slices < 1:
        raise InputError(f"--slices must be at least 1, got {slices}.")
    listing = list_source(source)
    require_outside_source([output / "trial.csv", output / "errors.png"], listing)
    with (
        write_atomically(output / "trial.csv", listing.paths) as table_path,
        write_atomically(output / "errors.png", listing.paths) as figure_path,
    ):
        table_path.touch()  # fail early if the directory is not writable
        sample = _sample_slices(*_find_largest_stack(listing), slices)
        outcomes, preview_planes = zip(*_evaluate_qualities(sample, qualities), strict=True)
        with table_path.open("w", newline="") as file:
            rows = [vars(outcome).values() for outcome in outcomes]
            csv.writer(file).writerows([[column.name for column in fields(TrialOutcome)], *rows])
        draw_errors(figure_path, [outcome.choice for outcome in outcomes], preview_planes)
    stack = sample.stack
    return TrialResult(
        stack.label, stack.shape, len(sample.slice_indices), [*outcomes], output / "errors.png"
    )


def _find_largest_stack(listing: Listing) -> tuple[SliceStack, StackStatistics]:
    reason = "it needs greyscale DICOM or integer-valued NIfTI, outside any zip"
    for stack in sorted(find_stacks(listing.files), key=lambda s: -s.pixel_bytes):
        statistics = assess_lossy_eligibility(stack, LossyDerivation(Quality(max_error=1)))
        if isinstance(statistics, StackStatistics) and statistics.peak:
            return stack, statistics
        reason = f"it holds only {statistics if isinstance(statistics, str) else 'blank slices'}"
    raise InputError(f"{listing.source} has no scan to try: {reason}.")


def _sample_slices(
    stack: SliceStack, statistics: StackStatistics, sample_size: int
) -> _SliceSample:
    """Select runs of adjacent slices, evenly spaced between the first and last non-empty slice."""
    first, last = np.flatnonzero(statistics.voxel_counts)[[0, -1]]
    plane_count, plane_area = last + 1 - first, math.prod(stack.shape[1:])
    plane_ranges = compute_slab_ranges(min(sample_size, plane_count), plane_area)
    if len(plane_ranges) == 1 and 18 <= sample_size < plane_count:
        plane_ranges = [slice(0, sample_size // 2), slice(sample_size // 2, sample_size)]
    gap = max(0, plane_count - sample_size) // (len(plane_ranges) + 1)
    shifts = [first + gap * index for index in range(1, len(plane_ranges) + 1)]
    plane_ranges = [
        slice(plane_range.start + n, plane_range.stop + n)
        for plane_range, n in zip(plane_ranges, shifts, strict=True)
    ]
    selected_indices = {
        index
        for plane_range in plane_ranges
        for index in range(plane_range.start, plane_range.stop)
    }
    planes = {
        n: plane for n, plane in enumerate(stack.read_planes(raw=False)) if n in selected_indices
    }
    runs = [
        (plane_range, np.stack([planes.pop(n) for n in range(plane_range.start, plane_range.stop)]))
        for plane_range in plane_ranges
    ]
    return _SliceSample(stack, statistics, runs)


def _evaluate_qualities(
    sample: _SliceSample, qualities: list[Quality]
) -> Iterator[tuple[TrialOutcome, np.ndarray]]:
    for quality in qualities:
        outcome, plane = _evaluate_quality(sample, quality)
        yield outcome, plane
        if quality.scale and 10 <= outcome.psnr <= 119:
            yield _evaluate_quality(sample, Quality(psnr=math.ceil(10 * outcome.psnr) / 10))


def _evaluate_quality(sample: _SliceSample, quality: Quality) -> tuple[TrialOutcome, np.ndarray]:
    """Return the outcome, and the decoded slice with the least padding, in rescaled values."""
    print_status(f"trying {quality}")
    statistics, upscale = sample.statistics, None
    if quality.scale:
        from ddl_torch.archive.codecs import downscaling  # imports torch

        upscale = downscaling.build_upscaler(*downscaling.serialise_shipped_model())

    def time_round_trip(
        plane_range: slice, values: np.ndarray
    ) -> tuple[int, np.ndarray, float, float]:
        start = time.perf_counter()
        data = slab.encode_slab(values, statistics.compute_error_bound(quality, plane_range))
        decode_start = time.perf_counter()
        restored = slab.decode_slab(data, values.shape, upscale)
        end = time.perf_counter()
        return len(data), restored, end - start, end - decode_start

    # Compile the kernels before the timed runs.
    first_range, values = sample.runs[0]
    warm_up_values = values[:1, values.shape[1] // 2 :][:, :16]
    time_round_trip(slice(first_range.start, first_range.start + 1), warm_up_values)
    jobs = (partial(time_round_trip, *run) for run in sample.runs)
    sizes, slabs, pack_seconds, unpack_seconds = zip(*run_jobs(jobs), strict=True)
    restored = [plane for planes in slabs for plane in planes]
    originals = (plane for _, planes in sample.runs for plane in planes)
    pairs = zip(sample.slice_indices, zip(originals, restored, strict=True), strict=True)
    errors = measure_errors(str(quality), statistics, pairs)

    voxel_counts = statistics.voxel_counts[sample.slice_indices]
    extrapolation_factor = float(statistics.voxel_counts.sum() / max(voxel_counts.sum(), 1))
    plane_count, rows, columns = sample.stack.shape
    worker_count = min(get_thread_count(), len(compute_slab_ranges(plane_count, rows * columns)))
    estimated_bytes = round(extrapolation_factor * sum(sizes))
    outcome = TrialOutcome(
        str(quality).removeprefix("--"),
        estimated_bytes,
        sample.stack.pixel_bytes / estimated_bytes,
        errors.psnr,
        errors.lowest_psnr,
        errors.rmse,
        errors.worst_error,
        extrapolation_factor * sum(pack_seconds) / worker_count,
        extrapolation_factor * sum(unpack_seconds) / worker_count,
    )
    preview_index = int(voxel_counts.argmax())
    return outcome, restored[preview_index] * statistics.slopes[sample.slice_indices[preview_index]]
