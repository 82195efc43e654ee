"""Comparisons of several methods, with their folds, seeds, jobs and sweeps."""
