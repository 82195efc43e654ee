"""Classical MRI against BART, SigPy and pygrappa, on one thread and by CPU time.

The scan is `espirit_brain8` with every 4th line and 24 central ones. The goal is 0.1 dB below
BART's best PSNR. Each side gets its best weight, or half of it, and the fewest steps that reach the
goal. Each solves with its own maps, whose time is the ESPIRiT row's. BART's times include its start
and its files. Needs `bart` and DDL_DATA.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from harness import THREAD_VARIABLES, measure_min_seconds, print_table

os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))

import numpy as np
import pygrappa
import sigpy.mri
import torch
from mri_protocol import (
    Bart,
    compute_masked_psnr,
    load_measured_kspace,
    search_best_weight,
    undersample_kspace,
)
from torch import Tensor

import ddl_torch
from ddl_torch.methods.classical.mri import kspace_interpolation
from ddl_torch.operators import Sense, centred_ifft, crop_or_pad
from ddl_torch.tasks import MriMeasurement
from ddl_torch.tasks.mri.coils import root_sum_of_squares
from ddl_torch.tasks.mri.espirit import espirit

STEP_COUNTS = 5, 7, 10, 14, 20, 28, 40, 56, 80, 100, 150, 200
NEWTON_STEP_COUNTS = tuple(range(5, 13))
Row = dict[str, object]


def format_row(
    benchmark_name: str, our_seconds: float, peer_name: str, peer_seconds: float, agreement: str
) -> Row:
    times = {
        "ours": f"{our_seconds:.3f} s",
        "peer": f"{peer_name} {peer_seconds:.3f} s",
        "ratio": f"{peer_seconds / our_seconds:.1f}x",
    }
    return {"work": benchmark_name} | times | {"agreement": agreement}


def benchmark_espirit(kspace: Tensor, full_kspace: Tensor, bart: Bart) -> list[Row]:
    size, reference = (
        tuple(full_kspace.shape[1:]),
        root_sum_of_squares(centred_ifft(full_kspace))[0],
    )

    def run_ours() -> Tensor:
        return espirit(crop_or_pad(kspace, (24, 24))[None], size)[0, 0]

    def run_sigpy() -> np.ndarray:
        return sigpy.mri.app.EspiritCalib(kspace.numpy(), show_pbar=False).run()

    def format_agreement(maps: Tensor) -> str:
        overlap = (maps.conj() * run_ours()).sum(0).abs()[reference > 0.1 * reference.max()]
        return f"overlap {overlap.mean():.4f}, 1st percentile {overlap.quantile(0.01):.4f}"

    our_seconds, bart_seconds = (
        measure_min_seconds(run_ours),
        min(bart.run_command("ecalib -m1 k maps") for _ in range(3)),
    )
    sigpy_maps = torch.from_numpy(run_sigpy())
    return [
        format_row(
            "ESPIRiT",
            our_seconds,
            "BART",
            bart_seconds,
            format_agreement(bart.read_array("maps")[0]),
        ),
        format_row(
            "ESPIRiT",
            our_seconds,
            "SigPy",
            measure_min_seconds(run_sigpy, 1),
            format_agreement(sigpy_maps),
        ),
    ]


def find_min_steps(
    target_psnr: float,
    step_counts: Sequence[int],
    weight: float,
    score: Callable[[float, int], float],
) -> tuple[float, int, float]:
    """Return the (weight, steps, PSNR) that first reach the target, also trying half the weight."""
    for steps, candidate_weight in product(step_counts, dict.fromkeys((weight, weight / 2))):
        if (achieved_psnr := score(candidate_weight, steps)) >= target_psnr:
            return candidate_weight, steps, achieved_psnr
    raise SystemExit(f"{target_psnr:.2f} dB is not reached")


def benchmark_solver(
    name: str, command: str, kspace: Tensor, full_kspace: Tensor, bart: Bart
) -> Row:
    """Time one solver against BART's `command`, a template with {weight} and {steps} fields."""
    step_counts, calibrate = (NEWTON_STEP_COUNTS, False) if name == "nlinv" else (STEP_COUNTS, True)

    def score_bart(weight: float, steps: int) -> float:
        return compute_masked_psnr(
            bart.reconstruct_magnitude(command.format(weight=weight, steps=steps)), full_kspace
        )

    if calibrate:
        best_psnr, weight = search_best_weight(lambda weight: score_bart(weight, 100), 0.004)
    else:
        best_psnr, weight = max(score_bart(0, steps) for steps in step_counts), 0
    weight, peer_steps, peer_score = find_min_steps(
        best_psnr - 0.1, step_counts, weight, score_bart
    )
    peer_seconds = min(
        bart.run_command(command.format(weight=weight, steps=peer_steps) + " x") for _ in range(2)
    )

    prepared = MriMeasurement.from_kspace(kspace[None], calibrate=calibrate)

    def create_solver(weight: float, steps: int) -> Callable[[], Tensor]:
        model = ddl_torch.load(name, weight=weight, steps=steps)
        maps, mask = prepared.operator.maps, prepared.operator.mask
        return lambda: model(replace(prepared, operator=Sense(maps, mask)))  # with empty caches

    def score_ours(weight: float, steps: int) -> float:
        return compute_masked_psnr(create_solver(weight, steps)(), full_kspace)

    default = ddl_torch.load(name).settings.weight or 0.125
    _, weight = search_best_weight(lambda weight: score_ours(weight, step_counts[-3]), default)
    weight, steps, score = find_min_steps(best_psnr - 0.1, step_counts, weight, score_ours)
    summary = f"{score:.2f} dB in {steps} steps, against {peer_score:.2f} in {peer_steps}"
    return format_row(
        name, measure_min_seconds(create_solver(weight, steps), 3), "BART", peer_seconds, summary
    )


