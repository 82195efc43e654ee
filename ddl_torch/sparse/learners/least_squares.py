"""Linear maps between signals and their codes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.solvers import conjugate_gradient
from ddl_torch.solvers.regression import RidgeRegression
from ddl_torch.sparse.codes import SparseCodes, as_sparse
from ddl_torch.sparse.learners.training_set import compute_rms_norm, validate_rows
from ddl_torch.sparse.validation import compute_squared_magnitude

_ROW_CHUNK_SIZE = 4096
# Above this atom count, the normal equations are solved without their K x K matrix.
_MAX_GRAM_ATOMS = 2048


@torch.no_grad()
def fit_dual(signals: Tensor, codes: SparseCodes | Tensor, atom_count: int) -> Tensor:
    """Minimise ||Z - XCᴴ||² over the dual C, so that `signals @ dual.mH` approximates a coder.

    Args:
        signals: Signals X, (N, n).
        codes: Their codes Z: sparse, or dense with shape (N, atom_count).
        atom_count: Number of atoms in the dictionary.

    Returns:
        The dual C, (atom_count, n).
    """
    signals, codes = validate_rows(signals), as_sparse(codes)
    if not 0 < len(signals) == len(codes.values):
        raise InputError(
            f"there are {len(signals)} signals and {len(codes.values)} codes; "
            "the counts must be equal and at least 1."
        )
    validate_rows(codes.values, "codes")
    regression = RidgeRegression()
    for chunk_codes, rows in _iterate_chunks(codes, signals):
        regression.add(rows, chunk_codes.dense(atom_count))
    # The ridge only suppresses directions that contain just rounding error, like a removed mean.
    return regression.solve(ridge=1e-8).mH.resolve_conj().contiguous()


def fit_atoms(codes: SparseCodes, targets: Tensor, atom_count: int, ridge: float) -> Tensor:
    """Minimise ||Y - ZD||² + λ||D||² over the atoms D.

    Args:
        codes: Sparse codes Z of N signals.
        targets: Signals Y to fit, (N, m).
        atom_count: Number of atoms.
        ridge: λ as a multiple of the mean energy of an atom's coefficients.

    Returns:
        Unnormalised atoms, (atom_count, m).
    """
    if atom_count > _MAX_GRAM_ATOMS:
        return _fit_without_gram(codes, targets, atom_count, ridge)
    regression = RidgeRegression()
    for chunk_codes, rows in _iterate_chunks(codes, targets):
        # A dense product is faster once the slots exceed 1/16 of the atoms.
        if 16 * chunk_codes.values.shape[1] > atom_count:
            regression.add(chunk_codes.dense(atom_count), rows)
        else:
            regression.add_sparse(chunk_codes.indices, chunk_codes.values, atom_count, rows)
    return regression.solve(ridge)


def _fit_without_gram(codes: SparseCodes, targets: Tensor, atom_count: int, ridge: float) -> Tensor:
    """Solve by conjugate gradients, after scaling the normal equations to a unit diagonal."""
    code_scale, target_scale = compute_rms_norm(codes.values), compute_rms_norm(targets)
    indices, values = codes.indices, codes.values / code_scale
    energies = values.real.new_zeros(atom_count)
    energies.index_add_(0, indices.flatten(), compute_squared_magnitude(values).flatten())
    regularisation = ridge * energies.mean().clamp(min=1 / atom_count)
    preconditioner = (energies + regularisation).rsqrt()
    scaled_codes = SparseCodes(indices, values * preconditioner[indices])

    def apply_codes_adjoint(rows: Tensor) -> Tensor:
        sums = rows.new_zeros(atom_count, rows.shape[1])
        for index, value in zip(indices.T, scaled_codes.values.mH, strict=True):
            sums.index_add_(0, index, value[:, None] * rows)
        return sums.T

    def apply_normal_matrix(columns: Tensor) -> Tensor:
        return (
            apply_codes_adjoint(scaled_codes.synthesise(columns.T))
            + regularisation * preconditioner**2 * columns
        )

    solution = conjugate_gradient(
        apply_normal_matrix, apply_codes_adjoint(targets / target_scale), max_iterations=50
    )
    return (solution * preconditioner * (target_scale / code_scale)).T.contiguous()


def _iterate_chunks(codes: SparseCodes, rows: Tensor) -> Iterator[tuple[SparseCodes, Tensor]]:
    for start in range(0, len(rows), _ROW_CHUNK_SIZE):
        row_slice = slice(start, start + _ROW_CHUNK_SIZE)
        yield SparseCodes(codes.indices[row_slice], codes.values[row_slice]), rows[row_slice]
