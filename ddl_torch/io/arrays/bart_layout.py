"""The assignment of a scan's axes to BART's dimensions."""

from typing import NamedTuple


class Layout(NamedTuple):
    """The BART dimensions over which a stream of slices is distributed.

    Attributes:
        outer_axes: (dimension, length) of each axis that counts blocks, slowest first.
        spatial_dims: The dimensions of z, y and x.
        depth: The length of z: the number of consecutive slices in a block.
    """

    outer_axes: tuple[tuple[int, int], ...]
    spatial_dims: tuple[int, int, int] = (2, 0, 1)
    depth: int = 1
