"""Sizes and times of `ddl archive` beside JPEG-LS, JPEG 2000 and xz, on the real volumes.

    python scripts/benchmarks/archive.py [exact] [psnr] [scale] [time] [large]

The peers code each slice that is not empty. Needs `xz`, `tar` and DDL_DATA.
"""

import gzip
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from statistics import mean

import imagecodecs
import nibabel
import numpy as np
from PIL import Image
from scipy import ndimage

from ddl_torch.archive import pack
from ddl_torch.archive.images import SliceStack, find_stacks
from ddl_torch.archive.listing import list_source
from ddl_torch.archive.packing import PackResult
from ddl_torch.archive.quality import Quality, compute_stack_statistics
from ddl_torch.archive.workers import run_jobs

VOLUMES = (
    "cbct/catphan_dicom.zip",
    "cbct/pancreas_001_cb07_dicom.zip",
    "cbct/pancreas_001_cb02.nii.gz",
    "ct/head/cranium.nii.gz",
    "ct/volumes/4dlung_113.nii.gz",
    "ct/volumes/cmb_01068.nii.gz",
    "ct/volumes/nsclc_r01_001.nii.gz",
)
Row = dict[str, float]


def extract_volume(volume: str, scratch: Path) -> Path:
    source = Path(os.environ["DDL_DATA"], volume)
    directory = scratch / source.name.partition(".")[0]
    directory.mkdir()
    if source.suffix == ".zip":
        with zipfile.ZipFile(source) as archive:
            archive.extractall(directory)
    else:
        (directory / source.stem).write_bytes(gzip.decompress(source.read_bytes()))
    return directory


def find_largest_stack(directory: Path) -> SliceStack:
    return max(find_stacks(list_source(directory).files), key=lambda stack: stack.pixel_bytes)


def iterate_nonempty_slices(stack: SliceStack) -> Iterator[tuple[int, np.ndarray]]:
    for index, plane in enumerate(stack.read_planes(raw=False)):
        if plane.min() < plane.max():
            yield index, (plane.astype(np.int32) - plane.min()).astype(np.uint16)


def pack_temporarily(directory: Path, **quality: float) -> PackResult:
    with tempfile.TemporaryDirectory() as scratch:
        return pack(directory, Path(scratch, "a.ddla"), **quality)


def measure_xz_bytes(directory: Path) -> int:
    command = ["tar", "-c", "-I", "xz -6 -T1", "-C", directory, "."]
    return len(subprocess.run(command, check=True, capture_output=True).stdout)


def measure_jpeg_ls_bytes(plane: np.ndarray, max_error: int) -> int:
    return len(imagecodecs.jpegls_encode(plane, max_error, out=4 * plane.size + 4096))


def measure_jpeg_2000_bytes(plane: np.ndarray, max_squared_error: float) -> int:
    """Return the size of the shortest stream found whose squared error is within the limit."""
    sizes, target = [], 10 * np.log10(65535**2 * plane.size / max_squared_error)
    while len(sizes) < 3:
        options = {"quality_mode": "dB", "quality_layers": [target], "irreversible": True}
        Image.fromarray(plane).save(stream := BytesIO(), "JPEG2000", no_jp2=True, **options)
        errors = imagecodecs.jpeg2k_decode(stream.getvalue()).astype(float) - plane
        excess_db = 10 * np.log10(max(np.sum(errors**2), 1) / max_squared_error)
        if excess_db <= 0:
            sizes.append(stream.tell())
        if -0.03 < excess_db <= 0:
            break
        target += excess_db + 0.015
    return min(sizes)


def benchmark_exact(directory: Path) -> Row:
    planes = [plane for _, plane in iterate_nonempty_slices(find_largest_stack(directory))]
    lossless, bounded = pack_temporarily(directory), pack_temporarily(directory, max_error=5)
    return {
        "lossless ratio": lossless.source_bytes / lossless.archive_bytes,
        "pixels / JPEG-LS": lossless.pixel_bytes
        / sum(measure_jpeg_ls_bytes(plane, 0) for plane in planes),
        "archive / xz": lossless.archive_bytes / measure_xz_bytes(directory),
        "max-error 5 ratio": bounded.source_bytes / bounded.archive_bytes,
        "archive / JPEG-LS at 5": bounded.archive_bytes
        / sum(measure_jpeg_ls_bytes(p, 5) for p in planes),
    }


