"""Split a stream of slices into overlapping slabs."""

from collections.abc import Iterable, Iterator


def iterate_slabs[T](
    slices: Iterable[T], size: int, overlap: int
) -> Iterator[tuple[list[T], slice]]:
    """Group consecutive slices into overlapping slabs.

    Args:
        slices: The stream, which is read lazily and once.
        size: Number of core slices in a slab. It is raised to at least `2 * overlap`, and 1.
        overlap: Number of context slices on either side of the core; fewer at the ends of
            the stream.

    Yields:
        A slab, and the index range of its core. The cores cover the stream exactly once.
    """
    size = max(size, 2 * overlap, 1)  # so that overlaps at most double the work
    slab: list[T] = []
    start = 0
    for item in slices:
        if len(slab) == start + size + overlap:
            yield slab, slice(start, start + size)
            slab, start = slab[start + size - overlap :], overlap
        slab.append(item)
    if slab:
        yield slab, slice(start, None)
