"""Raw MRI data as measurements."""
