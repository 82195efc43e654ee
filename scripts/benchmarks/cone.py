"""Cone-beam projection, its adjoint and FDK against RTK on the CPU, and FDK's peak memory.

Both project a volume of balls by Joseph's method, and reconstruct their closed-form projections
with the plain ramp. Errors are RMSEs against the closed form, relative to its root mean square.
"""

import resource
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess
from numpy.typing import NDArray

Array = NDArray[Any]
Timings = dict[str, tuple[float, Array]]

# x, y, z and radius in volume widths, and attenuation.
BALLS = [(0, 0, 0, 0.4, 1.0), (0.15, 0.1, 0.12, 0.1, 0.5), (-0.2, -0.05, -0.1, 0.07, -0.6)]
TARGETS = {"projection": 3, "adjoint": "", "FDK": 3}


def create_centred_coordinates(count: int) -> Array:
    return np.arange(count) - (count - 1) / 2


class Case(NamedTuple):
    """Voxels are 1 mm wide. The detector is square, and twice as far as the axis."""

    size: int
    views: int
    bins: int
    bin_mm: float
    to_axis_mm: float

    def __str__(self) -> str:
        return f"{self.size}³, {self.views} views of {self.bins}²"

    def compute_angles(self) -> Array:
        return np.linspace(0, 2 * np.pi, self.views, endpoint=False)

    def create_volume(self) -> Array:
        z, row, x = np.ix_(*[create_centred_coordinates(self.size) / self.size] * 3)
        ball_images = (
            value * ((x - a) ** 2 + (row + b) ** 2 + (z - c) ** 2 < radius**2)
            for a, b, c, radius, value in BALLS
        )
        return np.asarray(sum(ball_images), np.float32)

    def compute_projections(self) -> Array:
        detector_v, detector_u = np.ix_(*[create_centred_coordinates(self.bins) * self.bin_mm] * 2)
        depth = 2 * self.to_axis_mm
        length = np.sqrt(detector_u**2 + detector_v**2 + depth**2)
        data = np.zeros((self.views, self.bins, self.bins), np.float32)
        for view, angle in zip(data, self.compute_angles(), strict=True):
            for *ball, value in BALLS:
                x, y, z, radius = self.size * np.array(ball)
                lateral_offset = x * np.cos(angle) + y * np.sin(angle)
                ball_depth = self.to_axis_mm + y * np.cos(angle) - x * np.sin(angle)
                ray_position = (
                    lateral_offset * detector_u + z * detector_v + ball_depth * depth
                ) / length
                squared_distance = lateral_offset**2 + z**2 + ball_depth**2 - ray_position**2
                view += 2 * value * np.sqrt((radius**2 - squared_distance).clip(0))
        return data

    def create_geometry(self) -> Any:
        from ddl_torch.operators import ConeBeam

        return ConeBeam(
            (self.size, self.size),
            self.compute_angles().tolist(),
            self.bins,
            detector_mm=self.bin_mm,
            source_to_axis_mm=self.to_axis_mm,
            source_to_detector_mm=2 * self.to_axis_mm,
            slices=self.size,
            detector_rows=self.bins,
            row_mm=self.bin_mm,
        )


CASES = [Case(128, 90, 192, 2.0, 300), Case(200, 50, 270, 1.7, 700)]
LARGE_CASE = Case(512, 360, 768, 2.0, 1200)


def time_runs(runs: dict[str, Callable[[], Array]], repeats: int) -> Timings:
    results: dict[str, Array] = {}
    seconds = {
        name: measure_min_seconds(lambda n=name: results.update({n: runs[n]()}), repeats)
        for name in runs
    }
    return {name: (seconds[name], results[name]) for name in runs}


def run_ddl_torch(case: Case) -> Timings:
    import torch

    from ddl_torch.operators import Projector
    from ddl_torch.tasks.fbp import filtered_back_projection

    projector = Projector(case.create_geometry())
    volume, data = (
        torch.from_numpy(a)[None, None] for a in (case.create_volume(), case.compute_projections())
    )
    runs = {
        "projection": lambda: projector(volume)[0, 0].numpy(),
        "adjoint": lambda: projector.adjoint(data)[0, 0].numpy(),
        "FDK": lambda: filtered_back_projection(data, projector.geometry)[0, 0].numpy(),
    }
    return time_runs(runs, repeats=5)


