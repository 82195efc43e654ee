"""Both gradients of a soft threshold in one pass over the codes, on the CPU."""

import numpy as np
import torch
from torch import Tensor

from ddl_torch._jit.compilation import kernel, run_in_parallel

# Each block of rows has its own sum, so the result does not depend on the number of threads.
_ROW_BLOCK_SIZE = 256


def compute_gradients_cpu(gradient: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
    """Backpropagate through a real soft threshold that has one threshold per column.

    Args:
        gradient: Gradient with respect to the output, (..., K).
        result: Output of the soft threshold, (..., K).

    Returns:
        The gradients with respect to the input values, (..., K), and to the thresholds, (K,).
    """
    column_count = result.shape[-1]
    values_gradient = result.new_empty(result.shape)
    arrays = [
        x.detach().contiguous().view(-1, column_count).numpy()
        for x in (gradient, result, values_gradient)
    ]
    block_sums = torch.zeros(
        -(-len(arrays[0]) // _ROW_BLOCK_SIZE), column_count, dtype=result.dtype
    )
    run_in_parallel(
        lambda start, stop: _gradient_kernel(*arrays, block_sums.numpy(), start, stop),
        len(block_sums),
    )
    return values_gradient, block_sums.sum(0)


@kernel()
def _gradient_kernel(
    gradient: np.ndarray,
    result: np.ndarray,
    values_gradient: np.ndarray,
    block_sums: np.ndarray,
    start: int,
    stop: int,
) -> None:
    zero = result.dtype.type(0)
    for row in range(start * _ROW_BLOCK_SIZE, min(stop * _ROW_BLOCK_SIZE, len(result))):
        block = row // _ROW_BLOCK_SIZE
        for column in range(result.shape[1]):
            output_gradient, code = gradient[row, column], result[row, column]
            masked_gradient = output_gradient if code != zero else zero
            values_gradient[row, column] = masked_gradient
            block_sums[block, column] += masked_gradient if code < zero else -masked_gradient
