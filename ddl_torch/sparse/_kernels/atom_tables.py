"""Memory layout of a dictionary for the CPU kernels, which use real arithmetic only.

A complex vector is stored as interleaved real and imaginary parts. A complex atom d becomes two
real atoms, its "parts" d and i·d, whose coefficients are the real and imaginary parts of d's.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ddl_torch._jit.simd import LANES
from ddl_torch.sparse.validation import get_rounding_floor

# At this size the Gram matrix takes 256 MB in single precision.
_MAX_GRAM_ROWS = 8192


class Tables(NamedTuple):
    """Unit atoms as real arrays.

    K is padded to a multiple of `LANES` with zero atoms, which are never selected.

    Attributes:
        rows: The atoms, (parts·K, n padded to `LANES`): all first parts, then all second parts.
        panels: The rows transposed in groups of `LANES`, (parts·K / LANES, n, LANES).
        norms: Original atom norms, (K,).
        relative_norms: The norms divided by the largest, (K,), with 0 for a zero atom.
        gram: Gram matrix of the rows, (parts·K, parts·K), or (0, 0) if that would be too large.
        rounding_floor: Value below which an inner product of unit vectors is rounding error.
    """

    rows: np.ndarray
    panels: np.ndarray
    norms: np.ndarray
    relative_norms: np.ndarray
    gram: np.ndarray
    rounding_floor: float


def build_tables(atoms: Tensor, norms: Tensor, relative_norms: Tensor) -> Tables:
    """Build the lookup tables of a dictionary.

    Args:
        atoms: Real or complex unit atoms on the CPU, (K, n).
        norms: Their original norms, (K,).
        relative_norms: The norms divided by the largest, (K,).

    Returns:
        The padded real arrays.
    """
    padding_count = -len(atoms) % LANES
    atoms = pad(atoms, (0, 0, 0, padding_count))
    rows = view_as_real_rows(torch.cat([atoms, 1j * atoms]) if atoms.is_complex() else atoms)
    gram = rows @ rows.T if len(rows) <= _MAX_GRAM_ROWS else rows.new_empty(0, 0)
    return Tables(
        pad(rows, (0, -rows.shape[1] % LANES)).numpy(),
        rows.unflatten(0, (-1, LANES)).mT.contiguous().numpy(),
        pad(norms, (0, padding_count), value=1).numpy(),
        pad(relative_norms, (0, padding_count)).numpy(),
        gram.numpy(),
        get_rounding_floor(atoms.dtype),
    )


def view_as_real_rows(rows: Tensor) -> Tensor:
    """View a matrix as contiguous real rows, without a copy if it is already contiguous.

    Args:
        rows: Real or complex matrix, (N, n).

    Returns:
        (N, n) for real input, or (N, 2·n) with interleaved real and imaginary parts.
    """
    rows = rows.contiguous()
    return torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows
