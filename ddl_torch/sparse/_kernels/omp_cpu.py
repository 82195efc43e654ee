"""Orthogonal matching pursuit on the CPU: kernel selection and conversion to NumPy arrays."""

import torch
from torch import Tensor

from ddl_torch._jit.compilation import run_in_parallel
from ddl_torch.sparse._kernels.atom_tables import view_as_real_rows
from ddl_torch.sparse._kernels.omp_gram import run_omp_gram
from ddl_torch.sparse._kernels.omp_residual import run_omp_residual
from ddl_torch.sparse.codes import SparseCodes
from ddl_torch.sparse.prepared_atoms import UnitAtoms


def run_omp_cpu(
    signals: Tensor,
    unit_dictionary: UnitAtoms,
    tolerances: Tensor,
    mask: Tensor | None,
    order_recursive: bool,
    out: SparseCodes,
) -> None:
    """Run OMP on one chunk of signals with the Numba kernels.

    The Gram kernel is used if there is a Gram matrix and no mask. The residual kernel codes the
    signals that it skips, and all other cases.

    Args:
        signals: CPU signals in the dictionary's dtype, (N, n).
        unit_dictionary: The normalised atoms.
        tolerances: Residual norm at which each signal stops, (N,).
        mask: True at the known entries, (N, n), or None if all are known.
        order_recursive: Whether to select the atom that reduces the residual most.
        out: Zero-initialised codes, (N, sparsity), filled in place.
    """
    tables = unit_dictionary.tables
    use_gram = mask is None and len(tables.gram) > 0
    if mask is None:
        mask = torch.empty(len(signals), 0, dtype=torch.bool)
    elif signals.is_complex():
        mask = mask.repeat_interleave(2, 1)
    per_signal_tensors = (
        view_as_real_rows(signals),
        tolerances,
        mask,
        out.indices,
        view_as_real_rows(out.values),
    )
    arrays = [x.contiguous().numpy() for x in per_signal_tensors]

    def code_range(start: int, stop: int) -> None:
        chunk = [x[start:stop] for x in arrays]
        if not use_gram:
            run_omp_residual(*chunk, tables, order_recursive)
        elif len(skipped_rows := run_omp_gram(*chunk, tables, order_recursive)):
            *inputs, indices, values = (x[skipped_rows] for x in chunk)
            indices[:] = values[:] = 0
            run_omp_residual(*inputs, indices, values, tables, order_recursive)
            chunk[-2][skipped_rows], chunk[-1][skipped_rows] = indices, values

    run_in_parallel(code_range, len(signals))
