"""Paths, size limits, text tables, and outputs that are guarded and atomic."""
