"""MATLAB v5 to v7 files, parsed with bounds checks.

SciPy's compiled parser indexes its tables with unchecked values from the file, so one damaged byte
can end the process. Validating a file first would decompress it twice.

A file is a series of elements, each a type, a byte count and data. A matrix element holds further
elements, and a compressed element holds one matrix.
"""

import io
import math
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ddl_torch.io.files import limits

_MATRIX, _COMPRESSED, _UTF8 = 14, 15, 16
# By element type. The last three are UTF-8, UTF-16 and UTF-32.
_DTYPES = {
    **{1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"},
    **{16: "u1", 17: "u2", 18: "u4"},
}
_STRUCT, _OBJECT, _CHAR, _SPARSE, _OPAQUE = 2, 3, 4, 5, 17
_NUMERIC_CLASSES, _KNOWN_CLASSES = range(6, 16), range(1, 19)
# Bytes for each entry by array class, if not 8. The shape of a sparse array takes no memory.
_ENTRY_BYTES = {_CHAR: 4, _SPARSE: 0, 7: 4, 8: 1, 9: 1, 10: 2, 11: 2, 12: 4, 13: 4}
_COMPLEX_FLAG = 0x800
_CHUNK_SIZE = 1 << 18  # bytes


def read_variables(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the numeric and character arrays of a file, as `scipy.io.loadmat` returns them.

    Cells, struct arrays, sparse arrays and function handles are skipped.

    Args:
        path: A MATLAB v5, v6 or v7 file.

    Yields:
        A name, as `struct/field` inside a scalar struct, and the array in MATLAB's shape.
    """
    with path.open("rb") as file:
        byte_order = {b"IM": "<", b"MI": ">"}.get(file.read(128)[126:])
        if byte_order is None:
            raise ValueError("it has no MATLAB header")
        parser = _Parser(path, path.stat().st_size, byte_order, file)
        while file.tell() < parser.file_size:
            parser.stream, parser.remaining = file, parser.file_size - file.tell()
            element_type, size = parser.read_tag()
            end = file.tell() + size
            if size > parser.remaining:
                raise EOFError(f"it ends {size - parser.remaining:,} bytes before its last array")
            inflater = _Inflater(file, size) if element_type == _COMPRESSED else None
            if inflater:
                parser.stream, parser.remaining = inflater, 8
                element_type, size = parser.read_tag()
                limits.check_expansion(size, parser.file_size, path)
            if element_type != _MATRIX or not size:
                raise ValueError(
                    f"an element of type {element_type} was found where an array was expected"
                )
            parser.remaining = size
            # The unnamed array is MATLAB's workspace for function handles and objects.
            variables = [(name, array) for name, array in parser.read_matrix(size, None) if name]
            if inflater:
                inflater.verify_checksum(parser.remaining)
            yield from variables
            file.seek(end)


class _Inflater:
    """Decompresses the next `size` bytes of a file on demand."""

    def __init__(self, file: io.BufferedReader, size: int) -> None:
        self.file, self.unread_size, self.decompressor = file, size, zlib.decompressobj()

    def readinto(self, buffer: np.ndarray) -> int:
        view, count = buffer.data, 0
        while count < len(view) and not self.decompressor.eof:
            if not (compressed := self.decompressor.unconsumed_tail):
                compressed = self.file.read(min(_CHUNK_SIZE, self.unread_size))
                self.unread_size -= len(compressed)
            data = self.decompressor.decompress(compressed, min(len(view) - count, 4 * _CHUNK_SIZE))
            if not (data or compressed):
                break
            view[count : count + len(data)] = data
            count += len(data)
        return count

    def verify_checksum(self, max_remaining: int) -> None:
        """Decompress to the end, where zlib checks its sum. Some of MATLAB's streams have none."""
        buffer = np.empty(_CHUNK_SIZE, np.uint8)
        while count := self.readinto(buffer):
            max_remaining -= count
            if max_remaining < 0:
                raise ValueError("a compressed array is longer than it declares")
        if max_remaining and not self.decompressor.eof:
            raise EOFError("a compressed array is shorter than it declares")


@dataclass
class _Parser:
    """Reads elements from `stream`, and at most `remaining` bytes."""

    path: Path
    file_size: int
    byte_order: str
    stream: io.BufferedReader | _Inflater
    remaining: int = 0
    declared_bytes: int = 0
    array_count: int = 0

    def read_bytes(self, count: int) -> np.ndarray:
        if count > self.remaining or self.stream.readinto(data := np.empty(count, "u1")) < count:
            raise EOFError(f"an element of {count:,} bytes extends beyond its array")
        self.remaining -= count
        return data

    def skip_bytes(self, count: int) -> None:
        for start in range(0, count, _CHUNK_SIZE):
            self.read_bytes(min(_CHUNK_SIZE, count - start))

    def read_tag(self) -> tuple[int, int]:
        """Return the type and the byte count of the next element."""
        return struct.unpack(self.byte_order + "II", self.read_bytes(8).data)

    def read_element(self) -> tuple[int, np.ndarray]:
        """Return the type and the values of the next element, which must not be a matrix."""
        (element_type,) = struct.unpack(self.byte_order + "I", self.read_bytes(4).data)
        # An element of up to four bytes packs its size into the type's word.
        if size := element_type >> 16:
            element_type, padding = element_type & 0xFFFF, 4 - size
        else:
            (size,) = struct.unpack(self.byte_order + "I", self.read_bytes(4).data)
            padding = -size % 8
        if element_type not in _DTYPES or padding < 0:
            raise ValueError(f"an element has the invalid type {element_type} or size {size}")
        values = self.read_bytes(size).view(self.byte_order + _DTYPES[element_type])
        self.skip_bytes(min(padding, self.remaining))
        return element_type, values

    def read_values(self) -> np.ndarray:
        return self.read_element()[1]

    def read_matrix(self, size: int, field_path: str | None) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the arrays in a matrix of `size` bytes. A struct's fields store no names."""
        remaining_after = self.remaining - size
        flags = int(self.read_values()[0])
        if (array_class := flags & 0xFF) not in _KNOWN_CLASSES:
            raise ValueError(f"an array has the invalid class {array_class}")
        if array_class == _OPAQUE:  # It has no shape.
            return
        shape = tuple(map(int, self.read_values()))
        if min(shape, default=0) < 0:
            raise ValueError(f"an array has the invalid shape {shape}")
        self.array_count += 1
        self.declared_bytes += math.prod(shape) * _ENTRY_BYTES.get(array_class, 8)
        limits.PART_COUNT.check(self.array_count, self.path)
        limits.IN_MEMORY_BYTES.check(self.declared_bytes, self.path)
        limits.check_expansion(self.declared_bytes, self.file_size, self.path)
        name = _decode_name(self.read_values())
        name = field_path or name
        if array_class in _NUMERIC_CLASSES:
            values = self.read_numbers(shape, is_complex=bool(flags & _COMPLEX_FLAG))
            if abs(self.remaining - remaining_after) >= 8:
                raise ValueError(f"the size of {name} does not match its contents")
            yield name, values
        elif array_class == _CHAR:
            yield name, self.read_strings(shape)
        elif array_class in (_STRUCT, _OBJECT) and math.prod(shape) == 1:
            if array_class == _OBJECT:
                self.read_values()  # the class name
            yield from self.read_fields(name)

    def read_numbers(self, shape: tuple[int, ...], *, is_complex: bool) -> np.ndarray:
        values = self.read_values().reshape(shape, order="F")
        if is_complex:
            values = values.astype(np.complex64 if values.dtype.char == "f" else complex, order="F")
            values.imag = self.read_values().reshape(shape, order="F")
        return values

    def read_strings(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the strings along the last axis."""
        element_type, codes = self.read_element()
        if not codes.size:
            return np.full(shape[:-1], " " * shape[-1]) if math.prod(shape) else np.full(0, "")
        if element_type == _UTF8:
            text = codes.tobytes().decode(errors="replace").ljust(math.prod(shape))
            codes = np.frombuffer(text.encode("utf-32-le"), "<u4")[: math.prod(shape)]
        codes = codes.reshape(shape, order="F").astype(np.uint32, order="C").clip(max=0x10FFFF)
        return codes.view(f"U{shape[-1]}")[..., 0]

    def read_fields(self, struct_path: str) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the arrays in the fields of a scalar struct, named `struct_path/field`."""
        name_length, names = int(self.read_values()[0]), self.read_values()
        for name in names.reshape(-1, name_length) if names.size else ():
            element_type, size = self.read_tag()
            if element_type != _MATRIX:
                raise ValueError(f"a field of {struct_path} has the invalid type {element_type}")
            start = self.remaining
            if size:
                field_path = f"{struct_path}/{_decode_name(name)}"
                yield from self.read_matrix(size, field_path)
            self.skip_bytes(size - (start - self.remaining))


def _decode_name(characters: np.ndarray) -> str:
    return characters.tobytes().partition(b"\0")[0].decode(errors="replace")
