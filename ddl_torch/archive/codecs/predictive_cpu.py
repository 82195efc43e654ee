"""The integer Numba kernel that the predictive encoder and decoder share."""

from typing import Any

import numpy as np

from ddl_torch._jit.compilation import kernel

TAP_RADIUS = 3
PAST_PLANES = 2
WEIGHT_BITS = 12
STEP_BITS = 4
LEVEL_COUNT = 40
CONTEXT_COUNT = 2 * LEVEL_COUNT  # the second half is for predictions near 0, whose residual is >= 0

# Three levels per octave, computed in integers: the greatest k with 2^k <= (1 + a/2)³.
_LEVEL_BY_ACTIVITY = np.array([((a + 2) ** 3).bit_length() - 4 for a in range(16383)], np.uint8)


def allocate_padded(shape: tuple[int, ...]) -> np.ndarray:
    """Allocate a buffer for planes and for the margins that the predictor reads.

    Args:
        shape: (planes, rows, columns), without margins.

    Returns:
        int32 zeros, with `PAST_PLANES` leading planes and `TAP_RADIUS` voxels on each side.
    """
    planes, rows, columns = shape
    return np.zeros(
        (PAST_PLANES + planes, rows + 2 * TAP_RADIUS, columns + 2 * TAP_RADIUS), np.int32
    )


def crop_margins(padded_values: np.ndarray) -> np.ndarray:
    """Remove the margins from a buffer.

    Args:
        padded_values: A buffer from `allocate_padded`.

    Returns:
        A view, (planes, rows, columns).
    """
    return padded_values[PAST_PLANES:, TAP_RADIUS:-TAP_RADIUS, TAP_RADIUS:-TAP_RADIUS]


@kernel()
def predict(
    padded_values: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    class_by_level: np.ndarray,
    steps: np.ndarray,
    max_value: int,
    symbols: np.ndarray,
    contexts: np.ndarray,
    cursors: np.ndarray,
) -> bool:
    """Reconstruct each voxel as its prediction plus an integer multiple of the step.

    Args:
        padded_values: A buffer from `allocate_padded`, which receives the decoded values.
        offsets: The flat offset of each tap in that buffer, (taps,).
        weights: Weights with `WEIGHT_BITS` fractional bits, (1 + classes, taps).
        class_by_level: The class of each activity level, (levels,).
        steps: Quantisation steps with `STEP_BITS` fractional bits, (planes,).
        max_value: Decoded values are clipped to [0, `max_value`].
        symbols: (voxels,). To encode, the original values, which are overwritten with quantised
            residuals. To decode, those residuals, sorted by context.
        contexts: Receives the context of each voxel when encoding, (voxels,).
        cursors: Empty to encode. To decode, the start and end of each context in `symbols`,
            (contexts, 2); the starts are advanced in place.

    Returns:
        False if a context has too few symbols, otherwise True.
    """
    depth, height, width = padded_values.shape
    area, is_encoding = height * width, len(cursors) == 0
    flat = padded_values.reshape(-1)
    magnitudes = np.zeros(2 * area, np.int32)  # of the symbols in this plane and the previous
    voxel_index = 0
    for z in range(PAST_PLANES, depth):
        step = np.int64(steps[z - PAST_PLANES])
        half_step = step >> (STEP_BITS + 1)
        current_base, previous_base = z % 2 * area, (z + 1) % 2 * area
        plane = padded_values[z]
        plane[:TAP_RADIUS] = padded_values[z - 1, TAP_RADIUS]
        for y in range(TAP_RADIUS, height - TAP_RADIUS):
            plane[y, :TAP_RADIUS] = plane[y - 1, TAP_RADIUS]
            for plane_offset in range(y * width + TAP_RADIUS, (y + 1) * width - TAP_RADIUS):
                centre, above, previous = (
                    current_base + plane_offset,
                    current_base + plane_offset - width,
                    previous_base + plane_offset,
                )
                activity = (
                    4 * (magnitudes[centre - 1] + magnitudes[above])
                    + 3 * (magnitudes[above - 1] + magnitudes[above + 1])
                    + 2
                    * (magnitudes[centre - 2] + magnitudes[above - width] + magnitudes[previous])
                    + (magnitudes[centre - 3] + magnitudes[above - 2] + magnitudes[above + 2])
                    + (
                        magnitudes[above - width - 1]
                        + magnitudes[above - width + 1]
                        + magnitudes[above - 2 * width]
                    )
                    + (magnitudes[previous - 1] + magnitudes[previous + 1])
                    + (magnitudes[previous - width] + magnitudes[previous + width])
                )
                level = _LEVEL_BY_ACTIVITY[min(activity, len(_LEVEL_BY_ACTIVITY) - 1)]
                weight_row = class_by_level[level] + 1 if z > PAST_PLANES else 0
                flat_index = z * area + plane_offset
                left, total = np.int64(flat[flat_index - 1]), np.int64(1 << (WEIGHT_BITS - 1))
                for tap in range(len(offsets)):
                    total += weights[weight_row, tap] * (
                        flat[np.uint64(flat_index + offsets[tap])] - left
                    )
                prediction: Any = min(max(left + (total >> WEIGHT_BITS), 0), max_value)
                context = level + LEVEL_COUNT * (prediction <= half_step)
                if is_encoding:
                    residual = symbols[voxel_index] - prediction
                    symbol = (
                        ((abs(residual) << STEP_BITS) + step // 2)
                        // step
                        * (-1 if residual < 0 else 1)
                    )
                    symbols[voxel_index], contexts[voxel_index] = symbol, context
                    voxel_index += 1
                else:
                    if cursors[context, 0] == cursors[context, 1]:
                        return False
                    symbol = symbols[cursors[context, 0]]
                    cursors[context, 0] += 1
                decoded_residual = (symbol * step + (1 << (STEP_BITS - 1))) >> STEP_BITS
                flat[flat_index] = min(max(prediction + decoded_residual, 0), max_value)
                magnitudes[centre] = min(abs(symbol), 1 << 20)
            plane[y, width - TAP_RADIUS :] = plane[y, width - TAP_RADIUS - 1]
        plane[height - TAP_RADIUS :] = plane[height - TAP_RADIUS - 1]
        if z == PAST_PLANES:
            padded_values[z - 1] = plane
    return True
