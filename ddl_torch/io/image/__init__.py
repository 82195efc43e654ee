"""Discovery, reading and writing of image files."""
