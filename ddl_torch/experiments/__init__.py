"""Training runs, tuning on validation, comparisons and the demo."""
