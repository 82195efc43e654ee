"""Numba kernels for the validation of compressed frames."""
