"""End-to-end SART reconstructions against ASTRA's on the CPU, at equal error.

Both get the same noisy parallel scan, traced on a finer grid, and clip at zero. ASTRA gets
Joseph's kernel and our order of views. The error to reach is 2% above ASTRA's lowest, and each side
takes the relaxation that reaches it in the fewest passes. Our time runs from the bare sinogram to
the image.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess
from numpy.typing import NDArray

Array = NDArray[Any]

RELAXATIONS, MAX_PASS_COUNT, ERROR_MARGIN = (0.3, 0.6, 1.0, 1.4), 15, 1.02
# Size, views, slices, target.
CASES = [(256, 40, 1, 3), (256, 40, 16, 10), (512, 90, 1, 3), (512, 90, 8, 10)]


class Scan(NamedTuple):
    truth: Array
    sinograms: Array
    angles: Array
    order: list[int]


class BenchmarkResult(NamedTuple):
    seconds: float
    passes: int
    error: float
    target_error: float


def simulate_scan(size: int, views: int, slices: int) -> Scan:
    import torch

    from ddl_torch.data.phantoms import generate_phantom
    from ddl_torch.solvers.ray_subsets import compute_view_order
    from ddl_torch.tasks import FewViewCt, Seed

    task = FewViewCt(size=size, views=views, beam="parallel")
    images = torch.from_numpy(
        np.concatenate([generate_phantom(seed) for seed in range(3)])[:slices, None]
    )
    seeds = [Seed(str(index)) for index in range(slices)]
    scan, truth = task.simulate(task.prepare_images(images), torch.full((slices,), 280.0), seeds)
    order = compute_view_order(task.create_geometry())
    return Scan(
        truth[:, 0].numpy(), scan.data[:, 0].numpy(), np.array(task.compute_angles()), order
    )


def compute_rmse(images: Array, truth: Array) -> float:
    return float(np.sqrt(np.mean((images - truth) ** 2)))


def tune_and_time(
    scan: Scan,
    generate_iterates: Callable[[float], Iterator[Array]],
    reconstruct: Callable[[float, int], Array],
    target_error: float | None,
) -> BenchmarkResult:
    """Choose the settings on the first slice's iterates, then time all slices."""
    trials = [
        (passes, compute_rmse(image, scan.truth[0]), relaxation)
        for relaxation in RELAXATIONS
        for passes, image in enumerate(islice(generate_iterates(relaxation), MAX_PASS_COUNT), 1)
    ]
    target_error = target_error or ERROR_MARGIN * min(trial[1] for trial in trials)
    passes, _, relaxation = min(trial for trial in trials if trial[1] <= target_error)
    seconds = measure_min_seconds(lambda: reconstruct(relaxation, passes), repeats=3)
    return BenchmarkResult(
        seconds, passes, compute_rmse(reconstruct(relaxation, passes), scan.truth), target_error
    )


def run_ddl_torch(scan: Scan, target_error: float) -> BenchmarkResult:
    import torch

    from ddl_torch.methods import build_method
    from ddl_torch.operators import ParallelBeam
    from ddl_torch.tasks import CtMeasurement

    def reconstruct(relaxation: float, passes: int, slices: int | None = None) -> Array:
        geometry = ParallelBeam(scan.truth.shape[1:], scan.angles, scan.sinograms.shape[2])
        sinograms = torch.from_numpy(scan.sinograms[:slices, None])
        method = build_method("sart", settings={"relaxation": relaxation, "steps": passes})
        return method(CtMeasurement.from_sinogram(sinograms, geometry, 0.5))[:, 0].numpy()

    def generate_iterates(relaxation: float) -> Iterator[Array]:
        return (reconstruct(relaxation, passes + 1, 1) for passes in range(MAX_PASS_COUNT))

    return tune_and_time(scan, generate_iterates, reconstruct, target_error)


def run_astra(scan: Scan) -> BenchmarkResult:
    import astra

    volume = astra.create_vol_geom(*scan.truth.shape[1:])
    beam = astra.create_proj_geom("parallel", 1.0, scan.sinograms.shape[2], scan.angles)
    projector = astra.create_projector("linear", beam, volume)
    order = {"ProjectionOrder": "custom", "ProjectionOrderList": scan.order}

    def generate_iterates(relaxation: float, index: int = 0, passes: int = 1) -> Iterator[Array]:
        image = np.zeros_like(scan.truth[index])
        algorithm = astra.algorithm.create(
            {
                "type": "SART",
                "ProjectorId": projector,
                "ProjectionDataId": astra.data2d.link("-sino", beam, scan.sinograms[index]),
                "ReconstructionDataId": astra.data2d.link("-vol", volume, image),
                "option": {"MinConstraint": 0, "Relaxation": relaxation, **order},
            }
        )
        while True:
            astra.algorithm.run(algorithm, passes * len(scan.angles))
            yield image

    def reconstruct(relaxation: float, passes: int) -> Array:
        return np.stack(
            [next(generate_iterates(relaxation, i, passes)) for i in range(len(scan.truth))]
        )

    return tune_and_time(scan, generate_iterates, reconstruct, None)


def compare_case(
    size: int, views: int, slices: int, target: int, threads: int
) -> dict[str, object]:
    scan = run_in_subprocess(simulate_scan, size, views, slices)
    peer_result = run_in_subprocess(run_astra, scan, threads=threads)
    our_result = run_in_subprocess(run_ddl_torch, scan, peer_result.target_error, threads=threads)
    return {
        "case": f"{slices} x {size}², {views} views",
        "ours (s)": our_result.seconds,
        "ASTRA (s)": peer_result.seconds,
        "ratio": peer_result.seconds / our_result.seconds,
        "target": target,
        "passes": f"{our_result.passes}, {peer_result.passes}",
        "RMSE": f"{our_result.error:.5f}, {peer_result.error:.5f}",
    }


if __name__ == "__main__":
    thread_count = parse_threads()
    print_table([compare_case(*case, thread_count) for case in CASES])
