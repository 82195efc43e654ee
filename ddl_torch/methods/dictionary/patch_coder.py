"""A common interface to the sparse coders that the setting `coder` selects."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddl_torch.networks import Lista
from ddl_torch.sparse import (
    Dictionary,
    PreparedAtoms,
    SparseCodes,
    fista,
    fit_dual,
    ista,
    lasso,
    omp,
)
from ddl_torch.sparse.codes import as_sparse

CoderName = Literal["omp", "ormp", "ista", "fista", "lasso", "lista", "linear"]
L1_CODERS = ("ista", "fista", "lasso")

# Entries of dense codes per chunk: cache-sized on a CPU, large on an accelerator to save launches.
_CPU_CHUNK_SIZE, _ACCELERATOR_CHUNK_SIZE = 2**20, 2**26


class LinearDual(nn.Module):
    """A linear coder, z = xCᵀ.

    Args:
        atom_count: K, the number of atoms.
        signal_length: n, the length of a signal.
    """

    def __init__(self, atom_count: int, signal_length: int) -> None:
        super().__init__()
        self.dual = nn.Buffer(torch.zeros(atom_count, signal_length))

    def forward(self, signals: Tensor, atoms: Tensor) -> Tensor:
        """Compute dense codes, (N, K).

        Args:
            signals: (N, n).
            atoms: Unused; it matches the signature of `Lista`.
        """
        return signals @ self.dual.T


def build_coder_network(name: CoderName, atoms: Tensor, steps: int) -> nn.Module | None:
    """Build the unfitted network of `linear` or `lista`, or return None for other coders.

    Args:
        name: The coder's name.
        atoms: (K, n). Only its shape and device are used.
        steps: The number of LISTA steps.
    """
    atom_count, signal_length = atoms.shape
    if name == "linear":
        return LinearDual(atom_count, signal_length).to(atoms.device)
    return Lista(atom_count, signal_length, steps).to(atoms.device) if name == "lista" else None


@dataclass(frozen=True)
class PatchCoder:
    """A sparse coder with its settings. A call maps (N, n) signals and (K, n) atoms to codes.

    Attributes:
        name: The algorithm.
        sparsity: The maximum number of atoms per code, for the pursuits.
        weight: The weight of the l1 term, for the l1 coders.
        steps: The number of iterations of ISTA and FISTA.
        tolerance: The residual norm at which a pursuit stops, if any.
        network: The module of `linear` or `lista`.
    """

    name: CoderName
    sparsity: int
    weight: float
    steps: int
    tolerance: float | None = None
    network: nn.Module | None = None

    def __call__(self, signals: Tensor, atoms: Tensor) -> SparseCodes | Tensor:
        return self.network(signals, atoms) if self.network else self.solve_codes(signals, atoms)

    def solve_codes(self, signals: Tensor, atoms: Tensor) -> SparseCodes | Tensor:
        """Code signals with the iterative solver, which learners use and a network imitates.

        Args:
            signals: (N, n).
            atoms: (K, n).

        Returns:
            Dense (N, K) codes from ISTA and FISTA, and sparse codes from the others.
        """
        if self.name in ("ista", "fista"):
            solve = ista if self.name == "ista" else fista
            return solve(signals, atoms, self.weight, steps=self.steps)
        if self.name in ("lasso", "lista"):
            return lasso(signals, atoms, self.weight)
        recursive, prepared = self.name == "ormp", PreparedAtoms(atoms, check=atoms.is_cpu)
        return omp(
            signals, prepared, self.sparsity, tolerance=self.tolerance, order_recursive=recursive
        )

    def fit(self, signals: Tensor, dictionary: Dictionary, generator: torch.Generator) -> None:
        """Fit the network in place, if there is one.

        Args:
            signals: Training signals, (N, n).
            dictionary: The learned atoms, with their linear dual if the learner gave one.
            generator: A CPU generator.
        """
        atoms, dual = dictionary.atoms, dictionary.dual
        if isinstance(self.network, Lista):
            self.network.fit(signals, atoms, self.weight, generator=generator)
        elif isinstance(self.network, LinearDual):
            if dual is None:
                dual = fit_dual(signals, as_sparse(self.solve_codes(signals, atoms)), len(atoms))
            self.network.dual.copy_(dual)

    def synthesise(self, signals: Tensor, atoms: Tensor, outputs: Tensor) -> Tensor:
        """Code signals over one dictionary, and synthesise (N, m) signals with another.

        Args:
            signals: (N, n).
            atoms: The dictionary to code with, (K, n).
            outputs: The dictionary to synthesise with, (K, m).
        """
        if self.name in ("omp", "ormp", "lasso"):
            return as_sparse(self(signals, atoms)).synthesise(outputs)
        chunk_size = _CPU_CHUNK_SIZE if signals.is_cpu else _ACCELERATOR_CHUNK_SIZE
        chunks = signals.split(max(256, chunk_size // len(atoms)))
        return torch.cat([self.encode_dense(chunk, atoms) @ outputs for chunk in chunks])

    def encode_dense(self, signals: Tensor, atoms: Tensor) -> Tensor:
        """Code signals, and return the codes as a dense (N, K) matrix.

        Args:
            signals: (N, n).
            atoms: (K, n).
        """
        codes = self(signals, atoms)
        return codes.dense(len(atoms)) if isinstance(codes, SparseCodes) else codes


def pad_dictionary(dictionary: Dictionary, atom_count: int) -> Dictionary:
    """Pad a dictionary with zero atoms, which no code uses.

    Args:
        dictionary: The result of a learner, which may have fewer atoms than requested.
        atom_count: The number of atoms of the result.
    """
    parts = {name: part for name, part in vars(dictionary).items() if part is not None}
    padding = 0, 0, 0, atom_count - len(dictionary.atoms)
    return Dictionary(**{name: functional.pad(part, padding) for name, part in parts.items()})
