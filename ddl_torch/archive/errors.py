"""The exception that archive decoding raises."""


class CorruptArchiveError(Exception):
    """An archive is malformed or fails a checksum. The message follows "PATH is damaged: "."""
