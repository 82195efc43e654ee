"""Sparse codes stored as indices and values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# From this many slots, skipping the unused ones outweighs the Numba kernel's start-up cost.
_MIN_KERNEL_SLOTS = 2**18
_DENSE_CHUNK_ENTRIES, _MIN_CHUNK_ROWS = 2**23, 2048


@dataclass(frozen=True, eq=False)
class SparseCodes:
    """Sparse codes of N signals, with a fixed number of slots per signal.

    An unused slot holds the value 0 and a valid index.

    Attributes:
        indices: Atom indices in order of selection, (N, slots).
        values: The coefficients of those atoms, (N, slots).
    """

    indices: Tensor
    values: Tensor

    @classmethod
    def zeros(cls, signal_count: int, slot_count: int, like: Tensor) -> SparseCodes:
        """Create codes whose slots are all unused.

        Args:
            signal_count: Number of signals.
            slot_count: Number of slots per signal.
            like: Tensor that supplies the device, and the dtype of the values.

        Returns:
            Zero codes, (signal_count, slot_count).
        """
        return cls(
            *(
                _allocate_zeros(signal_count, slot_count, dtype, like.device)
                for dtype in (torch.long, like.dtype)
            )
        )

    @classmethod
    def concatenate(cls, parts: Sequence[SparseCodes], like: Tensor) -> SparseCodes:
        """Concatenate codes along the signal axis.

        Args:
            parts: Codes to concatenate. Their slot counts may differ.
            like: Tensor that supplies the device, and the dtype of the values.

        Returns:
            Codes padded to the largest slot count in `parts`.
        """
        slot_count = max((part.values.shape[1] for part in parts), default=1)
        codes, start = cls.zeros(sum(len(part.values) for part in parts), slot_count, like), 0
        for part in parts:
            row_count, width = part.values.shape
            codes.indices[start : start + row_count, :width] = part.indices
            codes.values[start : start + row_count, :width] = part.values
            start += row_count
        return codes

    def synthesise(self, atoms: Tensor) -> Tensor:
        """Multiply the codes by a dictionary.

        Args:
            atoms: Any real or complex atoms, (K, m), not necessarily those used for coding.

        Returns:
            Signals, (N, m).
        """
        atoms = torch.as_tensor(atoms)
        dtype = torch.promote_types(atoms.dtype, self.values.dtype)
        atoms, values = atoms.to(dtype).contiguous(), self.values.to(dtype)
        if not dtype.is_complex:
            return _synthesise_real(self.indices, values, atoms)
        # embedding_bag is real only, and (a + ib) d = a d + b (i d).
        real_atoms = torch.view_as_real(torch.cat([atoms, 1j * atoms])).flatten(1)
        real_codes = SparseCodes(
            torch.cat([self.indices, self.indices + len(atoms)], dim=1),
            torch.cat([values.real, values.imag], dim=1),
        )
        return torch.view_as_complex(real_codes.synthesise(real_atoms).unflatten(1, (-1, 2)))

    def dense(self, atom_count: int) -> Tensor:
        """Convert the codes to a dense matrix.

        Args:
            atom_count: Number of atoms in the dictionary.

        Returns:
            Coefficients, (N, atom_count).
        """
        zeros = self.values.new_zeros(len(self.values), atom_count)
        return zeros.scatter_add_(1, self.indices, self.values)


def _synthesise_real(indices: Tensor, values: Tensor, atoms: Tensor) -> Tensor:
    if (
        values.is_cpu
        and values.dtype in (torch.float32, torch.float64)
        and values.numel() >= _MIN_KERNEL_SLOTS
        and not (torch.is_grad_enabled() and (values.requires_grad or atoms.requires_grad))
    ):
        from ddl_torch.sparse._kernels.synthesis_cpu import synthesise_on_cpu

        signals = _allocate_zeros(len(values), atoms.shape[1], values.dtype, values.device)
        synthesise_on_cpu(indices, values, atoms, signals)
        return signals
    return torch.nn.functional.embedding_bag(indices, atoms, per_sample_weights=values, mode="sum")


def _allocate_zeros(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu" or rows * columns == 0:
        return torch.zeros(rows, columns, dtype=dtype, device=device)
    # NumPy requests huge pages. Page faults on small pages take longer than coding easy signals.
    return torch.from_numpy(np.zeros((rows, columns), torch.empty(0, dtype=dtype).numpy().dtype))


# Maps signals (N, n) and atoms (K, n) to codes: sparse, or a dense (N, K) matrix.
Coder = Callable[[Tensor, Tensor], SparseCodes | Tensor]


def as_sparse(codes: SparseCodes | Tensor) -> SparseCodes:
    """Convert a coder's result to `SparseCodes`.

    Args:
        codes: Sparse codes, which are returned unchanged, or a dense matrix, (N, K).

    Returns:
        Sparse codes. Those from a matrix have as many slots as its densest row needs.
    """
    if isinstance(codes, SparseCodes):
        return codes
    slot_count = max(1, int(torch.count_nonzero(codes, 1).max())) if len(codes) else 1
    indices = codes.abs().topk(slot_count, 1).indices
    return SparseCodes(indices, codes.gather(1, indices))


def code_in_chunks(coder: Coder, signals: Tensor, atoms: Tensor) -> SparseCodes:
    """Apply a coder chunk by chunk, so that a dense coder never allocates a full (N, K) matrix.

    Args:
        coder: Function from signals and atoms to sparse or dense codes.
        signals: Signals, (N, n).
        atoms: Dictionary, (K, n).

    Returns:
        The sparse codes of all N signals.
    """
    chunks = signals.split(max(_MIN_CHUNK_ROWS, _DENSE_CHUNK_ENTRIES // len(atoms)))
    chunk_codes = [as_sparse(coder(chunk, atoms)) for chunk in chunks]
    return (
        chunk_codes[0]
        if len(chunk_codes) == 1
        else SparseCodes.concatenate(chunk_codes, chunk_codes[0].values)
    )
