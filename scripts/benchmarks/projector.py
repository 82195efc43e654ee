"""Projection plus adjoint against ASTRA's CPU projectors, which use one thread.

ASTRA's 'linear' kernel is Joseph's method, like ours. For a fan beam it has none, so those rows
compare with 'line_fanflat', whose weights differ, and have no target.
"""

from typing import Any, NamedTuple

import numpy as np
from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess
from numpy.typing import NDArray

Array = NDArray[Any]
Timing = tuple[float, Array, Array]

SOURCE_TO_AXIS, SOURCE_TO_DETECTOR, FAN_BIN = 2.2, 4.0, 1.8  # Two in image widths, one in pixels.


class Case(NamedTuple):
    fan: bool
    size: int
    views: int
    bins: int
    slices: int
    target: int | None = None

    def __str__(self) -> str:
        beam = "fan" if self.fan else "parallel"
        return f"{beam}, {self.slices} x {self.size}², {self.views} views, {self.bins} bins"

    def compute_angles(self) -> Array:
        return np.linspace(0, 2 * np.pi if self.fan else np.pi, self.views, endpoint=False)

    def create_images(self) -> Array:
        return np.random.default_rng(0).random((self.slices, self.size, self.size), np.float32)


CASES = [
    Case(False, 256, 60, 368, slices=1, target=4),
    Case(False, 256, 60, 368, slices=16, target=15),
    Case(False, 512, 180, 736, slices=1, target=4),
    Case(False, 512, 180, 736, slices=16, target=15),
    Case(True, 256, 60, 384, slices=1),
    Case(True, 256, 60, 384, slices=4),
    Case(True, 512, 180, 768, slices=1),
]


def run_ddl_torch(case: Case) -> Timing:
    import torch

    from ddl_torch.operators.geometry import FanBeam, ParallelBeam
    from ddl_torch.operators.projector import Projector

    grid = (case.size, case.size), case.compute_angles().tolist(), case.bins
    projector = Projector(
        FanBeam(
            *grid,
            detector_mm=FAN_BIN,
            source_to_axis_mm=SOURCE_TO_AXIS * case.size,
            source_to_detector_mm=SOURCE_TO_DETECTOR * case.size,
        )
        if case.fan
        else ParallelBeam(*grid)
    )
    images = torch.from_numpy(case.create_images())[:, None]
    seconds = measure_min_seconds(lambda: projector.adjoint(projector(images)))
    return seconds, projector(images)[:, 0].numpy(), projector.normal(images)[:, 0].numpy()


def run_astra(case: Case) -> Timing:
    import astra

    volume = astra.create_vol_geom(case.size, case.size)
    if case.fan:
        distances = SOURCE_TO_AXIS * case.size, (SOURCE_TO_DETECTOR - SOURCE_TO_AXIS) * case.size
        scan = astra.create_proj_geom(
            "fanflat", FAN_BIN, case.bins, case.compute_angles(), *distances
        )
    else:
        scan = astra.create_proj_geom("parallel", 1.0, case.bins, case.compute_angles())
    projector = astra.create_projector("line_fanflat" if case.fan else "linear", scan, volume)

    # Linked arrays and ready-made algorithms leave only the projections to be timed.
    images = case.create_images()
    sinograms = np.zeros((case.slices, case.views, case.bins), np.float32)
    results = np.zeros_like(images)
    algorithms = []
    for image, sinogram, result in zip(images, sinograms, results, strict=True):
        link = astra.data2d.link
        common_config = {
            "ProjectorId": projector,
            "ProjectionDataId": link("-sino", scan, sinogram),
        }
        forward = {"type": "FP", "VolumeDataId": link("-vol", volume, image)}
        adjoint = {"type": "BP", "ReconstructionDataId": link("-vol", volume, result)}
        algorithms += [astra.algorithm.create(common_config | step) for step in (forward, adjoint)]
    seconds = measure_min_seconds(
        lambda: [astra.algorithm.run(step) for step in algorithms], repeats=2
    )
    return seconds, sinograms, results


def compare_case(case: Case, threads: int) -> dict[str, object]:
    our_seconds, *our_outputs = run_in_subprocess(run_ddl_torch, case, threads=threads)
    peer_seconds, *peer_outputs = run_in_subprocess(run_astra, case, threads=threads)
    difference = max(
        float(np.linalg.norm(output - expected) / np.linalg.norm(expected))
        for output, expected in zip(our_outputs, peer_outputs, strict=True)
    )
    return {
        "case": case,
        "ours (s)": our_seconds,
        "ASTRA (s)": peer_seconds,
        "ratio": peer_seconds / our_seconds,
        "target": case.target or "",
        "relative difference": difference,
    }


if __name__ == "__main__":
    thread_count = parse_threads()
    print_table([compare_case(case, thread_count) for case in CASES])