def benchmark_grappa(kspace: Tensor) -> Row:
    """Time k-space interpolation with equal kernel and damping. pygrappa zero-pads the ACS."""
    acs_region, mask = crop_or_pad(kspace, (64, 24)), (kspace != 0).any(0)

    def run_ours() -> Tensor:
        padded = crop_or_pad(acs_region, (64 + 4, 24 + 4))
        return kspace_interpolation.interpolate_kspace(
            kspace, mask, padded, (5, 5), damping=0.01, balance=0
        )

    def bind_peer(function: Callable[..., np.ndarray]) -> Callable[[], np.ndarray]:
        arrays = [
            part.movedim(0, -1).numpy().astype(np.complex128, order="C")
            for part in (kspace, acs_region)
        ]
        return lambda: function(*arrays, kernel_size=(5, 5), lamda=0.01, coil_axis=-1)

    times = {
        f.__name__: measure_min_seconds(bind_peer(f), 1)
        for f in (pygrappa.mdgrappa, pygrappa.cgrappa)
    }
    fastest = min(times, key=times.get)
    peer_kspace = torch.from_numpy(bind_peer(pygrappa.mdgrappa)()).movedim(-1, 0)
    error = (run_ours() - peer_kspace)[:, 2:-2].norm() / (peer_kspace - kspace).norm()
    return format_row(
        "GRAPPA", measure_min_seconds(run_ours), fastest, times[fastest], f"{error:.0e} of mdgrappa"
    )


@torch.no_grad()
def main() -> None:
    full_kspace = load_measured_kspace("espirit_brain8")
    kspace = undersample_kspace(full_kspace, "regular", 4)
    bart, pics = Bart(kspace), "pics -S -i {steps} "
    commands = {
        "sense": pics + "-l2 -r {weight} k maps",
        "l1_espirit": pics + "-l1 -r {weight} k maps",
        "tv": pics + "-R T:3:0:{weight} k maps",
        "nlinv": "nlinv -i {steps} k",
    }
    rows = benchmark_espirit(kspace, full_kspace, bart)
    rows += [
        benchmark_solver(name, command, kspace, full_kspace, bart)
        for name, command in commands.items()
    ]
    print_table([*rows, benchmark_grappa(kspace)])


if __name__ == "__main__":
    main()
