"""Structural validation of compressed DICOM frames, before a decoder allocates for them.

libjpeg-turbo and OpenJPEG conceal many errors and return a partly wrong image. The functions here
raise `ValueError` instead. These formats have no checksum, so corruption that leaves a well-formed
codestream is not detectable.
"""

import math
import re
import struct
from collections.abc import Iterator

_START_OF_FRAME = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}  # JPEG's, and JPEG-LS's
_START_OF_SCAN, _END_OF_IMAGE = 0xDA, 0xD9
# Entropy-coded data ends at any marker except RST0 to RST7. FF 00 is a stuffed data byte.
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_NEXT_MARKER = re.compile(rb"\xff[^\x00\xff]")

_J2K_START, _J2K_END = b"\xff\x4f\xff\x51", b"\xff\xd9"
_J2K_CODING_STYLE, _J2K_START_OF_TILE, _J2K_START_OF_DATA = 0xFF52, 0xFF90, 0xFF93
# Bit stuffing keeps FF 90 to FF FF out of packets. SOP (FF 91) and EPH (FF 92) may delimit them.
_J2K_PACKET_MARKER = re.compile(rb"\xff(?:\x91\x00\x04..|([\x90\x93-\xff]))", re.DOTALL)
# Periodic test patterns code to runs of about 500 zero bytes. A lost disk block has 4096.
_MAX_CODED_ZERO_RUN = 2048

Shape = tuple[int, int, int]  # rows, columns, samples per pixel


def iterate_jpeg_segments(codestream: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Split a codestream into marker segments.

    Args:
        codestream: A JPEG or JPEG-LS codestream, from its start-of-image marker.

    Yields:
        Each marker's code, its parameters and, for a scan, the entropy-coded data that follows.
    """
    offset = 2
    while (marker_match := _NEXT_MARKER.search(codestream, offset)) and marker_match[0][
        1
    ] != _END_OF_IMAGE:
        marker, start = marker_match[0][1], marker_match.end()
        offset = data_start = start + int.from_bytes(codestream[start : start + 2])
        if marker == _START_OF_SCAN:
            end = _END_OF_SCAN.search(codestream, data_start)
            offset = end.start() if end else len(codestream)
        yield marker, codestream[start + 2 : data_start], codestream[data_start:offset]


def validate_jpeg_shape(codestream: bytes, expected_shape: Shape) -> None:
    """Check the shape that the frame header of a codestream declares.

    Args:
        codestream: A JPEG or JPEG-LS codestream.
        expected_shape: (rows, columns, samples per pixel), from the DICOM header.

    Raises:
        ValueError: If the frame header is missing or declares another shape.
    """
    for marker, parameters, _ in iterate_jpeg_segments(codestream):
        if marker in _START_OF_FRAME:
            return _validate_shape(struct.unpack_from(">xHHB", parameters), expected_shape)
    raise ValueError("a JPEG frame has no frame header")


def _validate_shape(shape: tuple[int, ...], expected_shape: Shape) -> None:
    if shape[:2] != expected_shape[:2]:
        raise ValueError(
            f"its header declares {expected_shape[0]} x {expected_shape[1]} pixels, and a "
            f"compressed frame {shape[0]} x {shape[1]}"
        )
    if shape[2] != expected_shape[2]:
        raise ValueError(
            f"SamplesPerPixel is {expected_shape[2]}, and a compressed frame has {shape[2]}"
        )


def validate_jpeg_2000(codestream: bytes, expected_shape: Shape) -> None:
    """Check the shape and the packet data of a codestream.

    Args:
        codestream: A JPEG 2000 or HTJ2K codestream.
        expected_shape: (rows, columns, samples per pixel), from the DICOM header.

    Raises:
        ValueError: If the codestream is malformed or declares another shape.
    """
    if (start := codestream.find(_J2K_START)) < 0:
        raise ValueError("a JPEG 2000 frame has no image header")
    right, bottom, left, top, sample_count = struct.unpack_from(">4I16xH", codestream, start + 8)
    _validate_shape((bottom - top, right - left, sample_count), expected_shape)
    offset, tile_end, max_zero_run = start + 2, 0, 0
    while offset + 4 <= len(codestream) and not codestream.startswith(_J2K_END, offset):
        marker, length = struct.unpack_from(">HH", codestream, offset)
        if marker == _J2K_START_OF_DATA and tile_end > offset:
            packets = codestream[offset + 2 : tile_end]
            if codestream.startswith(b"\xff", tile_end):
                packets = packets.rstrip(b"\0")  # the padding of constant-bit-rate encoders
            _validate_packets(packets, max_zero_run)
            offset = tile_end
            continue
        if marker < 0xFF00:
            raise ValueError(f"a JPEG 2000 frame has no marker at byte {offset}")
        if marker == _J2K_CODING_STYLE:
            parameters = codestream[offset + 4 : offset + 2 + length]
            max_zero_run = max(max_zero_run, _compute_max_zero_run(parameters, expected_shape))
        elif marker == _J2K_START_OF_TILE:
            (tile_length,) = struct.unpack_from(">I", codestream, offset + 6)
            # A length of 0 means that the tile-part extends to the end of the codestream.
            tile_end = offset + tile_length if tile_length else codestream.rfind(_J2K_END)
        offset += 2 + length


def _compute_max_zero_run(coding_style: bytes, shape: Shape) -> int:
    """Bound the consecutive zero bytes in valid packets, of which an empty one is a zero byte."""
    layer_count, level_count = struct.unpack_from(">2xHxB", coding_style)
    rows, columns, sample_count = shape
    precinct_count = sum(
        math.ceil(rows / 2 ** (level + (exponents >> 4)))
        * math.ceil(columns / 2 ** (level + (exponents & 15)))
        for level, exponents in enumerate(coding_style[10:][::-1] or b"\xff" * (level_count + 1))
    )
    return _MAX_CODED_ZERO_RUN + layer_count * sample_count * precinct_count


def _validate_packets(packets: bytes, max_zero_run: int) -> None:
    if any(_J2K_PACKET_MARKER.findall(packets)):
        raise ValueError("a JPEG 2000 frame has a marker inside its coded data")
    if max_zero_run < len(packets) and bytes(max_zero_run + 1) in packets:
        raise ValueError(f"a JPEG 2000 frame has over {max_zero_run} consecutive zero bytes")
