"""l1 coding against SPAMS and SPORCO, on patches of a photograph.

SPAMS's homotopy codes every patch. The iterative peers are far slower, so they code a sample, with
just enough steps to come within `ALLOWED_EXCESS` of our objective, and their time is scaled up.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess
from omp import learn_atoms, sample_photograph_patches

# Patches, their side, atoms and weights.
CASES = ((100_000, 8, 256, (0.1, 0.02)), (20_000, 12, 512, (0.15, 0.04)))
TARGET_RATIO, ALLOWED_EXCESS, SAMPLE_SIZE = 2, 1e-4, 500
STEP_COUNTS = [round(10 * 1.3**power) for power in range(17)]


def compute_objectives(
    patches: np.ndarray, atoms: np.ndarray, weight: float, codes: np.ndarray
) -> np.ndarray:
    errors = np.square(patches - codes @ atoms).sum(1, dtype=np.float64)
    return errors / 2 + weight * np.abs(codes).sum(1, dtype=np.float64)


def benchmark_lasso(
    patches: np.ndarray, atoms: np.ndarray, weight: float
) -> tuple[float, np.ndarray, float]:
    """Return the seconds, each patch's objective, and the mean number of non-zero coefficients."""
    import torch

    from ddl_torch.sparse import lasso

    code = partial(lasso, torch.from_numpy(patches), torch.from_numpy(atoms), weight)
    codes = code().dense(len(atoms)).numpy()
    mean_nonzero_count = np.count_nonzero(codes) / len(codes)
    return (
        measure_min_seconds(code, 2),
        compute_objectives(patches, atoms, weight, codes),
        mean_nonzero_count,
    )


def benchmark_spams_homotopy(
    patches: np.ndarray, atoms: np.ndarray, weight: float, threads: int
) -> tuple[float, np.ndarray]:
    import spams

    results = []

    def code() -> None:
        results.append(
            spams.lasso(patches.T, D=atoms.T, lambda1=weight, mode=2, numThreads=threads)
        )

    return measure_min_seconds(code, 2), compute_objectives(
        patches, atoms, weight, results[-1].T.toarray()
    )


def benchmark_iterative_peers(
    patches: np.ndarray, atoms: np.ndarray, weight: float, target_objective: float, threads: int
) -> dict[str, float]:
    """Return each peer's seconds to reach the summed `target_objective`, or inf on failure."""
    import spams
    from sporco.admm.bpdn import BPDN as Admm
    from sporco.pgm.bpdn import BPDN as Pgm

    lipschitz = float(np.linalg.norm(atoms, 2) ** 2)

    def solve_sporco(solver: type, options: dict[str, object], steps: int) -> np.ndarray:
        options = solver.Options({"MaxMainIter": steps, "RelStopTol": 0, **options})
        return solver(atoms.T, patches.T, weight, options).solve().T

    def solve_fista_flat(steps: int) -> np.ndarray:
        start = np.zeros((len(atoms), len(patches)), np.float32, order="F")
        return spams.fistaFlat(
            patches.T, atoms.T, start, loss="square", regul="l1", lambda1=weight, max_it=steps,
            tol=ALLOWED_EXCESS, compute_gram=True, numThreads=threads,
        ).T  # fmt: skip

    peers = {
        "SPORCO ADMM": partial(solve_sporco, Admm, {"FastSolve": True}),
        "SPORCO PGM": partial(solve_sporco, Pgm, {"FastSolve": True, "L": lipschitz}),
        "SPAMS fistaFlat": solve_fista_flat,
    }

    def measure_seconds_to_target(code: Callable[[int], np.ndarray]) -> float:
        def reaches_target(steps: int) -> bool:
            return compute_objectives(patches, atoms, weight, code(steps)).sum() <= target_objective

        sufficient_steps = STEP_COUNTS[bisect_left(STEP_COUNTS, True, key=reaches_target) :]
        return (
            measure_min_seconds(partial(code, sufficient_steps[0]), 1)
            if sufficient_steps
            else np.inf
        )

    return {name: measure_seconds_to_target(code) for name, code in peers.items()}


def main() -> None:
    threads, rows = parse_threads(), []
    run = partial(run_in_subprocess, threads=threads)
    for count, side, atom_count, weights in CASES:
        patches = sample_photograph_patches(count, side)
        atoms = run(learn_atoms, patches, atom_count)
        for weight in weights:
            seconds, our_objectives, mean_nonzero_count = run(
                benchmark_lasso, patches, atoms, weight
            )
            peer_seconds, peer_objectives = run(
                benchmark_spams_homotopy, patches, atoms, weight, threads
            )
            target_objective = our_objectives[:SAMPLE_SIZE].sum() * (1 + ALLOWED_EXCESS)
            sample_seconds = run(
                benchmark_iterative_peers,
                patches[:SAMPLE_SIZE],
                atoms,
                weight,
                target_objective,
                threads,
            )
            peers = {"SPAMS lasso": peer_seconds}
            peers |= {name: time * count / SAMPLE_SIZE for name, time in sample_seconds.items()}
            excess = our_objectives.sum() / peer_objectives.sum() - 1
            verdict = "" if excess <= ALLOWED_EXCESS else ", DISAGREES"
            rows.append(
                {
                    "case": f"{count:,} {side} x {side} patches, weight {weight}, "
                    f"{mean_nonzero_count:.1f} of {atom_count} atoms",
                    "ours": f"{seconds:.2f} s",
                    **{name: f"{time:.2f} s" for name, time in peers.items()},
                    "ratio": f"{min(peers.values()) / seconds:.1f}x",
                    "target": f"{TARGET_RATIO}x",
                    "agreement": f"objective {excess:+.0e} of SPAMS's{verdict}",
                }
            )
    print_table(rows)


if __name__ == "__main__":
    main()
