"""File to file: reconstruct, simulate and inspect."""