def run_rtk(case: Case) -> Timings:
    import itk
    from itk import RTK

    def create_itk_image(array: Array, spacing_mm: float) -> Any:
        result = itk.image_from_array(np.ascontiguousarray(array))
        result.SetSpacing([spacing_mm] * 3)
        result.SetOrigin(
            [create_centred_coordinates(count)[0] * spacing_mm for count in array.shape[::-1]]
        )
        return result

    orbit = RTK.ThreeDCircularProjectionGeometry.New()
    for angle in np.degrees(case.compute_angles()):
        orbit.AddProjection(case.to_axis_mm, 2 * case.to_axis_mm, angle)
    image_type = itk.Image[itk.F, 3]

    def run_filter(filter_class: Any, like: Any, source: Any) -> Array:
        itk_filter, empty = (
            filter_class.New(),
            itk.image_from_array(np.zeros(like.shape, np.float32)),
        )
        empty.CopyInformation(like)
        itk_filter.SetInput(0, empty)
        itk_filter.SetInput(1, source)
        itk_filter.SetGeometry(orbit)
        itk_filter.Update()
        return itk.array_from_image(itk_filter.GetOutput())

    # RTK turns about its middle axis, so its volumes are (rows, slices, columns).
    volume, data = (
        create_itk_image(case.create_volume().swapaxes(0, 1), 1),
        create_itk_image(case.compute_projections(), case.bin_mm),
    )
    forward = RTK.JosephForwardProjectionImageFilter[image_type, image_type]
    backward = RTK.JosephBackProjectionImageFilter[image_type, image_type]
    fdk = RTK.FDKConeBeamReconstructionFilter[image_type, image_type, itk.F]
    runs = {
        "projection": lambda: run_filter(forward, data, volume),
        "adjoint": lambda: run_filter(backward, volume, data).swapaxes(0, 1),
        "FDK": lambda: run_filter(fdk, volume, data).swapaxes(0, 1),
    }
    return time_runs(runs, repeats=2)


def compute_relative_error(actual: Array, expected: Array) -> float:
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def compare_case(case: Case, threads: int) -> list[dict[str, object]]:
    our_runs, peer_runs = (
        run_in_subprocess(implementation, case, threads=threads)
        for implementation in (run_ddl_torch, run_rtk)
    )
    truths = {"projection": case.compute_projections(), "FDK": case.create_volume()}
    rows = []
    for name, target in TARGETS.items():
        (our_seconds, our_result), (peer_seconds, peer_result) = our_runs[name], peer_runs[name]
        row = {
            "case": case,
            "work": name,
            "ours (s)": our_seconds,
            "RTK (s)": peer_seconds,
            "ratio": peer_seconds / our_seconds,
            "target": target,
            "relative difference": compute_relative_error(our_result, peer_result),
        }
        if name in truths:
            row["our error"] = compute_relative_error(our_result, truths[name])
            row["RTK's error"] = compute_relative_error(peer_result, truths[name])
        rows.append(row)
    return rows


def measure_large_fdk(case: Case) -> dict[str, object]:
    import torch

    from ddl_torch.tasks.fbp import filtered_back_projection

    data = torch.from_numpy(case.compute_projections())[None, None]
    start = time.process_time()
    volume = filtered_back_projection(data, case.create_geometry())[0, 0].numpy()
    seconds, peak_kib = (
        time.process_time() - start,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    return {
        "case": case,
        "FDK (CPU s)": seconds,
        "peak memory with input (GB)": peak_kib * 1024 / 1e9,
        "target (GB)": 4,
        "error": compute_relative_error(volume, case.create_volume()),
    }


if __name__ == "__main__":
    thread_count = parse_threads()
    print_table([row for case in CASES for row in compare_case(case, thread_count)])
    print()
    print_table([run_in_subprocess(measure_large_fdk, LARGE_CASE, threads=thread_count)])
