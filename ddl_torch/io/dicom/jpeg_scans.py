"""Validation of a JPEG codestream's Huffman-coded scans (ITU-T T.81, annexes F and H).

libjpeg-turbo only warns where a scan has too few or too many codes for its image, and imagecodecs
discards the warning. The codes are therefore counted here, without decoding any sample.
"""

import math
import re
import struct

import numpy as np

from ddl_torch.io.dicom.codestreams import iterate_jpeg_segments

_SEQUENTIAL_FRAMES, _LOSSLESS_FRAME = (0xC0, 0xC1), 0xC3
_HUFFMAN_TABLES, _START_OF_SCAN, _RESTART_INTERVAL = 0xC4, 0xDA, 0xDD
_RESTART_MARKER = re.compile(rb"\xff([\xd0-\xd7])")
_FIRST_ORDER_PREDICTION = b"\1\0\0"  # predictor 1, without a point transform
_MAX_ALIGNMENT_BYTES = 2


def validate_jpeg_scans(codestream: bytes, samples: np.ndarray) -> None:
    """Check that the scans of a JPEG codestream code each sample exactly once.

    Progressive and arithmetic coding, which the supported transfer syntaxes exclude, are not
    checked.

    Args:
        codestream: A codestream that has been decoded, so its tables and headers are well formed.
        samples: Its decoded image, (rows, columns) or (rows, columns, components).

    Raises:
        ValueError: If a scan is missing, corrupt, too short or too long.
    """
    tables = np.zeros((8, 1 << 16), np.uint16)  # four DC tables, then four AC tables
    frame_header, is_lossless, restart_interval = b"", False, 0
    coded_components: set[int] = set()
    for marker, parameters, data in iterate_jpeg_segments(codestream):
        if marker in (*_SEQUENTIAL_FRAMES, _LOSSLESS_FRAME):
            frame_header, is_lossless = parameters, marker == _LOSSLESS_FRAME
        elif marker == _HUFFMAN_TABLES:
            _fill_huffman_tables(tables, parameters)
        elif marker == _RESTART_INTERVAL:
            restart_interval = int.from_bytes(parameters)
        elif marker == _START_OF_SCAN and frame_header:
            selectors = dict(struct.iter_unpack("BB", parameters[1:-3]))
            coded_components.update(selectors)
            mcu_count, unit_tables = _compute_mcu_layout(frame_header, selectors, is_lossless)
            intervals = _split_intervals(data, mcu_count, restart_interval)
            # Fast path: validate the common encoding of CT and MR without importing Numba.
            is_first_order = is_lossless and parameters.endswith(_FIRST_ORDER_PREDICTION)
            if is_first_order and samples.ndim == 2 and len(intervals) == 1:
                table = tables[unit_tables[0, 0]]
                bit_count = _count_first_order_bits(samples, frame_header[0], table)
                if len(intervals[0][0]) - (bit_count + 7) // 8 in (0, 1):
                    continue
            for interval, interval_mcu_count in intervals:
                _validate_interval(interval, interval_mcu_count, tables, unit_tables, is_lossless)
    if coded_components != set(frame_header[6::3]):
        raise ValueError("a JPEG frame has no scan for one of its components")


def _fill_huffman_tables(tables: np.ndarray, parameters: bytes) -> None:
    """Map each 16-bit prefix to `code length << 8 | symbol`, or to 0 if it starts with no code."""
    while len(parameters) > 16:
        lengths = np.repeat(np.arange(1, 17), list(parameters[1:17]))
        symbols = np.frombuffer(parameters, np.uint8, len(lengths), 17)
        entries = np.repeat((lengths << 8 | symbols).astype(np.uint16), 1 << (16 - lengths))
        table = tables[4 * (parameters[0] >> 4) + (parameters[0] & 15)]
        table[: len(entries)], table[len(entries) :] = entries[: len(table)], 0
        parameters = parameters[17 + len(lengths) :]


def _compute_mcu_layout(
    frame_header: bytes, selectors: dict[int, int], is_lossless: bool
) -> tuple[int, np.ndarray]:
    """Count a scan's minimum coded units (MCUs), and list the DC and AC table of each data unit."""
    rows, columns = struct.unpack_from(">xHH", frame_header)
    components = struct.iter_unpack("BBx", frame_header[6:])
    sampling = {identifier: divmod(factors, 16) for identifier, factors in components}
    mcu_size = np.max(list(sampling.values()), axis=0) * (1 if is_lossless else 8)
    unit_counts = [math.prod(sampling[identifier]) for identifier in selectors]
    extent = np.array([columns, rows])
    if len(selectors) == 1:  # the MCU of a non-interleaved scan is one data unit
        extent, unit_counts = extent * sampling[next(iter(selectors))], [1]
    indices = [(selector >> 4 & 3, 4 + (selector & 3)) for selector in selectors.values()]
    return int(np.ceil(extent / mcu_size).prod()), np.repeat(indices, unit_counts, axis=0)


def _split_intervals(data: bytes, mcu_count: int, restart_interval: int) -> list[tuple[bytes, int]]:
    """Return each restart interval's unstuffed bytes and its number of MCUs."""
    parts = _RESTART_MARKER.split(data)
    intervals = [part.rstrip(b"\xff").replace(b"\xff\x00", b"\xff") for part in parts[::2]]
    step = restart_interval or mcu_count
    mcu_counts = [min(step, mcu_count - start) for start in range(0, mcu_count, step)]
    is_in_sequence = all(code[0] == 0xD0 + index % 8 for index, code in enumerate(parts[1::2]))
    # Some encoders write a restart marker after the last interval too.
    if not is_in_sequence or len(intervals) < len(mcu_counts) or any(intervals[len(mcu_counts) :]):
        raise ValueError("a JPEG frame's restart markers are incomplete or out of sequence")
    return list(zip(intervals, mcu_counts, strict=False))


def _count_first_order_bits(samples: np.ndarray, precision: int, table: np.ndarray) -> int:
    """Return the bits that `table` needs to code each sample's difference from its neighbour."""
    differences = samples.astype(np.uint16)  # modulo 65536, as in the standard
    differences[:, 0] = np.diff(differences[:, 0], prepend=np.uint16(1 << (precision - 1)))
    np.subtract(samples[:, 1:], samples[:, :-1], out=differences[:, 1:], dtype=np.uint16)
    categories = np.frexp(differences.view(np.int16).ravel())[1]
    code_lengths = np.full(256, 1 << 24)  # for categories without a code
    entries = table[np.flatnonzero(np.diff(table, append=np.uint16(0)))]
    code_lengths[entries & 255] = entries >> 8
    return int(np.bincount(categories, minlength=256) @ (code_lengths + np.arange(256) % 16))


def _validate_interval(
    data: bytes, mcu_count: int, tables: np.ndarray, unit_tables: np.ndarray, is_lossless: bool
) -> None:
    from ddl_torch.io.dicom._kernels.jpeg_scans_cpu import count_coded_bits

    padded = np.frombuffer(data + bytes(3), np.uint8)
    bit_count = count_coded_bits(padded, mcu_count, tables, unit_tables, is_lossless)
    if bit_count < 0:
        raise ValueError("a JPEG frame's coded data is corrupt or ends before its last pixel")
    byte_count = (bit_count + 7) // 8
    is_zero_padded = len(data.rstrip(b"\0")) == byte_count
    if len(data) - byte_count > _MAX_ALIGNMENT_BYTES and not is_zero_padded:
        raise ValueError(
            f"a JPEG frame's coded data is corrupt: {len(data) - byte_count} bytes remain after "
            "its last pixel"
        )
