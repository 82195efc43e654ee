"""MRI measurements, their calibration and their simulation."""
