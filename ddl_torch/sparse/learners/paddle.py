"""PADDLE (Basso et al.): a dictionary learned together with its linear dual."""

from collections.abc import Callable

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.solvers.regression import RidgeRegression
from ddl_torch.sparse.ista_coder import soft_threshold
from ddl_torch.sparse.learners.atom_initialisation import find_duplicate_atoms, replace_atoms
from ddl_torch.sparse.learners.dictionary import Dictionary
from ddl_torch.sparse.learners.training_set import split_into_random_batches
from ddl_torch.sparse.validation import normalise_rows

_CODING_STEPS, _FITTING_STEPS = 20, 50
_ROW_CHUNK_SIZE = 512
# The batch size is this many signals per atom.
_SIGNALS_PER_ATOM = 16


def paddle(
    signals: Tensor,
    atoms: Tensor,
    *,
    weight: float,
    rounds: int,
    generator: torch.Generator,
    input_length: int,
) -> Dictionary:
    """Minimise ||X - ZD||²/n + ||Z - XCᴴ||²/K + (2·weight/K)||Z||₁ over Z, D and C.

    Codes Z, atoms D and dual C take proximal gradient steps alternately. During the optimisation,
    the rows of D and of C are constrained to the unit ball.

    Args:
        signals: Non-zero training signals X, (N, n).
        atoms: Initial atoms, (K, n).
        weight: Non-negative weight of the l1 term.
        rounds: Number of passes over the signals.
        generator: Source of randomness for batches and replacement atoms.
        input_length: Number of leading entries of a signal on which the dual acts.

    Returns:
        Unit atoms, (K, n), with the correspondingly rescaled dual, (K, input_length).

    Raises:
        InputError: If `weight` is negative, not finite, or so large that all codes are zero.
    """
    if not 0 <= weight < torch.inf:
        raise InputError(f"weight is {weight}; it must be zero or positive.")
    dual = project_to_unit_ball(torch.linalg.pinv(atoms[:, :input_length], rtol=1e-3).mH)
    has_nonzero_code = rounds == 0
    for remaining_rounds in reversed(range(rounds)):
        # The last round is a single batch, so that the result fits all signals.
        batch_size = _SIGNALS_PER_ATOM * len(atoms) if remaining_rounds else len(signals)
        for batch in split_into_random_batches(signals, batch_size, generator):
            synthesis, analysis = RidgeRegression(), RidgeRegression()
            lipschitz, residual_norms = float(torch.linalg.matrix_norm(atoms, 2)) ** 2, []
            for chunk in batch.split(_ROW_CHUNK_SIZE):
                codes = _compute_codes(
                    chunk, atoms, chunk[:, :input_length] @ dual.mH, weight, lipschitz
                )
                synthesis.add(codes, chunk)
                analysis.add(chunk[:, :input_length], codes)
                residual_norms.append(torch.linalg.vector_norm(chunk - codes @ atoms, dim=1))
            atoms = _run_projected_gradient(synthesis, atoms, project_to_unit_ball)
            dual = _run_projected_gradient(
                analysis, dual.mH, lambda columns: project_to_unit_ball(columns.T).T
            ).mH
            has_nonzero_code = has_nonzero_code or bool(synthesis.gram.any())
        if remaining_rounds:
            replace_atoms(
                atoms, find_duplicate_atoms(atoms), batch, torch.cat(residual_norms), generator
            )
    if not has_nonzero_code:
        raise InputError(
            f"weight {weight} makes every code zero; lower it, or scale the signals to unit length."
        )
    atoms, norms = normalise_rows(atoms)
    return Dictionary(atoms, (dual * norms[:, None]).resolve_conj())


def project_to_unit_ball(rows: Tensor) -> Tensor:
    """Project each row onto the Euclidean unit ball.

    Args:
        rows: Real or complex matrix, (N, n).

    Returns:
        The rows, (N, n), with norms above 1 scaled down to 1.
    """
    return rows / torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=1)


def _compute_codes(
    signals: Tensor, atoms: Tensor, linear_codes: Tensor, weight: float, lipschitz: float
) -> Tensor:
    """Compute sparse codes (N, K) that fit `signals` and stay near `linear_codes`."""
    coupling_weight = atoms.shape[1] / len(atoms)
    step_size = 1 / (lipschitz + coupling_weight)
    offset = step_size * (signals @ atoms.mH + coupling_weight * linear_codes)

    def apply_proximal_step(codes: Tensor) -> Tensor:
        gradient_step = torch.add(offset, codes, alpha=1 - step_size * coupling_weight)
        gradient_step.addmm_(codes @ atoms, atoms.mH, alpha=-step_size)
        return soft_threshold(gradient_step, step_size * coupling_weight * weight)

    return _iterate_with_momentum(apply_proximal_step, linear_codes, _CODING_STEPS)


def _run_projected_gradient(
    problem: RidgeRegression, initial_value: Tensor, project: Callable[[Tensor], Tensor]
) -> Tensor:
    """Take accelerated projected gradient steps on a least-squares problem."""
    lipschitz = torch.linalg.eigvalsh(problem.gram)[-1]
    if lipschitz <= 0:
        return initial_value
    gram, moments = (
        (x / lipschitz).to(initial_value.dtype) for x in (problem.gram, problem.moments)
    )
    return _iterate_with_momentum(
        lambda x: project(x + moments - gram @ x), initial_value, _FITTING_STEPS
    )


def _iterate_with_momentum(
    apply_step: Callable[[Tensor], Tensor], initial_value: Tensor, step_count: int
) -> Tensor:
    current = extrapolated = initial_value
    for index in range(step_count):
        previous, current = current, apply_step(extrapolated)
        extrapolated = torch.lerp(current, previous, -index / (index + 3))
    return current
