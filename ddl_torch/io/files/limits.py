"""Upper limits on the sizes that a file may declare. docs/files.md lists the same numbers.

The limits are far above real use. They are checked as soon as a header is read, before anything is
allocated or decompressed.
"""

from typing import NamedTuple

from ddl_torch.errors import InputError

# Deflate's ratio is at most about 1,000, but other codecs far exceed it on a small blank image.
MAX_EXPANSION_RATIO, EXPANSION_EXEMPT_BYTES = 10_000, 1 << 28


class Limit(NamedTuple):
    """An upper limit on a declared size.

    Attributes:
        maximum: The largest accepted value.
        quantity: What is counted, as a plural noun for the error message.
    """

    maximum: int
    quantity: str

    def check(self, declared_size: int, path: object) -> None:
        """Raise `InputError` if a size exceeds the limit.

        Args:
            declared_size: The size that the file declares.
            path: The file that the message names.
        """
        if declared_size > self.maximum:
            raise InputError(
                f"{path} claims {declared_size:,} {self.quantity}, above the limit of "
                f"{self.maximum:,}; it is damaged, or must be split."
            )


FILE_COUNT = Limit(1 << 22, "files or slices")
PART_COUNT = Limit(1 << 18, "frames, pages or arrays")
SLICE_PIXELS = Limit(1 << 27, "pixels a slice")
DETECTOR_SIZE = Limit(1 << 16, "rows, views or bins")
IN_MEMORY_BYTES = Limit(1 << 33, "bytes to be held at once")
STREAMED_BYTES = Limit(1 << 43, "bytes")


def check_expansion(decoded_bytes: int, stored_bytes: int, path: object) -> None:
    """Raise `InputError` if the decoded size or the compression ratio exceeds its limit.

    Args:
        decoded_bytes: The size that the file declares for its decoded data.
        stored_bytes: The size of that data in the file.
        path: The file that the message names.
    """
    STREAMED_BYTES.check(decoded_bytes, path)
    if decoded_bytes > max(MAX_EXPANSION_RATIO * stored_bytes, EXPANSION_EXEMPT_BYTES):
        raise InputError(
            f"{path} claims {decoded_bytes:,} bytes but holds {stored_bytes:,}, above the limit of "
            f"{MAX_EXPANSION_RATIO:,} times as many; it is damaged, or must be saved without "
            "compression."
        )
