"""Winograd convolution for the CPU."""
