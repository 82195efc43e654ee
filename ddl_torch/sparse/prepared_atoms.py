"""What the coders work out from a dictionary alone, and the chunks in which they meet signals."""

from __future__ import annotations  # `inspect.signature` must not evaluate the deferred names

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ddl_torch.sparse.validation import check_atoms, normalise_rows, resolve_common_dtype

if TYPE_CHECKING:
    from ddl_torch.sparse._kernels.atom_tables import Tables

# Elements per chunk: small enough for the CPU's cache, large enough for few accelerator launches.
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 2**21, 2**26


class PreparedAtoms:
    """A dictionary that `omp` and `lasso` normalise and tabulate once, and reuse in later calls.

    This codes a stream of any length in the memory of one chunk:

        prepared = PreparedAtoms(atoms)
        codes = (omp(chunk, prepared, 8) for chunk in chunks)

    Args:
        atoms: Dictionary, (K, n). It is copied, so later changes to it have no effect.
        check: Whether to verify that `atoms` is a finite, non-empty matrix. Skipping the check
            avoids a GPU synchronisation.
    """

    def __init__(self, atoms: Tensor, *, check: bool = True) -> None:
        self._atoms = torch.as_tensor(atoms).detach().clone()
        if check:
            check_atoms(self._atoms)
        self._cache: dict[tuple[torch.dtype, torch.device], UnitAtoms] = {}

    def get_unit_atoms(self, signals: Tensor) -> UnitAtoms:
        """Get the normalised atoms for coding `signals`, cached by dtype and device.

        Args:
            signals: Signals to be coded, (N, n).

        Returns:
            The atoms on the signals' device, in the common dtype of signals and atoms.
        """
        dtype, device = cache_key = resolve_common_dtype(signals, self._atoms), signals.device
        if cache_key not in self._cache:
            self._cache[cache_key] = UnitAtoms(self._atoms.to(device, dtype))
        return self._cache[cache_key]


class UnitAtoms:
    """A normalised dictionary in one dtype on one device.

    Args:
        atoms: Dictionary, (K, n).

    Attributes:
        rows: The atoms scaled to unit norm, (K, n).
        norms: Their original norms, (K,), with 1 for a zero atom.
    """

    def __init__(self, atoms: Tensor) -> None:
        self.rows, self.norms = normalise_rows(atoms)

    @cached_property
    def relative_norms(self) -> Tensor:
        """The norms divided by the largest, (K,), with 0 for a zero atom."""
        norms = self.norms * self.rows.any(1)
        return (norms / norms.max()).nan_to_num()

    @cached_property
    def tables(self) -> Tables:
        """The lookup tables for the CPU kernels, built on first use."""
        from ddl_torch.sparse._kernels.atom_tables import build_tables

        return build_tables(self.rows, self.norms, self.relative_norms)

    def iterate_chunks(self, signals: Tensor, row_size: int) -> Iterator[tuple[slice, Tensor]]:
        """Iterate over chunks of signals, converted to the atoms' dtype.

        Only one chunk is converted at a time, so a memory map of any dtype and strides is never
        copied in full.

        Args:
            signals: Signals, (N, n).
            row_size: Number of elements that the coder allocates per signal.

        Yields:
            The chunk's slice of `signals`, and its signals as a contiguous, detached tensor.
        """
        chunk_size = max(
            1, (_CPU_CHUNK_SIZE if signals.is_cpu else _ACCELERATOR_CHUNK_SIZE) // row_size
        )
        for start in range(0, len(signals), chunk_size):
            row_slice = slice(start, start + chunk_size)
            chunk = signals[row_slice].detach().to(self.rows.dtype)
            yield row_slice, chunk.resolve_conj().resolve_neg().contiguous()


def prepare_unit_atoms(atoms: Tensor | PreparedAtoms, signals: Tensor) -> UnitAtoms:
    """Normalise a dictionary for coding `signals`, reusing the cache of `PreparedAtoms`.

    Args:
        atoms: Dictionary, (K, n), as a tensor or prepared.
        signals: Signals to be coded, (N, n).

    Returns:
        The atoms on the signals' device, in the common dtype of signals and atoms.
    """
    return (atoms if isinstance(atoms, PreparedAtoms) else PreparedAtoms(atoms)).get_unit_atoms(
        signals
    )


def has_cpu_kernels(signals: Tensor) -> bool:
    """Test whether the Numba kernels apply instead of the plain torch backend.

    Args:
        signals: Signals to be coded.

    Returns:
        True if `signals` is on the CPU.
    """
    return signals.is_cpu
