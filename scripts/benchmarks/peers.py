"""The methods that have a peer, on the inputs of `everything.py`, by CPU time on one thread.

Each solver gets its best weight, and then the fewest steps that come within 0.1 dB of the lower of
the two best scores. MRI solvers use their own maps, which are not timed. BART's times include its
start and its files. Needs `bart`.
"""

import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from harness import THREAD_VARIABLES, measure_min_seconds, print_table

os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))

import astra
import numpy as np
import torch
from mri_protocol import Bart, compute_scaled_psnr, get_child_cpu_seconds, search_best_weight
from PIL import Image
from skimage.restoration import denoise_tv_chambolle
from torch import Tensor
from untuned import SCALES, simulate_example

import ddl_torch
from ddl_torch.errors import InputError
from ddl_torch.methods import Method
from ddl_torch.tasks import Measurement

STEP_COUNTS = 1, 2, 3, 5, 7, 10, 14, 20, 30, 45


class Solver(NamedTuple):
    """One implementation in a comparison.

    Attributes:
        name: Its label in the table.
        solve: Returns the image for a weight and a step count.
        weight: Initial value of the weight search, or None if there is no weight.
        steps: The step counts to try.
    """

    name: str
    solve: Callable[[float, int], Any]
    weight: float | None = None
    steps: tuple[int, ...] = STEP_COUNTS


def build_our_solver(name: str, measurement: Measurement) -> Solver:
    settings = vars(ddl_torch.load(name).settings)
    key = next((key for key in ("weight", "relaxation") if key in settings), None)

    @cache
    def load_method(weight: float, steps: int) -> Method:
        overrides = ({key: weight} if key else {}) | (
            {"steps": steps} if "steps" in settings else {}
        )
        return ddl_torch.load(name, **overrides)

    def solve(weight: float, steps: int) -> Tensor:
        return load_method(weight, steps)(measurement)

    return Solver(
        name, solve, key and (settings[key] or 0.125), STEP_COUNTS if "steps" in settings else (1,)
    )


def build_pillow_solver(measurement: Measurement) -> Solver:
    image, size = (
        Image.fromarray(measurement.data[0, 0].numpy()),
        measurement.operator.domain_shape,
    )
    return Solver(
        "Pillow", lambda *_: np.array(image.resize(size[:0:-1], Image.BICUBIC)), steps=(1,)
    )


def build_chambolle_solver(measurement: Measurement) -> Solver:
    noisy = measurement.data[0, 0].numpy()
    return Solver("scikit-image", lambda w, n: denoise_tv_chambolle(noisy, w, 0, n), 0.03)


def build_astra_solver(kind: str, measurement: Any) -> Solver:
    geometry, sinogram = measurement.operator.geometry, measurement.data[0, 0].numpy()
    grid = astra.create_vol_geom(*geometry.size)
    pitch, angles = geometry.detector_mm / geometry.pixel_mm, np.array(geometry.angles)
    scan = astra.create_proj_geom("parallel", pitch, geometry.detectors, angles)
    image, is_row_action = np.zeros(geometry.size, np.float32), kind in ("SART", "ART")
    config = {"type": kind, "ProjectorId": astra.create_projector("linear", scan, grid)}
    config["ProjectionDataId"] = astra.data2d.create("-sino", scan, sinogram / geometry.pixel_mm)
    config["ReconstructionDataId"] = astra.data2d.link("-vol", grid, image)
    updates = {"SART": len(angles), "ART": sinogram.size}.get(kind, 1)

    def solve(relaxation: float, steps: int) -> np.ndarray:
        image[:] = 0
        options = {"Relaxation": relaxation} if is_row_action else {}
        options |= {"MinConstraint": 0} if is_row_action or kind == "SIRT" else {}
        astra.algorithm.run(astra.algorithm.create(config | {"option": options}), steps * updates)
        return image.clip(0)

    return Solver(
        "ASTRA", solve, 0.5 if is_row_action else None, (1,) if kind == "FBP" else STEP_COUNTS
    )


