"""The overcomplete discrete cosine dictionary."""

import math
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.sparse.validation import normalise_rows


def dct_dictionary(shape: tuple[int, ...], atom_count: int) -> Tensor:
    """Build separable cosine atoms for flattened patches or blocks.

    Args:
        shape: Patch shape, with any number of axes.
        atom_count: Requested number of atoms. The actual number K is the nearest one that
            oversamples all axes about equally, and is at least prod(shape).

    Returns:
        Unit float32 atoms, (K, prod(shape)). All but the first have zero mean. For
        K = prod(shape), they are the orthonormal DCT-II basis.
    """
    if not shape or min(shape) < 1:
        raise InputError(f"the patch shape is {shape}; every side must be at least 1.")
    # Two samples admit only a mean and a difference, so more cosines there would be repeats.
    oversampled_axis_count = sum(side > 2 for side in shape)
    oversampling = max(1, atom_count / math.prod(shape)) ** (1 / max(1, oversampled_axis_count))
    count_options = [
        (math.floor(side * oversampling), math.ceil(side * oversampling)) if side > 2 else (side,)
        for side in shape
    ]
    counts = min(product(*count_options), key=lambda counts: abs(math.prod(counts) - atom_count))
    return reduce(torch.kron, map(_build_cosine_atoms, shape, counts, strict=False)).float()


def _build_cosine_atoms(length: int, count: int) -> Tensor:
    frequencies = torch.arange(count, dtype=torch.float64) * (math.pi / count)
    cosines = torch.outer(frequencies, torch.arange(length) + 0.5).cos()
    cosines[1:] -= cosines[1:].mean(1, keepdim=True)
    return normalise_rows(cosines)[0]
