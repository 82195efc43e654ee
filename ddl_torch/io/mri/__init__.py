"""Reading of raw MRI data."""
