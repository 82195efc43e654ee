"""`ddl infer` on a whole file, start-up included, against BART's `ecalib` and `pics` on each slice.

The file is 32 slices of a held-out head at 320², with 16 simulated coils and every 4th line. BART
gets the weight that is best on the middle slice, and 100 iterations. It is timed on four slices,
and scaled up. Both are scored on those against the noiseless image. Needs `bart` and DDL_DATA.
"""

import os
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from harness import THREAD_VARIABLES, parse_threads, print_table
from mri_protocol import Bart, compute_masked_psnr, search_best_weight

from ddl_torch.io import read_scan, write_kspace
from ddl_torch.operators import centred_fft
from ddl_torch.preprocessing.intensity_window import find_window
from ddl_torch.tasks import Mri, Seed

SLICE_COUNT, SCORED_INDICES = 32, (4, 12, 20, 28)
MODELS = "l1_espirit", "mri-lista", "mri-modl"
PICS_COMMAND = "pics -S -i 100 -l1 -r {} k maps"


def write_simulated_scan(path: Path) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Write simulated k-space, and return the scored slices' measured and noiseless k-space."""
    scan = read_scan(Path(os.environ["DDL_DATA"], "mri/heads/patient20/T1W.nii.gz"))
    task, window, scored_slices = Mri(coils=16, size=320), find_window(scan), []

    def acquire_slice(index: int, values: np.ndarray) -> np.ndarray:
        image = task.prepare_images(torch.from_numpy(window.apply_clamped(values))[None, None])
        kspace, _, clean = task.acquire(image, [Seed("0", index)])
        if index in SCORED_INDICES:
            scored_slices.append((kspace[0], centred_fft(clean[0])))
        return kspace[0].numpy()

    images = islice(scan.slices(), scan.shape[0] - SLICE_COUNT - 4, scan.shape[0] - 4)
    write_kspace(
        path,
        (SLICE_COUNT, 16, 320, 320),
        map(acquire_slice, range(SLICE_COUNT), images, strict=False),
    )
    return scored_slices


def benchmark_bart(scored_slices: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[float, float]:
    """Return BART's time in seconds, extrapolated to all slices, and its mean PSNR."""
    middle_bart, full_kspace = Bart(scored_slices[2][0]), scored_slices[2][1]
    middle_bart.run_command("ecalib -m1 k maps")
    _, weight = search_best_weight(
        lambda weight: compute_masked_psnr(
            middle_bart.reconstruct_magnitude(PICS_COMMAND.format(weight)), full_kspace
        ),
        0.004,
    )
    seconds, scores = 0.0, []
    for kspace, full_kspace in scored_slices:
        bart, start = Bart(kspace), time.perf_counter()
        bart.run_command("ecalib -m1 k maps")
        image = bart.reconstruct_magnitude(PICS_COMMAND.format(weight))
        seconds += time.perf_counter() - start
        scores.append(compute_masked_psnr(image, full_kspace))
    return seconds * SLICE_COUNT / len(scored_slices), fmean(scores)


def benchmark_infer(model: str, raw_path: Path, output_path: Path) -> tuple[float, float]:
    """Return the wall time of `ddl infer` in seconds, and its peak memory in GB."""
    start = time.perf_counter()
    arguments = [sys.executable, "-m", "ddl_torch", "infer", model, raw_path, "-o", output_path]
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{model} failed"
    return time.perf_counter() - start, usage.ru_maxrss / 2**20


def main() -> None:
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(parse_threads())))
    with tempfile.TemporaryDirectory() as directory:
        raw_path, output_path = Path(directory, "raw.cfl"), Path(directory, "image.npy")
        scored_slices = write_simulated_scan(raw_path)
        bart_seconds, psnr_db = benchmark_bart(scored_slices)
        rows = [{"command": "BART", "seconds": f"{bart_seconds:.0f}", "PSNR": f"{psnr_db:.2f}"}]
        for model in MODELS:
            seconds, memory = benchmark_infer(model, raw_path, output_path)
            images = torch.from_numpy(np.load(output_path))[list(SCORED_INDICES)]
            psnr_db = fmean(
                map(
                    compute_masked_psnr,
                    images,
                    (full_kspace for _, full_kspace in scored_slices),
                    strict=False,
                )
            )
            row = {"command": model, "seconds": f"{seconds:.0f}", "PSNR": f"{psnr_db:.2f}"}
            rows.append(
                row | {"ratio": f"{bart_seconds / seconds:.1f}x", "memory": f"{memory:.2f} GB"}
            )
    print_table(rows)


if __name__ == "__main__":
    main()
