"""Dart throwing for Poisson-disc masks."""

import numpy as np

from ddl_torch._jit.compilation import kernel


@kernel()
def sample_poisson_disc(order: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Accept each candidate that lies outside the discs of all candidates accepted before it.

    Args:
        order: (n,) flat indices of the candidates, in the order in which they are tested.
        radii: (H, W) exclusion radius at each grid point, in samples.

    Returns:
        The accepted flat indices, in the same order.
    """
    height, width = radii.shape
    covered, accepted = np.zeros(radii.shape, np.bool_), np.zeros(len(order), np.bool_)
    for position, flat_index in enumerate(order):
        row, column = divmod(flat_index, width)
        if covered[row, column]:
            continue
        accepted[position], radius = True, radii[row, column]
        half_width = int(radius)
        for y in range(max(0, row - half_width), min(height, row + half_width + 1)):
            for x in range(max(0, column - half_width), min(width, column + half_width + 1)):
                covered[y, x] |= (y - row) ** 2 + (x - column) ** 2 < radius**2
    return order[accepted]
