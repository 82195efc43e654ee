"""Enlarging a photograph with one dictionary pair, coded by its linear dual and by OMP."""

import numpy as np
from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess
from omp import load_photograph

PAIR_SETTINGS = {"patch": 8, "atoms": 256, "sparsity": 4, "cg_steps": 0}
IMAGE_SIZES = 256, 512, 2048


def benchmark_upscaling(coder: str) -> list[tuple[float, float]]:
    """Fit a pair on phantoms; return the seconds, with bicubic start, and PSNR for each size."""
    import torch

    from ddl_torch.data import DataSettings
    from ddl_torch.evaluation.metrics import Scoring
    from ddl_torch.methods import build_method
    from ddl_torch.tasks import SuperResolution
    from ddl_torch.training import ScanDataModule

    torch.set_grad_enabled(False)
    task = SuperResolution(scale=2)
    method = build_method("dual_dictionary", task, PAIR_SETTINGS | {"coder": coder})
    method.fit(
        ScanDataModule(task, DataSettings(crop=48)).sample_fit_examples(torch.device("cpu")), 0
    )
    grey = np.tile(load_photograph(), (4, 4))
    results = []
    for side in IMAGE_SIZES:
        small, target = task.simulate(
            torch.tensor(grey[None, None, :side, :side]), torch.ones(1), []
        )
        seconds = measure_min_seconds(lambda small=small: method(small))
        results.append((seconds, float(Scoring().psnr(method(small), target))))
    return results


def main() -> None:
    threads = parse_threads()
    linear_results, omp_results = (
        run_in_subprocess(benchmark_upscaling, coder, threads=threads)
        for coder in ("linear", "omp")
    )
    print_table(
        [
            {
                "output": f"{side}²",
                "linear dual (ms)": 1e3 * linear_seconds,
                "OMP (ms)": 1e3 * omp_seconds,
                "ratio": omp_seconds / linear_seconds,
                "PSNR lost (dB)": omp_psnr - linear_psnr,
            }
            for side, (linear_seconds, linear_psnr), (omp_seconds, omp_psnr) in zip(
                IMAGE_SIZES, linear_results, omp_results, strict=True
            )
        ]
    )


if __name__ == "__main__":
    main()