def benchmark_psnr(directory: Path) -> Row:
    row, statistics = {}, compute_stack_statistics(stack := find_largest_stack(directory))
    for decibels in (40, 50):
        budgets = statistics.compute_error_bound(Quality(psnr=decibels), slice(None)).budgets
        jobs = (
            partial(measure_jpeg_2000_bytes, plane, budgets[n])
            for n, plane in iterate_nonempty_slices(stack)
        )
        peer, ours = sum(run_jobs(jobs)), pack_temporarily(directory, psnr=decibels)
        row[f"{decibels} dB ratio"] = ours.source_bytes / ours.archive_bytes
        row[f"JPEG 2000 / pixels at {decibels}"] = peer / ours.pixel_bytes
        row[f"worst error at {decibels}"] = ours.errors[0].worst_error
    return row


def benchmark_scale(directory: Path) -> Row:
    downscaled = pack_temporarily(directory, scale=2)
    (errors,) = downscaled.errors
    same_psnr = pack_temporarily(directory, psnr=errors.psnr)
    return {
        "scale 2 ratio": downscaled.source_bytes / downscaled.archive_bytes,
        "dB": errors.psnr,
        "worst error": errors.worst_error,
        "psnr / scale, archive": same_psnr.archive_bytes / downscaled.archive_bytes,
        "psnr / scale, pixels": same_psnr.pixel_bytes / downscaled.pixel_bytes,
    }


def run_archive_command(*arguments: object) -> tuple[float, float]:
    """Run `ddl archive`, and return its wall seconds and peak gigabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(["ddl", "archive", *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status:
        raise SystemExit(status)
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def measure_round_trip(directory: Path, *flags: object) -> Row:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "a.ddla")
        packing = run_archive_command("pack", directory, "-o", file, *flags)
        unpacking = run_archive_command("unpack", file, "-o", Path(scratch, "out"))
    names = "pack s", "pack GB", "unpack s", "unpack GB"
    label = " ".join(map(str, flags))
    return {f"{label} {n}": v for n, v in zip(names, (*packing, *unpacking), strict=True)}


def benchmark_time(directory: Path) -> Row:
    start = time.perf_counter()
    measure_xz_bytes(directory)
    return {"xz -6 s": time.perf_counter() - start} | measure_round_trip(directory)


def write_large_scan(directory: Path, side: int = 600) -> Path:
    """Upscale the phantom CBCT to a cube, with independent noise in each slice."""
    planes = [plane for _, plane in iterate_nonempty_slices(find_largest_stack(directory))]
    volume, generator = np.empty((side,) * 3, np.int16), np.random.default_rng(0)
    for index, position in enumerate(np.linspace(0, len(planes) - 1, side)):
        plane = planes[round(position)]
        enlarged = ndimage.zoom(plane.astype(np.float32), side / len(plane), order=1)
        volume[index] = enlarged + generator.normal(0, 10, enlarged.shape)
    (large := directory.with_name("large")).mkdir()
    nibabel.save(nibabel.Nifti1Image(volume.T, np.eye(4)), large / "cube.nii")
    return large


def benchmark_large(directory: Path) -> Row:
    return measure_round_trip(directory) | measure_round_trip(directory, "--scale", 2)


def print_benchmark_table(benchmark: Callable[[Path], Row], directories: list[Path]) -> None:
    rows = []
    for directory in directories:
        rows.append(row := benchmark(directory))
        if len(rows) == 1:
            print("\n| volume |", " | ".join(row), "|\n|" + "---|" * (len(row) + 1))
        print(
            f"| {directory.name} |", " | ".join(f"{v:.3g}" for v in row.values()), "|", flush=True
        )
    print("| mean |", " | ".join(f"{mean(row[key] for row in rows):.3g}" for key in rows[0]), "|")


def main(parts: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        directories = [extract_volume(volume, Path(scratch)) for volume in VOLUMES]
        benchmarks = {
            "exact": benchmark_exact,
            "psnr": benchmark_psnr,
            "scale": benchmark_scale,
            "time": benchmark_time,
            "large": benchmark_large,
        }
        for part in parts or benchmarks:
            print_benchmark_table(
                benchmarks[part],
                [write_large_scan(directories[0])] if part == "large" else directories,
            )


if __name__ == "__main__":
    main(sys.argv[1:])
