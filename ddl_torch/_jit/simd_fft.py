"""A mixed-radix FFT for Numba kernels, which transforms all columns of a panel together.

A panel is a real array (size, `LANES`), with one complex column in each pair of lanes. Decimation
in frequency leaves the rows in digit-reversed order and its transpose accepts that order, so a
filter never has to reorder them.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from ddl_torch._jit.compilation import kernel
from ddl_torch._jit.simd import (
    LANES,
    Vector,
    add,
    inner_kernel,
    load,
    multiply,
    multiply_add,
    multiply_by_i,
    splat,
    store,
    subtract,
)


class FftPlan(NamedTuple):
    """Precomputed tables for transforms of one length.

    Attributes:
        radices: The radix of each stage, whose product is the length.
        roots: The real and imaginary parts of the roots of unity, (size, 2).
    """

    radices: np.ndarray
    roots: np.ndarray


@cache
def get_fft_plan(size: int, dtype: np.dtype) -> FftPlan:
    """Return the cached plan for a transform length.

    Args:
        size: The transform length.
        dtype: The real dtype of the panels.
    """
    roots = np.exp(-2j * np.pi * np.arange(size) / size).view(np.float64).reshape(size, 2)
    return FftPlan(np.array(_factorise_length(size), np.int64), roots.astype(dtype))


def compute_digit_reversal(size: int) -> np.ndarray:
    """Compute the frequency index that each row holds after `fft_to_digit_reversed`.

    Args:
        size: The transform length.

    Returns:
        A permutation, (size,).
    """
    return np.arange(size).reshape(_factorise_length(size)[::-1]).T.ravel()


def _factorise_length(size: int) -> list[int]:
    radices = []
    for radix in (4, 2, *range(3, size + 1, 2)):
        while size % radix == 0:
            radices.append(radix)
            size //= radix
    return radices


@inner_kernel
def fft_to_digit_reversed(panel: np.ndarray, scratch: np.ndarray, plan: FftPlan) -> None:
    """Compute the unscaled forward DFT in place, from natural to digit-reversed order.

    Args:
        panel: Interleaved complex columns, (size, LANES).
        scratch: Working memory in the shape of `panel`.
        plan: The plan for `size`.
    """
    span = len(panel)
    for radix in plan.radices:
        _run_stage(panel, scratch, plan.roots, radix, span, np.bool_(False))
        span //= radix


@inner_kernel
def fft_from_digit_reversed(panel: np.ndarray, scratch: np.ndarray, plan: FftPlan) -> None:
    """Compute the unscaled forward DFT in place, from digit-reversed to natural order.

    Args:
        panel: Interleaved complex columns, (size, LANES).
        scratch: Working memory in the shape of `panel`.
        plan: The plan for `size`.
    """
    span = 1
    for radix in plan.radices[::-1]:
        span *= radix
        _run_stage(panel, scratch, plan.roots, radix, span, np.bool_(True))


@inner_kernel
def _run_stage(
    panel: np.ndarray,
    scratch: np.ndarray,
    roots: np.ndarray,
    radix: int,
    span: int,
    transposed: bool,
) -> None:
    """Apply butterflies within each `span` rows, then twiddles; the reverse if `transposed`."""
    size, butterfly_count = len(roots), span // radix
    stride, root_step = butterfly_count * LANES, size // span
    for offset in range(butterfly_count):
        twiddle = offset * root_step
        input_twiddle, output_twiddle = (twiddle, 0) if transposed else (0, twiddle)
        for index in range(offset * LANES, size * LANES, span * LANES):
            if radix == 4:
                a = load(panel, index)
                c = _apply_twiddle(load(panel, index + 2 * stride), roots, 2 * input_twiddle)
                a, c = add(a, c), subtract(a, c)
                b = _apply_twiddle(load(panel, index + stride), roots, input_twiddle)
                d = _apply_twiddle(load(panel, index + 3 * stride), roots, 3 * input_twiddle)
                b, d = add(b, d), multiply_by_i(subtract(b, d))
                store(panel, index, add(a, b))
                store(
                    panel,
                    index + 2 * stride,
                    _apply_twiddle(subtract(a, b), roots, 2 * output_twiddle),
                )
                store(panel, index + stride, _apply_twiddle(subtract(c, d), roots, output_twiddle))
                store(
                    panel, index + 3 * stride, _apply_twiddle(add(c, d), roots, 3 * output_twiddle)
                )
            elif radix == 2:
                a, b = (
                    load(panel, index),
                    _apply_twiddle(load(panel, index + stride), roots, input_twiddle),
                )
                store(panel, index, add(a, b))
                store(panel, index + stride, _apply_twiddle(subtract(a, b), roots, output_twiddle))
            else:
                _apply_odd_butterfly(
                    panel, scratch, roots, radix, index, stride, input_twiddle, output_twiddle
                )


@kernel(inline="always")
def _apply_odd_butterfly(
    panel: np.ndarray,
    scratch: np.ndarray,
    roots: np.ndarray,
    radix: int,
    index: int,
    stride: int,
    input_twiddle: int,
    output_twiddle: int,
) -> None:
    """Compute a direct DFT of odd length, in which rows j and -j share cosines and sines."""
    size = len(roots)
    first = dc_term = load(panel, index)
    for j in range(1, radix // 2 + 1):
        a = _apply_twiddle(load(panel, index + j * stride), roots, j * input_twiddle)
        b = _apply_twiddle(
            load(panel, index + (radix - j) * stride), roots, (radix - j) * input_twiddle
        )
        store(scratch, j * LANES, add(a, b))
        store(scratch, (radix - j) * LANES, multiply_by_i(subtract(a, b)))
        dc_term = add(dc_term, add(a, b))
    store(panel, index, dc_term)
    for k in range(1, radix // 2 + 1):
        even, odd, root, step = first, splat(roots.dtype.type(0)), 0, k * (size // radix)
        for j in range(1, radix // 2 + 1):
            root += step - (size if root + step >= size else 0)
            even = multiply_add(splat(roots[root, 0]), load(scratch, j * LANES), even)
            odd = multiply_add(splat(roots[root, 1]), load(scratch, (radix - j) * LANES), odd)
        store(panel, index + k * stride, _apply_twiddle(add(even, odd), roots, k * output_twiddle))
        mirrored = _apply_twiddle(subtract(even, odd), roots, (radix - k) * output_twiddle)
        store(panel, index + (radix - k) * stride, mirrored)


@inner_kernel
def _apply_twiddle(vector: Vector, roots: np.ndarray, root: int) -> Vector:
    return (
        multiply_complex(vector, splat(roots[root, 0]), splat(roots[root, 1])) if root else vector
    )


@inner_kernel
def multiply_complex(vector: Vector, real: Vector, imaginary: Vector) -> Vector:
    """Multiply interleaved complex numbers.

    Args:
        vector: The first factors, one in each pair of lanes.
        real: The real parts of the second factors, each in both lanes of its pair.
        imaginary: Their imaginary parts, in the same layout.
    """
    return multiply_add(vector, real, multiply(multiply_by_i(vector), imaginary))
