"""The SENSE normal operator against SigPy and deepinv."""

import numpy as np
from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess

COIL_COUNT, SIZE, REPEAT_COUNT = 15, 320, 20
MAX_RELATIVE_ERROR = 1e-5

TimedResult = tuple[float, np.ndarray]


def benchmark_ours(image: np.ndarray, maps: np.ndarray, mask: np.ndarray) -> TimedResult:
    import torch

    from ddl_torch.operators.sense import Sense

    operator = Sense(torch.from_numpy(maps)[None], torch.from_numpy(mask))
    x = torch.from_numpy(image)[None, None]
    return measure_min_seconds(lambda: operator.normal(x), REPEAT_COUNT), operator.normal(x)[
        0, 0
    ].numpy()


def benchmark_sigpy(image: np.ndarray, maps: np.ndarray, mask: np.ndarray) -> TimedResult:
    import sigpy.mri

    normal = sigpy.mri.linop.Sense(maps, weights=mask).N
    return measure_min_seconds(lambda: normal(image), REPEAT_COUNT), normal(image)


def benchmark_deepinv(image: np.ndarray, maps: np.ndarray, mask: np.ndarray) -> TimedResult:
    import torch
    from deepinv.physics import MultiCoilMRI

    physics = MultiCoilMRI(mask=torch.from_numpy(mask), coil_maps=torch.from_numpy(maps)[None])
    x = torch.from_numpy(np.stack([image.real, image.imag]))[None]
    real, imaginary = physics.A_adjoint_A(x)[0].numpy()
    return measure_min_seconds(lambda: physics.A_adjoint_A(x), REPEAT_COUNT), real + 1j * imaginary


def main() -> None:
    threads, generator, rows = parse_threads(), np.random.default_rng(0), []
    planes = generator.standard_normal((COIL_COUNT + 1, SIZE, SIZE * 2), np.float32).view(
        np.complex64
    )
    scattered = (generator.random((SIZE, SIZE)) < 0.25).astype(np.float32)
    columns = np.tile(scattered[0], (SIZE, 1))
    cases = [("columns", columns, 5), ("rows", columns.T.copy(), 5), ("points", scattered, 2.5)]
    for mask_name, mask, target_speedup in cases:
        problem = planes[0], planes[1:], mask
        seconds, result = run_in_subprocess(benchmark_ours, *problem, threads=threads)
        peers = {
            name: run_in_subprocess(peer, *problem, threads=threads)
            for name, peer in (("SigPy", benchmark_sigpy), ("deepinv", benchmark_deepinv))
        }
        error = max(np.linalg.norm(peer_result - result) for _, peer_result in peers.values())
        error /= np.linalg.norm(result)
        mismatch_label = "" if error <= MAX_RELATIVE_ERROR else ", DISAGREES"
        rows.append(
            {
                "case": f"{COIL_COUNT} x {SIZE}², mask of {mask_name}",
                "ours": f"{seconds * 1e3:.1f} ms",
                "peer": ", ".join(f"{name} {t * 1e3:.1f} ms" for name, (t, _) in peers.items()),
                "ratio": f"{min(t for t, _ in peers.values()) / seconds:.1f}x",
                "target": f"{target_speedup}x",
                "agreement": f"relative error {error:.0e}{mismatch_label}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
