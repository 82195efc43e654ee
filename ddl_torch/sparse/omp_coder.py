"""Orthogonal matching pursuit."""

import torch
from torch import Tensor

from ddl_torch._utils.devices import copy_to_device, disable_autocast, has_triton
from ddl_torch.sparse._kernels.omp_torch import run_omp_torch
from ddl_torch.sparse.codes import SparseCodes
from ddl_torch.sparse.prepared_atoms import PreparedAtoms, has_cpu_kernels, prepare_unit_atoms
from ddl_torch.sparse.validation import check_non_negative, check_sparsity


@torch.no_grad()
def omp(
    signals: Tensor,
    atoms: Tensor | PreparedAtoms,
    sparsity: int,
    *,
    tolerance: float | Tensor | None = None,
    order_recursive: bool = False,
    mask: Tensor | None = None,
) -> SparseCodes:
    """Greedily minimise ||x - zD|| over codes z with at most `sparsity` non-zero entries.

    A signal stops early once it meets `tolerance`, or when no linearly independent atom can reduce
    its residual.

    Args:
        signals: Real or complex signals x, (N, n).
        atoms: Real or complex dictionary D, (K, n). The atoms need not have unit norm.
        sparsity: Maximum number of atoms per signal, from 1 to K.
        tolerance: Residual norm at which a signal stops, in the units of `signals`: a scalar, or
            (N,). None means 0.
        order_recursive: Whether to select the atom that reduces the residual most, which costs
            more, instead of the atom that correlates best with the residual.
        mask: Boolean, (N, n), true at the known entries. Atoms are normalised and residuals are
            measured on these entries only. The other entries of `signals` are ignored.

    Returns:
        Codes with `sparsity` slots, without gradients. A non-finite signal gets NaN values.
    """
    signals, mask = torch.as_tensor(signals), None if mask is None else torch.as_tensor(mask)
    unit_dictionary = prepare_unit_atoms(atoms, signals)
    check_sparsity(sparsity, len(unit_dictionary.rows))
    tolerances = _broadcast_tolerance(
        0 if tolerance is None else tolerance, len(signals), unit_dictionary.norms
    )
    if mask is not None and (mask.dtype != torch.bool or mask.shape != signals.shape):
        raise ValueError(
            f"mask must have dtype bool and the signals' shape {tuple(signals.shape)}, "
            f"got {mask.dtype} and {tuple(mask.shape)}"
        )

    run_backend, row_size = run_omp_torch, len(unit_dictionary.rows) + sparsity * signals.shape[1]
    if has_cpu_kernels(signals):
        from ddl_torch.sparse._kernels.omp_cpu import run_omp_cpu

        run_backend, row_size = run_omp_cpu, signals.shape[1]
    elif has_triton(signals.device) and not unit_dictionary.rows.is_complex():
        from ddl_torch.sparse._kernels.omp_triton import MAX_SIGNAL_LENGTH, run_omp_triton

        run_backend = (
            run_omp_triton if max(signals.shape[1], sparsity) <= MAX_SIGNAL_LENGTH else run_backend
        )
    codes = SparseCodes.zeros(len(signals), sparsity, unit_dictionary.rows)
    with disable_autocast(signals.device):
        for row_slice, chunk in unit_dictionary.iterate_chunks(signals, row_size):
            chunk_mask = None if mask is None else mask[row_slice].to(signals.device)
            out = SparseCodes(codes.indices[row_slice], codes.values[row_slice])
            run_backend(
                chunk, unit_dictionary, tolerances[row_slice], chunk_mask, order_recursive, out
            )
    return codes


def _broadcast_tolerance(tolerance: float | Tensor, signal_count: int, like: Tensor) -> Tensor:
    tolerances = torch.as_tensor(tolerance, dtype=like.dtype).detach()
    if tolerances.shape not in ((), (1,), (signal_count,)):
        raise ValueError(
            f"tolerance must be a scalar or have one value per signal, ({signal_count},), "
            f"got {tuple(tolerances.shape)}"
        )
    check_non_negative("tolerance", tolerances)
    return copy_to_device(tolerances, like).expand(signal_count)
