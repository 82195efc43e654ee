"""Numba kernels for approximate K-SVD. `updates.refit_atoms_sequentially` is the reference."""

import numpy as np
from torch import Tensor

from ddl_torch._jit.compilation import kernel
from ddl_torch.sparse.codes import SparseCodes


def refit_atoms_cpu(
    atoms: Tensor, codes: SparseCodes, residuals: Tensor, min_usage_count: int
) -> None:
    """Run one sweep of approximate K-SVD over the atoms.

    Args:
        atoms: Contiguous unit atoms D, (K, n), updated in place.
        codes: Sparse codes Z of N signals.
        residuals: Contiguous residuals X - ZD, (N, n), updated in place.
        min_usage_count: Atoms that fewer signals use are skipped.
    """
    indices, values = (x.resolve_conj().contiguous().numpy() for x in (codes.indices, codes.values))
    _refit_kernel(
        atoms.numpy(),
        residuals.numpy(),
        *_sort_codes_by_atom(indices, values, len(atoms)),
        min_usage_count,
    )


@kernel()
def _sort_codes_by_atom(
    indices: np.ndarray, values: np.ndarray, atom_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Convert codes to compressed sparse columns: offsets per atom, signal indices and values."""
    starts = np.zeros(atom_count + 1, np.int64)
    for row, slot in np.ndindex(*indices.shape):
        starts[indices[row, slot] + 1] += values[row, slot] != 0
    starts = starts.cumsum()
    signal_indices, sorted_values = (
        np.empty(starts[-1], np.int64),
        np.empty(starts[-1], values.dtype),
    )
    ends = starts.copy()
    for row, slot in np.ndindex(*indices.shape):
        if values[row, slot] != 0:
            atom = indices[row, slot]
            signal_indices[ends[atom]], sorted_values[ends[atom]] = row, values[row, slot]
            ends[atom] += 1
    return starts, signal_indices, sorted_values


@kernel(error_model="numpy", fastmath={"reassoc", "contract"})
def _refit_kernel(
    atoms: np.ndarray,
    residuals: np.ndarray,
    starts: np.ndarray,
    signal_indices: np.ndarray,
    values: np.ndarray,
    min_usage_count: int,
) -> None:
    signal_length, scalar_type = atoms.shape[1], atoms.dtype.type
    old_atom, new_atom = np.empty((2, signal_length), atoms.dtype)
    initial_residuals = residuals.copy()
    for atom in range(len(atoms)):
        start, stop = starts[atom], starts[atom + 1]
        if stop - start < min_usage_count:
            continue
        magnitude_cap = _find_nth_largest_magnitude(values[start:stop], min_usage_count)
        old_atom[:], new_atom[:] = atoms[atom], 0
        energy = scalar_type(0)
        for entry in range(start, stop):
            signal, value = signal_indices[entry], values[entry]
            divisor = max(abs(value), magnitude_cap)
            weight = np.conj(value) / divisor / divisor
            energy += weight * value
            for i in range(signal_length):
                new_atom[i] += weight * residuals[signal, i]
        new_atom += energy * old_atom
        norm = np.sqrt(np.sum(np.abs(new_atom) ** 2))
        if not 0 < norm < np.inf:
            continue
        new_atom /= norm
        atoms[atom] = new_atom
        overlap = np.sum(old_atom * np.conj(new_atom))
        for entry in range(start, stop):
            signal, value = signal_indices[entry], values[entry]
            refitted = value * overlap
            for i in range(signal_length):
                refitted += residuals[signal, i] * np.conj(new_atom[i]) - initial_residuals[
                    signal, i
                ] * np.conj(old_atom[i])
            for i in range(signal_length):
                residuals[signal, i] += value * old_atom[i] - refitted * new_atom[i]


@kernel()
def _find_nth_largest_magnitude(values: np.ndarray, n: int) -> float:
    largest = np.zeros(n, values.real.dtype)
    for value in values:
        magnitude = abs(value)
        if magnitude > largest[-1]:
            for rank in range(n):
                largest[rank], magnitude = (
                    max(largest[rank], magnitude),
                    min(largest[rank], magnitude),
                )
    return largest[-1]
