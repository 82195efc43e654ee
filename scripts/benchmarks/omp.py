"""Orthogonal matching pursuit against SPAMS, on patches of a photograph."""

from pathlib import Path

import numpy as np
from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess
from matplotlib import get_data_path
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

PATCH_COUNT, SPARSITY = 100_000, 8
TARGET_RATIO, ALLOWED_EXCESS = 3, 0.06

TimedFit = tuple[float, np.ndarray]


def load_photograph() -> np.ndarray:
    """Load matplotlib's sample photograph, in greyscale from 0 to 1."""
    with Image.open(Path(get_data_path(), "sample_data", "grace_hopper.jpg")) as image:
        return np.asarray(image.convert("L"), np.float32) / 255


def sample_photograph_patches(count: int = PATCH_COUNT, side: int = 8) -> np.ndarray:
    """Sample zero-mean square patches, (count, side²)."""
    patches = sliding_window_view(load_photograph(), (side, side)).reshape(-1, side**2)
    patches = np.random.default_rng(0).choice(patches, count, replace=False)
    return patches - patches.mean(1, keepdims=True)


def learn_atoms(patches: np.ndarray, atom_count: int) -> np.ndarray:
    import torch

    from ddl_torch.sparse import ksvd

    training, generator = torch.from_numpy(patches[:20_000]), torch.Generator().manual_seed(0)
    return ksvd(training, atom_count, SPARSITY, rounds=5, generator=generator).numpy()


def benchmark_omp(patches: np.ndarray, atoms: np.ndarray, order_recursive: bool) -> TimedFit:
    import torch

    from ddl_torch.sparse import SparseCodes, omp

    signals, dictionary = torch.from_numpy(patches), torch.from_numpy(atoms)

    def code() -> SparseCodes:
        return omp(signals, dictionary, SPARSITY, order_recursive=order_recursive)

    return measure_min_seconds(code), code().synthesise(dictionary).numpy()


def benchmark_spams(patches: np.ndarray, atoms: np.ndarray, threads: int) -> TimedFit:
    import spams
    from scipy.sparse import csc_matrix

    def code() -> csc_matrix:
        # With eps and lambda1 left out, SPAMS now and then returns empty codes, very quickly.
        codes = spams.omp(patches.T, atoms.T, L=SPARSITY, eps=0, lambda1=0, numThreads=threads)
        if codes.nnz < len(patches):
            raise RuntimeError("SPAMS returned empty codes, so its time means nothing; run again")
        return codes

    return measure_min_seconds(code), code().T @ atoms


def main() -> None:
    threads, patches, rows = parse_threads(), sample_photograph_patches(), []
    for atom_count in (256, 1024):
        atoms = run_in_subprocess(learn_atoms, patches, atom_count, threads=threads)
        peer_seconds, peer_fit = run_in_subprocess(
            benchmark_spams, patches, atoms, threads, threads=threads
        )
        for recursive in (False, True):
            seconds, fit = run_in_subprocess(
                benchmark_omp, patches, atoms, recursive, threads=threads
            )
            excess = np.linalg.norm(patches - fit) / np.linalg.norm(patches - peer_fit) - 1
            verdict = "" if abs(excess) <= ALLOWED_EXCESS else ", DISAGREES"
            rule = ", SPAMS's order-recursive rule" if recursive else ""
            rows.append(
                {
                    "case": f"{PATCH_COUNT:,} patches, {SPARSITY} of {atom_count:,} atoms{rule}",
                    "ours": f"{seconds:.3f} s",
                    "peer": f"SPAMS {peer_seconds:.3f} s",
                    "ratio": f"{peer_seconds / seconds:.1f}x",
                    "target": "none" if recursive else f"{TARGET_RATIO}x",
                    "agreement": f"residual {excess:+.1%}{verdict}",
                }
            )
    print_table(rows)


if __name__ == "__main__":
    main()
