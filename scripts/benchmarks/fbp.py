"""End-to-end filtered back-projection against ASTRA's CPU version, which uses one thread.

Both reconstruct the closed-form sinogram of some discs with the plain ramp. The error is the RMSE
against the discs, relative to their root mean square. ASTRA's time leaves out its set-up.
"""

from typing import Any, NamedTuple

import numpy as np
from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess
from numpy.typing import NDArray

Array = NDArray[Any]
Timing = tuple[float, Array]

# x, y and radius in image widths, and attenuation.
DISCS = [(0, 0, 0.45, 1.0), (0.15, 0.1, 0.12, 0.5), (-0.2, -0.05, 0.07, -0.6), (0, -0.3, 0.02, 1.0)]


class Case(NamedTuple):
    size: int
    views: int
    bins: int
    slices: int
    target: int

    def __str__(self) -> str:
        return f"{self.slices} x {self.size}², {self.views} views, {self.bins} bins"

    def compute_angles(self) -> Array:
        return np.linspace(0, np.pi, self.views, endpoint=False)

    def stack_slices(self, image: Array) -> Array:
        return (np.linspace(1, 2, self.slices)[:, None, None] * image).astype(np.float32)

    def compute_sinograms(self) -> Array:
        angles = self.compute_angles()[:, None]
        bins = (np.arange(self.bins) - (self.bins - 1) / 2) / self.size
        total = np.zeros((self.views, self.bins))
        for x, y, radius, value in DISCS:
            ray_offset = bins - x * np.cos(angles) - y * np.sin(angles)
            total += 2 * value * self.size * np.sqrt((radius**2 - ray_offset**2).clip(0))
        return self.stack_slices(total)

    def compute_relative_error(self, images: Array) -> float:
        row_offset, column_offset = (np.indices((self.size,) * 2) - (self.size - 1) / 2) / self.size
        truth = self.stack_slices(
            sum(v * (np.hypot(column_offset - x, row_offset + y) < r) for x, y, r, v in DISCS)
        )
        return float(np.linalg.norm(images - truth) / np.linalg.norm(truth))


CASES = [
    Case(512, 180, 736, slices=1, target=3),
    Case(512, 720, 736, slices=1, target=3),
    Case(512, 180, 736, slices=16, target=10),
    Case(512, 720, 736, slices=16, target=10),
    Case(256, 60, 368, slices=1, target=3),
    Case(300, 250, 425, slices=21, target=10),
]


def run_ddl_torch(case: Case) -> Timing:
    import torch

    from ddl_torch.operators import ParallelBeam
    from ddl_torch.tasks.fbp import filtered_back_projection

    geometry = ParallelBeam((case.size, case.size), case.compute_angles().tolist(), case.bins)
    sinograms = torch.from_numpy(case.compute_sinograms())[:, None]
    seconds = measure_min_seconds(lambda: filtered_back_projection(sinograms, geometry), repeats=3)
    return seconds, filtered_back_projection(sinograms, geometry)[:, 0].numpy()


def run_astra(case: Case) -> Timing:
    import astra

    volume = astra.create_vol_geom(case.size, case.size)
    scan = astra.create_proj_geom("parallel", 1.0, case.bins, case.compute_angles())
    common_config = {"type": "FBP", "ProjectorId": astra.create_projector("linear", scan, volume)}
    images, sinograms = (
        np.zeros((case.slices, case.size, case.size), np.float32),
        case.compute_sinograms(),
    )
    algorithms = []
    for image, sinogram in zip(images, sinograms, strict=True):
        data = {
            "ProjectionDataId": astra.data2d.link("-sino", scan, sinogram),
            "ReconstructionDataId": astra.data2d.link("-vol", volume, image),
        }
        algorithms.append(astra.algorithm.create(common_config | data))
    repeats = 3 if case.slices == 1 else 1
    return measure_min_seconds(
        lambda: [astra.algorithm.run(run) for run in algorithms], repeats
    ), images


def compare_case(case: Case, threads: int) -> dict[str, object]:
    our_seconds, our_images = run_in_subprocess(run_ddl_torch, case, threads=threads)
    peer_seconds, peer_images = run_in_subprocess(run_astra, case, threads=threads)
    return {
        "case": case,
        "ours (s)": our_seconds,
        "ASTRA (s)": peer_seconds,
        "ratio": peer_seconds / our_seconds,
        "target": case.target,
        "our error": case.compute_relative_error(our_images),
        "ASTRA's error": case.compute_relative_error(peer_images),
    }


if __name__ == "__main__":
    thread_count = parse_threads()
    print_table([compare_case(case, thread_count) for case in CASES])
