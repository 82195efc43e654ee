"""Numba backends of the sampling masks."""
