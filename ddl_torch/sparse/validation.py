"""Validation and normalisation of matrices whose rows are signals or atoms."""

import torch
from torch import Tensor

from ddl_torch.errors import InputError


def resolve_common_dtype(signals: Tensor, atoms: Tensor) -> torch.dtype:
    """Determine the dtype, of at least single precision, that represents both signals and atoms.

    Args:
        signals: Signals, (N, n).
        atoms: Dictionary, (K, n).

    Returns:
        The promoted real or complex dtype.

    Raises:
        ValueError: If the arguments are not matrices with equal row length.
    """
    if signals.ndim != 2 or atoms.ndim != 2 or signals.shape[1] != atoms.shape[1]:
        raise ValueError(
            f"signals (N, n) and atoms (K, n) must be matrices with equal row length n, "
            f"got {tuple(signals.shape)} and {tuple(atoms.shape)}"
        )
    return torch.promote_types(torch.promote_types(signals.dtype, atoms.dtype), torch.float32)


def cast_to_common_dtype(signals: Tensor, atoms: Tensor) -> tuple[Tensor, Tensor]:
    """Cast signals and atoms to their common dtype, on the signals' device.

    Args:
        signals: Tensor or array, (N, n).
        atoms: Tensor or array, (K, n).

    Returns:
        The signals and the atoms, in at least single precision.
    """
    signals, atoms = torch.as_tensor(signals), torch.as_tensor(atoms)
    dtype = resolve_common_dtype(signals, atoms)
    return signals.to(dtype), atoms.to(signals.device, dtype)


def check_atoms(atoms: Tensor) -> None:
    """Check that a dictionary is a finite, non-empty matrix.

    Args:
        atoms: Dictionary, (K, n).

    Raises:
        ValueError: If `atoms` is not a non-empty matrix.
        InputError: If `atoms` contains NaN or infinite values.
    """
    if atoms.ndim != 2 or atoms.numel() == 0:
        raise ValueError(f"atoms must be a non-empty matrix (K, n), got {tuple(atoms.shape)}")
    if not atoms.isfinite().all():
        raise InputError("the dictionary holds NaN or infinite values; learn it again.")


def check_non_negative(name: str, value: Tensor | float) -> None:
    """Check that a parameter is non-negative.

    Args:
        name: Parameter name for the error message.
        value: Scalar or tensor to check.

    Raises:
        InputError: If any element is negative or NaN.
    """
    if not torch.as_tensor(value >= 0).all():
        raise InputError(f"{name} is negative or NaN; it must be at least 0.")


def check_sparsity(sparsity: int, atom_count: int) -> None:
    """Check that a sparsity is feasible for a dictionary.

    Args:
        sparsity: Maximum number of non-zero coefficients per code.
        atom_count: Number of atoms in the dictionary.

    Raises:
        InputError: If `sparsity` is not in [1, atom_count].
    """
    if not 1 <= sparsity <= atom_count:
        raise InputError(
            f"sparsity is {sparsity}; it must be between 1 and the number of atoms, {atom_count}."
        )


def get_rounding_floor(dtype: torch.dtype) -> float:
    """Get the rounding-error level of an inner product or a squared pivot of unit vectors.

    Args:
        dtype: Real or complex floating-point dtype.

    Returns:
        16 times the machine epsilon of `dtype`.
    """
    return 16 * torch.finfo(dtype).eps


FLOAT64_ROUNDING_FLOOR = get_rounding_floor(torch.float64)
# For unit vectors, a smaller l1 weight admits atoms whose squared pivot is below that floor.
MIN_L1_WEIGHT = FLOAT64_ROUNDING_FLOOR**0.5


def compute_squared_magnitude(x: Tensor) -> Tensor:
    """Compute |x|² element-wise.

    Args:
        x: Real or complex tensor.

    Returns:
        A real tensor with the shape of `x`.
    """
    # Several times faster than a complex abs, which takes a guarded square root.
    return (x.real * x.real).addcmul_(x.imag, x.imag) if x.is_complex() else x * x


def normalise_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Scale each row to unit Euclidean norm.

    Args:
        rows: Real or complex matrix, (N, n).

    Returns:
        The unit rows, (N, n), and their original norms, (N,). A zero row stays zero, with norm 1.
    """
    # Dividing by the peak first keeps the squares from overflowing or underflowing.
    peaks = rows.abs().amax(1, keepdim=True)
    peaks = torch.where(peaks == 0, 1, peaks)
    rows = rows / peaks
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    norms = torch.where(norms == 0, 1, norms)
    return rows / norms, (peaks * norms)[:, 0]
