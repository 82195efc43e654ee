"""Robust dual dictionaries (after Ji and Su), for inputs with a few grossly wrong entries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.solvers.regression import RidgeRegression
from ddl_torch.sparse.ista_coder import soft_threshold
from ddl_torch.sparse.learners.atom_initialisation import initialise_atoms, perturb_copied_rows
from ddl_torch.sparse.learners.paddle import project_to_unit_ball
from ddl_torch.sparse.learners.training_set import (
    check_signal_count,
    compute_rms_norm,
    validate_pairs,
    validate_rows,
)
from ddl_torch.sparse.validation import cast_to_common_dtype, normalise_rows

# The ALM penalty, for unit-norm signals. Above the maximum, steps only add rounding error.
_INITIAL_PENALTY, _PENALTY_GROWTH, _MAX_PENALTY = 2.0, 1.1, 1e5
_PREDICTION_ITERATIONS = 60
_ROW_CHUNK_SIZE = 4096


@dataclass(frozen=True, eq=False)
class RobustPair:
    """A dictionary pair that predicts outputs from inputs with sparse gross errors.

    Attributes:
        atoms: Input atoms A, (K, n), each in the unit ball.
        high: Output atoms B, (K, m).
        weight: Positive weight of the errors' l1 norm, relative to that of the codes.
    """

    atoms: Tensor
    high: Tensor
    weight: float

    def __post_init__(self) -> None:
        _check_weight(self.weight)

    @torch.no_grad()
    def separate(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Minimise ||r||₁ + weight·||e||₁ subject to x = rA + e, for each input x.

        Args:
            inputs: Finite input signals, (N, n).

        Returns:
            The dense codes r, (N, K), and the errors e, (N, n).
        """
        inputs, atoms = cast_to_common_dtype(validate_rows(inputs, "inputs"), self.atoms)
        unit_inputs, norms = normalise_rows(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            state = _AugmentedLagrangian(unit_inputs, len(atoms), inputs.shape[1], self.weight)
            for _ in range(_PREDICTION_ITERATIONS):
                state.update_codes(atoms)
                state.update_multipliers(atoms)
        return state.sparse_codes * norms[:, None], state.errors * norms[:, None]

    def predict(self, inputs: Tensor) -> Tensor:
        """Predict the paired outputs from the codes that `separate` finds.

        Args:
            inputs: Finite input signals, (N, n).

        Returns:
            Outputs, (N, m).
        """
        codes = (self.separate(chunk)[0] for chunk in inputs.split(_ROW_CHUNK_SIZE))
        return torch.cat([chunk @ self.high.to(chunk) for chunk in codes])


@torch.no_grad()
def learn_robust_pair(
    inputs: Tensor,
    outputs: Tensor,
    atom_count: int,
    *,
    weight: float = 1.0,
    rounds: int,
    generator: torch.Generator,
) -> RobustPair:
    """Minimise ||R||₁ + weight·||E||₁ subject to X = RA + E and Y = RB, by inexact ALM.

    X and Y are scaled to an RMS norm of 1, and each row of A and B is constrained to the unit ball.
    The codes R depend on Y, unlike those of a prediction, so B is finally refitted to codes of X
    alone. The method allocates several dense (N, atom_count) matrices.

    Args:
        inputs: Input signals X, (N, n), which may contain gross errors.
        outputs: Paired output signals Y, (N, m), without gross errors.
        atom_count: Number of atoms.
        weight: Dimensionless cost of an error entry relative to a coefficient, typically 0.5 to 2.
        rounds: Number of ALM iterations. About 60 satisfy the constraints.
        generator: Source of randomness.

    Returns:
        The learned pair.

    Raises:
        InputError: If an option is invalid, or the signals are too few, unpaired or not finite.
    """
    _check_weight(weight)
    inputs, outputs = validate_pairs(inputs, outputs)
    if atom_count < 1:
        raise InputError(f"atom_count is {atom_count}; it must be at least 1.")
    check_signal_count(inputs, atom_count)
    input_length, rms_norms = inputs.shape[1], (compute_rms_norm(inputs), compute_rms_norm(outputs))
    signals = torch.cat([inputs / rms_norms[0], outputs / rms_norms[1]], 1)
    with torch.autocast(inputs.device.type, enabled=False):
        atoms = initialise_atoms(signals, atom_count, generator)
        state = _AugmentedLagrangian(signals, atom_count, input_length, weight)
        for _ in range(rounds):
            state.update_codes(atoms)
            atoms = state.refit_atoms(atoms)
            state.update_multipliers(atoms)
        low = perturb_copied_rows(atoms[:, :input_length], inputs, generator)
        pair, regression = RobustPair(low, atoms[:, input_length:], weight), RidgeRegression()
        for x, y in zip(inputs.split(_ROW_CHUNK_SIZE), outputs.split(_ROW_CHUNK_SIZE), strict=True):
            regression.add(pair.separate(x)[0], y)
        high = perturb_copied_rows(regression.solve(ridge=1e-2), outputs, generator)
    return RobustPair(low, high, weight)


class _AugmentedLagrangian:
    """Inexact ALM for S = RD + [E 0] and R = J, with errors E in `input_length` columns of S.

    The l1 norm applies to the auxiliary variable J. The multipliers are stored divided by the
    penalty.
    """

    def __init__(self, signals: Tensor, atom_count: int, input_length: int, weight: float) -> None:
        self.signals, self.input_length, self.weight, self.penalty = (
            signals,
            input_length,
            weight,
            _INITIAL_PENALTY,
        )
        self.codes = self.sparse_codes = signals.new_zeros(len(signals), atom_count)
        self.errors = torch.zeros_like(signals[:, :input_length])
        self.fit_multiplier = torch.zeros_like(signals)
        self.copy_multiplier = torch.zeros_like(self.codes)

    def update_codes(self, atoms: Tensor) -> None:
        """Minimise over R, J and E sequentially."""
        # R fits the targets while staying near J. Woodbury's identity makes this an n x n solve.
        prox_centre = self.sparse_codes - self.copy_multiplier
        identity = torch.eye(atoms.shape[1], device=atoms.device)
        analysis = torch.linalg.solve(atoms.mH @ atoms + identity, atoms.mH)
        self.codes = torch.addmm(
            prox_centre, self._compute_targets() - prox_centre @ atoms, analysis
        )
        self.sparse_codes = soft_threshold(self.codes + self.copy_multiplier, 1 / self.penalty)
        residual = (self.signals + self.fit_multiplier)[:, : self.input_length]
        residual = residual - self.codes @ atoms[:, : self.input_length]
        self.errors = soft_threshold(residual, self.weight / self.penalty)

    def refit_atoms(self, atoms: Tensor) -> Tensor:
        """Take a damped least-squares step on D, and project both parts onto the unit ball."""
        regression = RidgeRegression()
        regression.add(self.codes, self._compute_targets() - self.codes @ atoms)
        atom_parts = (atoms + regression.solve(ridge=0.1)).tensor_split([self.input_length], 1)
        return torch.cat([project_to_unit_ball(part) for part in atom_parts], 1)

    def update_multipliers(self, atoms: Tensor) -> None:
        """Add the constraints' violations to their multipliers, and raise the penalty."""
        growth = min(_PENALTY_GROWTH, _MAX_PENALTY / self.penalty)
        self.fit_multiplier = (self._compute_targets() - self.codes @ atoms) / growth
        self.copy_multiplier.add_(self.codes).sub_(self.sparse_codes).div_(growth)
        self.penalty *= growth

    def _compute_targets(self) -> Tensor:
        targets = self.signals + self.fit_multiplier
        targets[:, : self.input_length] -= self.errors
        return targets


def _check_weight(weight: float) -> None:
    if not 0 < weight < torch.inf:
        raise InputError(f"weight is {weight}; it must be positive.")
