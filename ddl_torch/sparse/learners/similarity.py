"""Blockwise cosine similarity between rows, which ignores their norms and phases."""

import torch
from torch import Tensor

from ddl_torch.sparse.learners.training_set import compute_row_peaks
from ddl_torch.sparse.validation import normalise_rows

_ROW_BLOCK_SIZE = 1024


def compute_max_cosines(atoms: Tensor, rows: Tensor) -> Tensor:
    """Compute each atom's largest absolute cosine with any row.

    Args:
        atoms: Unit atoms, (K, n).
        rows: Rows of any norm, (N, n).

    Returns:
        The maxima, (K,), which are 0 if N is 0.
    """
    max_cosines = atoms.real.new_zeros(len(atoms))
    for start in range(0, len(rows), _ROW_BLOCK_SIZE):
        max_cosines = torch.maximum(
            max_cosines,
            compute_row_peaks(atoms @ normalise_rows(rows[start : start + _ROW_BLOCK_SIZE])[0].mH),
        )
    return max_cosines


def select_distinct_rows(rows: Tensor, max_cosine: float, max_count: int) -> Tensor:
    """Greedily select, in order, the rows that are not similar to an earlier selected row.

    Args:
        rows: Rows of any norm, (N, n).
        max_cosine: Largest absolute cosine allowed between two selected rows.
        max_count: Maximum number of rows to select.

    Returns:
        Boolean mask of the selected rows, (N,).
    """
    selected_mask = torch.zeros(len(rows), dtype=torch.bool, device=rows.device)
    selected_rows = rows[:0]
    for block, block_mask in zip(
        rows.split(_ROW_BLOCK_SIZE), selected_mask.split(_ROW_BLOCK_SIZE), strict=True
    ):
        block = normalise_rows(block)[0]
        block_mask.copy_(compute_max_cosines(block, selected_rows) <= max_cosine)
        is_similar = ((block @ block.mH).abs() > max_cosine).tril_(-1)
        # A rejected row must not exclude the rows similar to it, so decide sequentially.
        for row in (is_similar.any(1) & block_mask).nonzero()[:, 0].tolist():
            block_mask[row] = ~(is_similar[row] & block_mask).any()
        block_mask &= block_mask.cumsum(0) <= max_count - len(selected_rows)
        selected_rows = torch.cat([selected_rows, block[block_mask]])
        if len(selected_rows) == max_count:
            break
    return selected_mask
