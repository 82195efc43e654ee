"""Detection of damaged JPEG images, which libjpeg completes with grey or shifted blocks.

JPEG has no checksum, and neither Pillow nor imagecodecs reports libjpeg's warnings. The checks here
alter the end of the coded data and compare the decoded pixels. Unlike `jpeg_scans`, which DICOM
uses, they cover progressive coding and accept the surplus bytes that some cameras write.
"""

import re
from functools import partial

import imagecodecs
import numpy as np

from ddl_torch.io.dicom.codestreams import iterate_jpeg_segments
from ddl_torch.io.dicom.jpeg_scans import validate_jpeg_scans

_RESTART_MARKER = re.compile(rb"(\xff[\xd0-\xd7])")
_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME = {0xC0, 0xC1}, 0xC2  # Huffman-coded DCT
_HUFFMAN_TABLES, _FIRST_AC_TABLE = 0xC4, 0x10
_FILLER = bytes(range(1, 255)) * 2  # longer than any coded block, and free of markers
ZEROED_SECTOR = bytes(256)
_TAIL_BYTES = 16

_Segment = tuple[int, bytes, bytes]  # a marker's code, its parameters and any coded data


def require_intact_jpeg(codestream: bytes, tables: bytes | None = None) -> None:
    """Check that the coded data of a JPEG stream neither end early nor contain a zeroed sector.

    Args:
        codestream: The stream, from its start-of-image marker.
        tables: The JPEGTables tag, if the stream is a strip or a tile of a TIFF file.

    Raises:
        ValueError: The stream is damaged.
    """
    segments = list(iterate_jpeg_segments(codestream))
    markers = {marker for marker, _, _ in segments}
    if not markers & {*_SEQUENTIAL_FRAMES, _PROGRESSIVE_FRAME}:
        return
    # One pixel per block is enough where each block's coefficients are coded together.
    scale = 1 if _PROGRESSIVE_FRAME in markers else 8
    decode = partial(imagecodecs.jpeg8_decode, tables=tables, scale=scale)
    pixels = decode(codestream)
    # A decoder ignores filler after complete data, and uses it in place of missing data.
    padded = [(marker, parameters, _append_filler(data)) for marker, parameters, data in segments]
    if not np.array_equal(pixels, decode(_join_segments(padded))):
        raise ValueError("its JPEG data end before the last block")
    # Optimised tables code uniform areas as zeros too, but then the decoder needs all data after
    # them. The last non-zero byte may hold only padding bits.
    heads = [data.rstrip(b"\0")[:-1].rstrip(b"\0")[:-_TAIL_BYTES] for _, _, data in segments]
    for index in (index for index, head in enumerate(heads) if ZEROED_SECTOR in head):
        marker, parameters, _ = segments[index]
        if _PROGRESSIVE_FRAME not in markers:
            is_zeroed = _decodes_zeros_as_noise(segments)
            validate_jpeg_scans(tables[:-2] + codestream[2:] if tables else codestream, pixels)
        elif parameters[-3] == 0 and parameters[-1] >> 4:
            continue  # A DC refinement scan has one raw bit for each block, so any bytes are valid.
        else:
            shortened = padded.copy()
            shortened[index] = marker, parameters, _append_filler(heads[index])
            is_zeroed = np.array_equal(pixels, decode(_join_segments(shortened)))
        if is_zeroed:
            raise ValueError("part of its JPEG data is overwritten with zeros")


def _decodes_zeros_as_noise(segments: list[_Segment]) -> bool:
    """Whether zero bits decode to blocks full of coefficients, and not to an end of block."""
    tables = b"".join(parameters for marker, parameters, _ in segments if marker == _HUFFMAN_TABLES)
    while len(tables) > 17 and tables[0] != _FIRST_AC_TABLE:
        tables = tables[17 + sum(tables[1:17]) :]
    return any(tables[17:18])  # the symbol of the first code, which consists of zeros


def _append_filler(data: bytes) -> bytes:
    """Append filler to each restart interval of a scan's coded data."""
    parts = _RESTART_MARKER.split(data)
    if any(marker[1] != 0xD0 + index % 8 for index, marker in enumerate(parts[1::2])):
        raise ValueError("a restart marker of its JPEG data is missing")
    parts[::2] = [interval.rstrip(b"\xff") + _FILLER for interval in parts[::2]]
    return b"".join(parts) if data else data


def _join_segments(segments: list[_Segment]) -> bytes:
    parts = (
        bytes([0xFF, marker]) + (len(parameters) + 2).to_bytes(2) + parameters + data
        for marker, parameters, data in segments
    )
    return b"\xff\xd8" + b"".join(parts) + b"\xff\xd9"
