"""Dictionary learning against SPAMS and scikit-learn, on patches of a photograph.

Every dictionary is scored by our OMP on the same held-out patches, under both selection rules.
Each peer's run is matched by our default call with the fewest rounds that does as well under both.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from harness import parse_threads, print_table, run_in_subprocess
from numpy.lib.stride_tricks import sliding_window_view
from omp import load_photograph

PATCH_COUNT, HELD_OUT_COUNT, ATOM_COUNT, SPARSITY = 100_000, 20_000, 256, 8
KSVD_ITERATION_COUNTS = (1, 2, 3, 4, 5, 6, 8)

TimedAtoms = tuple[float, np.ndarray]


def sample_disjoint_patches() -> tuple[np.ndarray, np.ndarray]:
    """Sample zero-mean 8 x 8 training and held-out patches, which share no pixel."""
    strips = sliding_window_view(load_photograph(), 32, 1)[:, ::32].swapaxes(0, 1)
    windows = sliding_window_view(strips, (8, 8), (1, 2))
    held_out, generator = np.arange(len(strips)) % 4 == 2, np.random.default_rng(0)

    def sample_patches(chosen: np.ndarray, count: int) -> np.ndarray:
        patches = generator.choice(windows[chosen].reshape(-1, 64), count, replace=False)
        return patches - patches.mean(1, keepdims=True)

    return sample_patches(~held_out, PATCH_COUNT), sample_patches(held_out, HELD_OUT_COUNT)


def time_learning(learn: Callable[[], np.ndarray], threads: int, repeats: int) -> TimedAtoms:
    """Return the shortest time and the atoms. A warm-up call would double the long runs."""
    clock, durations = time.process_time if threads == 1 else time.perf_counter, []
    for _ in range(repeats):
        start = clock()
        atoms = learn()
        durations.append(clock() - start)
    return min(durations), atoms


def benchmark_ksvd(patches: np.ndarray, threads: int) -> list[TimedAtoms]:
    import torch

    from ddl_torch.sparse import ksvd

    def learn(rounds: int) -> np.ndarray:
        signals, generator = torch.from_numpy(patches), torch.Generator().manual_seed(0)
        return ksvd(signals, ATOM_COUNT, SPARSITY, rounds=rounds, generator=generator).numpy()

    return [
        time_learning(partial(learn, rounds), threads, repeats=3)
        for rounds in KSVD_ITERATION_COUNTS
    ]


def benchmark_spams(
    weight: float, batch: int, passes: int, patches: np.ndarray, threads: int
) -> TimedAtoms:
    """Time `trainDL` with l1 coding at `weight`, or with OMP if `weight` is 0."""
    import spams

    mode = {"mode": 2, "lambda1": weight} if weight else {"mode": 3, "lambda1": SPARSITY}
    budget = {"batchsize": batch, "iter": passes * len(patches) // batch, "numThreads": threads}
    learn = partial(spams.trainDL, patches.T, K=ATOM_COUNT, verbose=False, **mode, **budget)
    return time_learning(lambda: learn().T, threads, repeats=3 if passes == 1 else 1)


def benchmark_scikit_learn(
    weight: float, batch: int, passes: int, patches: np.ndarray, threads: int
) -> TimedAtoms:
    import warnings

    from sklearn.decomposition import MiniBatchDictionaryLearning

    # Its coordinate descent, the faster of its two coders, warns on many batches.
    warnings.simplefilter("ignore")
    model = MiniBatchDictionaryLearning(
        ATOM_COUNT,
        alpha=weight,
        batch_size=batch,
        max_iter=passes,
        fit_algorithm="cd",
        random_state=0,
    )
    if passes == 1:
        model.set_params(tol=0, max_no_improvement=None)
    return time_learning(lambda: model.fit(patches).components_, threads, repeats=1)


def compute_residuals(patches: np.ndarray, dictionaries: list[np.ndarray]) -> list[np.ndarray]:
    """Compute each dictionary's relative residual under plain and order-recursive OMP."""
    import torch

    from ddl_torch.sparse import omp

    def compute_residual(atoms: np.ndarray, recursive: bool) -> float:
        signals, rows = torch.from_numpy(patches), torch.from_numpy(atoms)
        fit = omp(signals, rows, SPARSITY, order_recursive=recursive).synthesise(rows)
        return float((signals - fit).norm() / signals.norm())

    return [
        np.array([compute_residual(atoms, False), compute_residual(atoms, True)])
        for atoms in dictionaries
    ]


# The label, the run and our target. SPAMS's weights and batches are the best of a small search.
PEERS = [
    ("SPAMS l1 0.15, 1 pass", partial(benchmark_spams, 0.15, 512, 1), 2),
    ("SPAMS l1 0.1, 1 pass", partial(benchmark_spams, 0.1, 512, 1), 2),
    ("SPAMS l1 0.1, 5 passes", partial(benchmark_spams, 0.1, 512, 5), 2),
    ("SPAMS l1 0.1, 20 passes", partial(benchmark_spams, 0.1, 512, 20), 2),
    ("SPAMS OMP, 1 pass", partial(benchmark_spams, 0, 512, 1), 2),
    ("SPAMS OMP, 10 passes", partial(benchmark_spams, 0, 128, 10), 2),
    (
        "scikit-learn l1 0.15, its own early stop",
        partial(benchmark_scikit_learn, 0.15, 256, 10),
        10,
    ),
    ("scikit-learn l1 0.15, 1 pass", partial(benchmark_scikit_learn, 0.15, 1024, 1), 10),
]


def main() -> None:
    threads, (training, held_out), rows = parse_threads(), sample_disjoint_patches(), []
    runs = run_in_subprocess(benchmark_ksvd, training, threads, threads=threads)
    runs += [run_in_subprocess(run, training, threads, threads=threads) for _, run, _ in PEERS]
    scores = run_in_subprocess(
        compute_residuals, held_out, [atoms for _, atoms in runs], threads=threads
    )
    for index, (name, _, target) in enumerate(PEERS, len(KSVD_ITERATION_COUNTS)):
        matching_indices = [
            i for i in range(len(KSVD_ITERATION_COUNTS)) if (scores[i] <= scores[index]).all()
        ]
        match_index = min(matching_indices, default=len(KSVD_ITERATION_COUNTS) - 1)
        seconds, peer_seconds = runs[match_index][0], runs[index][0]
        rows.append(
            {
                "peer": name,
                "its time": f"{peer_seconds:.2f} s",
                "its errors": "{:.4f}, {:.4f}".format(*scores[index]),
                "our rounds": KSVD_ITERATION_COUNTS[match_index],
                "our time": f"{seconds:.2f} s",
                "our errors": "{:.4f}, {:.4f}".format(*scores[match_index]),
                "ratio": f"{peer_seconds / seconds:.1f}x" if matching_indices else "NOT REACHED",
                "target": f"{target}x",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
