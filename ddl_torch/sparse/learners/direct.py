"""The direct method, whose atoms are training signals: such a dictionary holds patient pixels."""

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.sparse.learners.similarity import select_distinct_rows
from ddl_torch.sparse.learners.training_set import draw_permutation
from ddl_torch.sparse.validation import get_rounding_floor


def select_spaced_samples(
    signals: Tensor, atom_count: int, min_distance: float, generator: torch.Generator
) -> Tensor:
    """Select random signals that are at least `min_distance` apart.

    The distance is Euclidean, between unit-norm signals, and minimised over sign or phase, because
    a coder cannot distinguish multiples of an atom.

    Args:
        signals: Non-zero signals, (N, n).
        atom_count: Maximum number of signals to select.
        min_distance: Minimum distance between selected signals, in [0, √2).
        generator: Source of randomness for the selection order.

    Returns:
        Up to `atom_count` row indices into `signals`.
    """
    if not 0 <= min_distance < 2**0.5:
        raise InputError(f"min_distance is {min_distance}; it must be in [0, √2).")
    max_cosine = 1 - max(min_distance**2 / 2, get_rounding_floor(signals.dtype))
    order = draw_permutation(signals, generator)
    return order[select_distinct_rows(signals[order], max_cosine, atom_count)]
