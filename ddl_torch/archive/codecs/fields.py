"""Serialisation of a slab's fields: byte strings, int32 scalars and Pcodec-compressed arrays."""

import struct

import imagecodecs
import numpy as np
from numpy.typing import ArrayLike

from ddl_torch.archive.errors import CorruptArchiveError

_LENGTH_PREFIX = struct.Struct("<I")


def encode_bytes(data: bytes) -> bytes:
    """Encode a byte string.

    Args:
        data: The bytes to store.

    Returns:
        A 32-bit length, followed by `data`.
    """
    return _LENGTH_PREFIX.pack(len(data)) + data


def encode_integers(values: ArrayLike) -> bytes:
    """Compress an array with Pcodec. The reader must know its shape.

    Args:
        values: Values of any shape, which are converted to int32.

    Returns:
        The length-prefixed stream, or no bytes for an empty array.
    """
    flat = np.ascontiguousarray(values, np.int32).ravel()
    return encode_bytes(bytes(imagecodecs.pcodec_encode(flat, level=8))) if flat.size else b""


def encode_scalars(*values: int) -> bytes:
    """Encode a few integers without compression.

    Args:
        *values: Integers in the int32 range.

    Returns:
        Four little-endian bytes per value.
    """
    return struct.pack(f"<{len(values)}i", *values)


def require_consistent(condition: object) -> None:
    """Validate decoded fields before they reach kernels that do not check bounds.

    Args:
        condition: True for every slab that the encoder can produce.

    Raises:
        CorruptArchiveError: If `condition` is false.
    """
    if not condition:
        raise CorruptArchiveError("a slab's fields are inconsistent")


def _read_declared_count(data: bytes) -> int:
    """Read the element count of a Pcodec stream, whose bit width is given by six bits.

    Pcodec allocates this many elements, and aborts the process if it cannot.
    """
    bits = int.from_bytes(data[6:15], "little")
    return bits >> 6 & (2 << (bits & 63)) - 1


class FieldReader:
    """Read fields in the order of encoding. A malformed field raises `CorruptArchiveError`.

    Args:
        data: The concatenated fields.
    """

    def __init__(self, data: bytes) -> None:
        self._remaining = memoryview(data)

    def _consume_bytes(self, length: int) -> bytes:
        require_consistent(length <= len(self._remaining))
        consumed, self._remaining = self._remaining[:length], self._remaining[length:]
        return bytes(consumed)

    def read_bytes(self) -> bytes:
        """Read a field written by `encode_bytes`."""
        return self._consume_bytes(*_LENGTH_PREFIX.unpack(self._consume_bytes(_LENGTH_PREFIX.size)))

    def read_integers(self, *shape: int) -> np.ndarray:
        """Read a field written by `encode_integers`.

        Args:
            *shape: The expected array shape.

        Returns:
            An int32 array of that shape.
        """
        values = np.zeros(shape, np.int32)
        if values.size:
            require_consistent(_read_declared_count(data := self.read_bytes()) == values.size)
            try:
                flat = imagecodecs.pcodec_decode(data, (values.size,), np.int32)
            except (imagecodecs.PcodecError, ValueError) as error:
                raise CorruptArchiveError(str(error)) from None
            require_consistent(flat.size == values.size)
            values = flat.reshape(shape)
        return values

    def read_scalars(self, count: int) -> tuple[int, ...]:
        """Read a field written by `encode_scalars`.

        Args:
            count: The number of values.

        Returns:
            The values.
        """
        return struct.unpack(f"<{count}i", self._consume_bytes(4 * count))
