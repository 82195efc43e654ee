"""Numba, Triton and plain torch backends of the coders and learners."""
