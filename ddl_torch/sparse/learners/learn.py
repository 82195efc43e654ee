"""Entry points of the dictionary learners, for single or paired signals."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.sparse.codes import Coder, code_in_chunks
from ddl_torch.sparse.learners import atom_updates
from ddl_torch.sparse.learners.alternating_minimisation import run_alternating_minimisation
from ddl_torch.sparse.learners.atom_initialisation import (
    find_duplicate_atoms,
    initialise_atoms,
    perturb_copied_atoms,
    perturb_copied_rows,
)
from ddl_torch.sparse.learners.dictionary import Dictionary
from ddl_torch.sparse.learners.direct import select_spaced_samples
from ddl_torch.sparse.learners.generalised_pca import gpca
from ddl_torch.sparse.learners.least_squares import fit_atoms
from ddl_torch.sparse.learners.paddle import paddle
from ddl_torch.sparse.learners.training_set import (
    check_signal_count,
    compute_rms_norm,
    drop_zero_signals,
    validate_pairs,
    validate_rows,
)
from ddl_torch.sparse.omp_coder import omp
from ddl_torch.sparse.validation import check_sparsity, normalise_rows

Learner = Literal["ksvd", "exact_ksvd", "mod", "gpca", "paddle", "direct"]
Coupling = Literal["regression", "stacked"]

_ATOM_UPDATES = {
    "ksvd": atom_updates.update_approximate_ksvd,
    "exact_ksvd": atom_updates.update_exact_ksvd,
    "mod": atom_updates.update_optimal_directions,
}


@torch.no_grad()
def learn_dictionary(
    signals: Tensor,
    atom_count: int,
    sparsity: int,
    *,
    learner: Learner = "ksvd",
    coder: Coder | None = None,
    rounds: int,
    generator: torch.Generator,
    weight: float = 0.1,
    min_distance: float = 0.1,
    start: Tensor | None = None,
) -> Dictionary:
    """Minimise ||X - ZD||² over unit atoms D and sparse codes Z.

    Args:
        signals: Real or complex training signals X, (N, n). Zero signals are ignored.
        atom_count: Number of atoms K. "gpca" and "direct" may return fewer.
        sparsity: Atoms per signal for the default coder, or the subspace dimension for "gpca".
        learner: "ksvd", "exact_ksvd" and "mod" alternate between `coder` and an atom update.
            "paddle" finds l1 codes and also returns a dual. "gpca" returns the bases of up to
            atom_count // sparsity subspaces. "direct" returns normalised training signals, and is
            the only learner whose atoms may copy them.
        coder: Sparse coder of the alternating learners, called on batches of the non-zero signals
            in their original units. The default, OMP whose sparsity increases gradually to
            `sparsity`, learns fastest.
        rounds: Number of passes over the signals.
        generator: Source of randomness.
        weight: Weight of the l1 term of "paddle", for signals of about unit norm.
        min_distance: For "direct", the minimum distance between unit atoms, in [0, √2).
        start: Initial atoms, (K, n), which override `atom_count`. Unused by "gpca" and "direct".

    Returns:
        The dictionary, with `dual` set for "paddle".

    Raises:
        InputError: If an option is invalid, or the signals are too few or not finite.
    """
    signals = drop_zero_signals(validate_rows(signals))
    run = _LearningRun(
        atom_count, sparsity, learner, coder, rounds, generator, weight, min_distance
    )
    with torch.autocast(signals.device.type, enabled=False):
        return run.learn_single(signals, _validate_start_atoms(start, signals))


@torch.no_grad()
def learn_pair(
    low: Tensor,
    high: Tensor,
    atom_count: int,
    sparsity: int,
    *,
    coupling: Coupling = "regression",
    learner: Learner = "ksvd",
    coder: Coder | None = None,
    rounds: int,
    generator: torch.Generator,
    weight: float = 0.1,
    min_distance: float = 0.1,
    start: Tensor | None = None,
) -> Dictionary:
    """Minimise ||X - ZD||² and ||Y - ZH||² over low atoms D, high atoms H and shared codes Z.

    Args:
        low: Input signals X, (N, n). Pairs with a zero input are ignored.
        high: Paired target signals Y, (N, m).
        atom_count: Number of atoms K. "gpca" and "direct" may return fewer.
        sparsity: Atoms per signal for the default coder, or the subspace dimension for "gpca".
        coupling: "regression" learns D from X alone, then solves for H on the codes of `coder`.
            "stacked" learns from X and Y concatenated, scaled to equal energy and jointly to the
            RMS norm of X. PADDLE's dual then acts on X alone, and "direct" selects sample pairs.
        learner: Learning algorithm, as in `learn_dictionary`.
        coder: Sparse coder, as in `learn_dictionary`.
        rounds: Number of passes over the signals.
        generator: Source of randomness.
        weight: Weight of the l1 term of "paddle", for signals of about unit norm.
        min_distance: For "direct", the minimum distance between unit atoms, in [0, √2).
        start: Initial low atoms, (K, n), as in `learn_dictionary`.

    Returns:
        The dictionary, with D as `atoms`, (K, n), and H as `high`, (K, m).

    Raises:
        InputError: If an option is invalid, or the signals are too few, unpaired or not finite.
    """
    _check_choice("coupling", coupling, get_args(Coupling))
    low, high = validate_pairs(low, high)
    check_signal_count(low, 1)
    run = _LearningRun(
        atom_count, sparsity, learner, coder, rounds, generator, weight, min_distance
    )
    with torch.autocast(low.device.type, enabled=False):
        learn_coupled = (
            run.learn_regression_pair if coupling == "regression" else run.learn_stacked_pair
        )
        pair, high_atoms = learn_coupled(low, high, _validate_start_atoms(start, low))
        if learner != "direct":
            high_atoms = perturb_copied_rows(high_atoms, high, generator)
        return replace(pair, high=high_atoms)


def ksvd(
    signals: Tensor, atom_count: int, sparsity: int, *, rounds: int, generator: torch.Generator
) -> Tensor:
    """Minimise ||X - ZD||² over unit atoms D and sparse codes Z by approximate K-SVD.

    Each round codes by OMP, refits the atoms sequentially by one power iteration, and replaces
    duplicate and rarely used atoms.

    Args:
        signals: Real or complex training signals X, (N, n).
        atom_count: Number of atoms.
        sparsity: Maximum number of atoms per signal.
        rounds: Number of passes over the signals.
        generator: Source of randomness.

    Returns:
        Unit atoms, (atom_count, n). For n ≥ 8, none is a copy of a training signal.
    """
    return learn_dictionary(signals, atom_count, sparsity, rounds=rounds, generator=generator).atoms


@dataclass(frozen=True)
class _LearningRun:
    """The validated options of one call to a learner, and the steps that use them."""

    atom_count: int
    sparsity: int
    learner: Learner
    coder: Coder | None
    rounds: int
    generator: torch.Generator
    weight: float
    min_distance: float

    def __post_init__(self) -> None:
        _check_choice("learner", self.learner, get_args(Learner))
        check_sparsity(self.sparsity, self.atom_count)
        if self.rounds < 0:
            raise InputError(f"rounds is {self.rounds}; it must be zero or more.")

    def learn_single(self, signals: Tensor, start: Tensor | None) -> Dictionary:
        if self.learner == "direct":
            return Dictionary(normalise_rows(signals[self._select_samples(signals)])[0])
        learned = self._learn_atoms(signals, start, signals.shape[1])
        return replace(learned, atoms=perturb_copied_atoms(learned.atoms, signals, self.generator))

    def learn_regression_pair(
        self, low: Tensor, high: Tensor, start: Tensor | None
    ) -> tuple[Dictionary, Tensor]:
        learned = self.learn_single(low, start)
        return learned, self._fit_high_atoms(low, high, learned.atoms)

    def learn_stacked_pair(
        self, low: Tensor, high: Tensor, start: Tensor | None
    ) -> tuple[Dictionary, Tensor]:
        if self.learner == "direct":
            rows = self._select_samples(low)
            atoms, norms = normalise_rows(low[rows])
            return Dictionary(atoms), high[rows] / norms[:, None]
        low_length, high_gain = low.shape[1], compute_rms_norm(low) / compute_rms_norm(high)
        if start is not None:
            start = normalise_rows(
                torch.cat([start, high_gain * self._fit_high_atoms(low, high, start)], 1)
            )[0]
        learned = self._learn_atoms(
            torch.cat([low, high_gain * high], 1) / 2**0.5, start, low_length
        )
        # Both parts of an atom are divided by the same norm, so that they still share a code.
        atoms, norms = normalise_rows(learned.atoms[:, :low_length])
        dual = None if learned.dual is None else learned.dual * norms[:, None]
        pair = Dictionary(perturb_copied_atoms(atoms, low, self.generator), dual)
        return pair, learned.atoms[:, low_length:] / (high_gain * norms[:, None])

    def _learn_atoms(self, signals: Tensor, start: Tensor | None, input_length: int) -> Dictionary:
        generator = self.generator
        if self.learner == "gpca":
            subspace_count = self.atom_count // self.sparsity
            subspaces = gpca(
                signals, subspace_count, self.sparsity, rounds=self.rounds, generator=generator
            )
            atoms = subspaces.bases.flatten(0, 1)
            return Dictionary(atoms[~find_duplicate_atoms(atoms)])
        if start is None:
            check_signal_count(signals, self.atom_count)
        atoms = initialise_atoms(signals, self.atom_count, generator) if start is None else start
        check_sparsity(self.sparsity, len(atoms))
        rounds = self.rounds if len(signals) else 0
        if self.learner == "paddle":
            return paddle(
                signals,
                atoms,
                weight=self.weight,
                rounds=rounds,
                generator=generator,
                input_length=input_length,
            )
        if rounds == 0:
            return Dictionary(atoms)
        minimise = partial(
            run_alternating_minimisation,
            rounds=rounds,
            generator=generator,
            resumed=start is not None,
        )
        return Dictionary(
            minimise(signals, atoms, _ATOM_UPDATES[self.learner], self.coder, self.sparsity)
        )

    def _select_samples(self, signals: Tensor) -> Tensor:
        rows = select_spaced_samples(signals, self.atom_count, self.min_distance, self.generator)
        if len(rows) < self.sparsity:
            raise InputError(
                f"{len(rows)} distinct non-zero training signals are too few for sparsity "
                f"{self.sparsity}; add data or lower min_distance."
            )
        return rows

    def _fit_high_atoms(self, low: Tensor, high: Tensor, atoms: Tensor) -> Tensor:
        codes = code_in_chunks(self.coder or partial(omp, sparsity=self.sparsity), low, atoms)
        return fit_atoms(codes, high, len(atoms), ridge=1e-4)


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; choose one of {', '.join(choices)}.")


def _validate_start_atoms(start: Tensor | None, signals: Tensor) -> Tensor | None:
    if start is None:
        return None
    start = validate_rows(start, "start atoms")
    if start.shape[1] != signals.shape[1] or (start.is_complex() and not signals.is_complex()):
        raise InputError(
            f"start atoms of length {start.shape[1]} ({start.dtype}) do not match signals of "
            f"length {signals.shape[1]} ({signals.dtype})."
        )
    if not (len(start) and start.any(1).all()):
        raise InputError("start must have at least one atom and no zero atom.")
    return normalise_rows(start.to(signals))[0]
