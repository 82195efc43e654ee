"""Image files as measurements."""
