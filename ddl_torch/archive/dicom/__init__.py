"""The DICOM headers and directories that a lossy archive rewrites."""
