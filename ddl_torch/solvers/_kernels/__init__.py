"""Numba backends of the solvers."""
