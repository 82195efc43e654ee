"""Numba, Triton and plain torch backends of the operators."""
