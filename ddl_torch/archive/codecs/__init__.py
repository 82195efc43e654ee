"""Codecs for slabs of slices. Values are int32 arrays, (planes, rows, columns)."""
