"""Coding very many patches, and coding over very many atoms: one thread's time and peak memory."""

import resource
import sys
import time
from functools import partial

import numpy as np
from harness import measure_min_seconds, print_table, run_in_subprocess
from omp import SPARSITY, learn_atoms, sample_photograph_patches

WEIGHT, TARGET_GIGABYTES = 0.1, 2
LARGE_ATOM_COUNT, SMALL_PATCH_COUNT = 50_000, 2400

Row = dict[str, object]


def get_peak_gigabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def build_row(case: str, count: int, seconds: float, note: str) -> Row:
    return {
        "case": case,
        "patches": f"{count:,}",
        "seconds": seconds,
        "µs a patch": 1e6 * seconds / count,
        "peak GB": get_peak_gigabytes(),
        "note": note,
    }


def build_coder(name: str, atoms: np.ndarray) -> partial:
    import torch

    from ddl_torch.sparse import PreparedAtoms, lasso, omp

    prepared = PreparedAtoms(torch.from_numpy(atoms))
    if name == "omp":
        return partial(omp, atoms=prepared, sparsity=SPARSITY)
    return partial(lasso, atoms=prepared, weight=WEIGHT)


def benchmark_stream(name: str, patches: np.ndarray, atoms: np.ndarray, count: int) -> Row:
    """Code a stream of chunks, each a fresh copy of the patches as if read from a file."""
    import torch

    code, nonzero_count = build_coder(name, atoms), 0
    code(torch.from_numpy(patches[:100]))
    start = time.process_time()
    for _ in range(count // len(patches)):
        nonzero_count += int(code(torch.tensor(patches)).values.count_nonzero())
    note = f"{nonzero_count / count:.1f} atoms a patch; target {TARGET_GIGABYTES} GB"
    return build_row(
        f"{name}, a stream, {len(atoms)} atoms", count, time.process_time() - start, note
    )


def benchmark_single_matrix(patches: np.ndarray, atoms: np.ndarray, count: int) -> Row:
    import torch

    code, signals = (
        build_coder("omp", atoms),
        torch.from_numpy(patches).repeat(count // len(patches), 1),
    )
    code(signals[:100])
    initial_gigabytes, start = get_peak_gigabytes(), time.process_time()
    codes = code(signals)
    seconds, code_gigabytes = (
        time.process_time() - start,
        (codes.indices.nbytes + codes.values.nbytes) / 1e9,
    )
    note = (
        f"signals {signals.nbytes / 1e9:.2f} GB, codes {code_gigabytes:.2f} GB, "
        f"peak grew {get_peak_gigabytes() - initial_gigabytes:.2f} GB"
    )
    return build_row(f"omp, one matrix, {len(atoms)} atoms", count, seconds, note)


def benchmark_large_dictionary(name: str, patches: np.ndarray) -> Row:
    """Code over a dictionary that consists of other patches, without learning."""
    import torch

    signals, atoms = torch.from_numpy(patches[:SMALL_PATCH_COUNT]), patches[-LARGE_ATOM_COUNT:]
    atoms = atoms / np.linalg.norm(atoms, axis=1, keepdims=True).clip(1e-6)
    code, columns = (
        partial(build_coder(name, atoms), signals),
        torch.from_numpy(atoms).T.contiguous(),
    )
    out = torch.empty(120, LARGE_ATOM_COUNT)
    gemm_seconds = measure_min_seconds(
        lambda: [torch.mm(x, columns, out=out) for x in signals.split(120)], 3
    )
    seconds, mean_nonzero_count = (
        measure_min_seconds(code, 2),
        int(code().values.count_nonzero()) / len(signals),
    )
    note = (
        f"{mean_nonzero_count:.1f} atoms a patch, in the time of {seconds / gemm_seconds:.1f} GEMMs"
    )
    return build_row(f"{name}, {LARGE_ATOM_COUNT:,} atoms", len(signals), seconds, note)


def main() -> None:
    run, patches = run_in_subprocess, sample_photograph_patches()
    atoms = run(learn_atoms, patches, 256)
    streams = [("omp", 10**6), ("omp", 10**7), ("lasso", 10**6), ("lasso", 10**7)]
    rows = [run(benchmark_stream, name, patches, atoms, count) for name, count in streams]
    rows.append(run(benchmark_single_matrix, patches, atoms, 2 * 10**6))
    print_table(
        rows + [run(benchmark_large_dictionary, name, patches) for name in ("omp", "lasso")]
    )


if __name__ == "__main__":
    main()
