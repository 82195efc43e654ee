"""The study of downscaling as a way to store CBCT scans."""
