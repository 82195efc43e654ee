"""Numba kernel that counts the Huffman-coded bits of a JPEG scan."""

import numpy as np

from ddl_torch._jit.compilation import kernel


@kernel()
def count_coded_bits(
    data: np.ndarray, mcu_count: int, tables: np.ndarray, unit_tables: np.ndarray, is_lossless: bool
) -> int:
    """Count the bits that `mcu_count` minimum coded units occupy.

    Args:
        data: Unstuffed entropy-coded bytes, followed by 3 bytes of padding.
        mcu_count: The number of minimum coded units (MCUs) in the restart interval.
        tables: `code length << 8 | symbol` for each 16-bit prefix, (tables, 65536).
        unit_tables: The indices of the DC and AC table of each data unit of an MCU, (units, 2).
        is_lossless: Whether a data unit is one difference, and not a block of 64 coefficients.

    Returns:
        The number of bits, or -1 if a code is invalid or `data` ends early.
    """
    position, end = 0, 8 * (len(data) - 3)
    coefficient_count = 1 if is_lossless else 64
    for _ in range(mcu_count):
        for unit in range(len(unit_tables)):
            coefficient = 0
            while coefficient < coefficient_count:
                offset = position >> 3
                window = data[offset] << 16 | data[offset + 1] << 8 | data[offset + 2]
                prefix = window >> (8 - (position & 7)) & 0xFFFF
                entry = int(tables[unit_tables[unit, min(coefficient, 1)], prefix])
                # The lossless category 16 has no additional bits, so the mask suits it too.
                zero_run, extra_bits = entry >> 4 & 15, entry & 15
                position += (entry >> 8) + extra_bits
                if entry == 0 or position > end:
                    return -1
                if coefficient == 0:
                    coefficient = 1
                elif extra_bits == 0 and zero_run != 15:  # end of block
                    break
                else:
                    coefficient += zero_run + 1
            if coefficient > coefficient_count:
                return -1
    return position
