"""Compilation of Numba kernels, and the vector intrinsics that they share."""