def build_bart_solver(command: str, measurement: Measurement) -> Solver:
    bart = Bart(measurement.data[0])
    bart.run_command("ecalib -m1 -r20 k maps")

    def solve(weight: float, steps: int) -> Tensor:
        image = bart.reconstruct_magnitude(f"pics -S -i {steps} {command.format(weight)} k maps")
        return image.roll((-1, -1), (-2, -1))  # its centre of an odd side is a pixel further on

    return Solver("BART", solve, 0.004)


COMPARISONS: list[tuple[str, str, Callable[[Measurement], Solver]]] = [
    ("sr", "bicubic", build_pillow_solver),
    ("denoise", "tv", build_chambolle_solver),
    ("ct_few_view", "fbp", partial(build_astra_solver, "FBP")),
    ("ct_few_view", "art", partial(build_astra_solver, "ART")),
    ("ct_few_view", "sart", partial(build_astra_solver, "SART")),
    ("ct_few_view", "landweber", partial(build_astra_solver, "SIRT")),
    ("ct_few_view", "cg", partial(build_astra_solver, "CGLS")),
    ("mri", "sense", partial(build_bart_solver, "-l2 -r {}")),
    ("mri", "l1_espirit", partial(build_bart_solver, "-l1 -r {}")),
    ("mri", "tv", partial(build_bart_solver, "-R T:3:0:{}")),
]


def compute_psnr(solver: Solver, target: Tensor, weight: float, steps: int) -> float:
    try:
        image = torch.as_tensor(solver.solve(weight, steps))
    except InputError:  # a relaxation of 2 or more
        return 0
    return float(np.nan_to_num(compute_scaled_psnr(image, target)))


def compute_psnr_curve(solver: Solver, target: Tensor) -> tuple[float, dict[int, float]]:
    """Return the best weight, and its PSNR after each step count."""
    weight, search_steps = 0.0, solver.steps[-3:][0]
    if solver.weight:
        score = cache(lambda weight: compute_psnr(solver, target, weight, search_steps))
        _, weight = search_best_weight(score, solver.weight)
        weight = max((weight, weight * 2**0.5, weight / 2**0.5), key=score)
    return weight, {steps: compute_psnr(solver, target, weight, steps) for steps in solver.steps}


def replace_initial_weight(solver: Solver, weight: float) -> Solver:
    return solver._replace(weight=weight or solver.weight)


def measure_seconds(solver: Solver, weight: float, steps: int) -> float:
    if solver.name != "BART":
        return measure_min_seconds(partial(solver.solve, weight, steps))
    before = get_child_cpu_seconds()
    solver.solve(weight, steps)
    return get_child_cpu_seconds() - before


@torch.no_grad()
def run_comparisons(names: list[str]) -> Iterator[dict[str, object]]:
    for task, name, build_peer in (
        comparison for comparison in COMPARISONS if comparison[1] in names or not names
    ):
        row: dict[str, object] = {"task": task, "method": name}
        weights = [0.0, 0.0]
        for scale in SCALES:
            measurement, target = simulate_example(task, scale)
            solvers = build_our_solver(name, measurement), build_peer(measurement)
            curves = [
                compute_psnr_curve(solver, target)
                for solver in map(replace_initial_weight, solvers, weights, strict=True)
            ]
            weights = [weight for weight, _ in curves]
            target_psnr, times = min(max(scores.values()) for _, scores in curves) - 0.1, []
            for solver, (weight, scores) in zip(solvers, curves, strict=True):
                times.append(
                    measure_seconds(
                        solver, weight, min(n for n in scores if scores[n] >= target_psnr)
                    )
                )
            row |= {
                "peer": solvers[1].name,
                f"x{scale}: dB": target_psnr,
                f"x{scale}: ms": 1e3 * times[0],
            }
            row[f"x{scale}: ratio"] = times[1] / times[0]
        print(row, file=sys.stderr)
        yield row


if __name__ == "__main__":
    print_table(list(run_comparisons(sys.argv[1:])))
