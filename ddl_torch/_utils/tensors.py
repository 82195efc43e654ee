"""Reductions over each item of a batch, shaped to broadcast over it."""

from torch import Tensor


def sum_per_item(values: Tensor) -> Tensor:
    """Sum each item of a batch.

    Args:
        values: A batch, (batch, ...).

    Returns:
        The sums, (batch, 1, ..., 1).
    """
    return values.sum(tuple(range(1, values.ndim)), keepdim=True)


def compute_inner_product(a: Tensor, b: Tensor) -> Tensor:
    """Compute the real inner product Re aᴴb of each item.

    Args:
        a: A real or complex batch, (batch, ...).
        b: A batch that broadcasts with `a`.

    Returns:
        The products, (batch, 1, ..., 1).
    """
    return sum_per_item(a.conj() * b).real


def compute_norm(values: Tensor) -> Tensor:
    """Compute the Euclidean norm of each item.

    Args:
        values: A real or complex batch, (batch, ...).

    Returns:
        The norms, (batch, 1, ..., 1).
    """
    return compute_inner_product(values, values).sqrt()


def can_stop_early(finished: Tensor) -> bool:
    """Return whether a loop can exit because all items have finished.

    The result is always False on a GPU, where reading the flags would force a synchronisation.

    Args:
        finished: Boolean flags, true for each item that further steps would not change.
    """
    return finished.is_cpu and bool(finished.all())


def square_magnitude(values: Tensor) -> Tensor:
    """Compute |value|² elementwise, avoiding the square root of a complex `abs`.

    Args:
        values: Real or complex values of any shape.

    Returns:
        Real values in the same shape.
    """
    return values.real.square() + values.imag.square() if values.is_complex() else values.square()
