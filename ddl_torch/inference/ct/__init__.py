"""Conversion of measured CT scans to measurements."""
