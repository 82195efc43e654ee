"""The lasso, solved by Goldfarb and Idnani's active-set method on the dual problem.

Every active atom's correlation with the residual equals the weight. The atom whose correlation
exceeds the weight most enters: its coefficient grows, and the other coefficients change to keep
their correlations constant, until its correlation also equals the weight. An atom whose
coefficient reaches zero during this step leaves the set.

An entering atom is multiplied by the sign or phase of its correlation, so coefficients are real
and positive. A complex atom enters repeatedly with refined phases, and its entries are summed.

The rounding error of a correlation grows with the coefficients, and fitting it would make them
diverge. The entry test therefore allows for it, and the weight is clamped to the rounding floor.
"""

import torch
from torch import Tensor

from ddl_torch._utils.devices import disable_autocast
from ddl_torch.sparse._kernels.lasso_torch import solve_lasso_torch
from ddl_torch.sparse.codes import SparseCodes
from ddl_torch.sparse.prepared_atoms import PreparedAtoms, has_cpu_kernels, prepare_unit_atoms
from ddl_torch.sparse.validation import check_non_negative

# Far more than a solution needs. The limit terminates cycles caused by rounding error.
_MAX_STEPS_PER_SLOT = 100


@torch.no_grad()
def lasso(
    signals: Tensor, atoms: Tensor | PreparedAtoms, weight: float, *, tolerance: float = 1e-4
) -> SparseCodes:
    """Minimise ½||x - zD||² + weight·||z||₁ over codes z.

    Args:
        signals: Real or complex signals x, (N, n).
        atoms: Real or complex dictionary D, (K, n). The atoms need not have unit norm.
        weight: Non-negative scalar weight of the l1 term.
        tolerance: A signal has converged once no atom's correlation with its residual exceeds
            weight·(1 + tolerance), which puts its objective within that fraction of the minimum.
            In single precision, rounding limits the fraction to about 2e-6·||x||·||d|| / weight.

    Returns:
        Codes with as many slots as the densest code needs, without gradients. A non-finite
        signal gets NaN values.
    """
    signals = torch.as_tensor(signals)
    unit_dictionary = prepare_unit_atoms(atoms, signals)
    if torch.as_tensor(weight).numel() != 1:
        raise ValueError("weight must be a scalar; `fista` accepts one weight per signal or atom.")
    check_non_negative("weight", weight)
    check_non_negative("tolerance", tolerance)
    # One slot per independent real direction, plus one for the entering atom.
    capacity = min(unit_dictionary.rows.shape) * (1 + unit_dictionary.rows.is_complex()) + 1
    max_steps = _MAX_STEPS_PER_SLOT * capacity

    solve, row_size = solve_lasso_torch, len(unit_dictionary.rows) + capacity * signals.shape[1]
    if has_cpu_kernels(signals):
        from ddl_torch.sparse._kernels.lasso_cpu import solve_lasso_cpu

        solve, row_size = solve_lasso_cpu, 4 * capacity
    chunk_codes = []
    with disable_autocast(signals.device):
        for _, chunk in unit_dictionary.iterate_chunks(signals, row_size):
            codes = solve(
                chunk, unit_dictionary, float(weight), float(tolerance), capacity, max_steps
            )
            chunk_codes.append(
                _merge_duplicate_atoms(codes) if codes.values.is_complex() else codes
            )
    return SparseCodes.concatenate(chunk_codes, unit_dictionary.rows)


def _merge_duplicate_atoms(codes: SparseCodes) -> SparseCodes:
    """Sum the coefficients of repeated atoms, so that each atom occupies one slot."""
    indices, order = codes.indices.where(codes.values != 0, -1).sort(1, descending=True)
    slots = (indices.diff(dim=1, prepend=indices[:, :1]) != 0).cumsum(1)
    values = torch.zeros_like(codes.values).scatter_add_(1, slots, codes.values.gather(1, order))
    indices = torch.zeros_like(indices).scatter_(1, slots, indices.clamp(min=0))
    slot_count = max(1, int(values.any(0).sum()))
    return SparseCodes(indices[:, :slot_count], values[:, :slot_count])
