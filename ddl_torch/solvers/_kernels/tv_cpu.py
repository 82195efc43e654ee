"""The inner steps of total variation on real 2D images, fused into CPU kernels."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ddl_torch._jit.compilation import kernel, run_in_parallel

Array = NDArray[np.floating]
_fastmath_kernel = kernel(fastmath={"contract", "reassoc", "nsz", "nnan"}, error_model="numpy")


@_fastmath_kernel
def _compute_row_differences(image: Array, row: int, dy: Array, dx: Array) -> None:
    current_row, next_row = image[row], image[min(row + 1, len(image) - 1)]
    for column in range(len(current_row)):
        dy[column] = next_row[column] - current_row[column]
    for column in range(len(current_row) - 1):
        dx[column] = current_row[column + 1] - current_row[column]
    dx[-1] = 0


@_fastmath_kernel
def _compute_adjoint_row(dy_above: Array, dy: Array, dx: Array, factor: float, out: Array) -> None:
    """Compute one row of ∇ᵀ, from differences whose last value along each axis is zero."""
    out[0] = factor * (dy_above[0] - dy[0] - dx[0])
    for left in range(len(out) - 1):
        out[left + 1] = factor * (dy_above[left + 1] - dy[left + 1] + dx[left] - dx[left + 1])


@_fastmath_kernel
def _dual_step_kernel(
    dual: Array, image: Array, step: float, weight: float, adjoint_dual: Array
) -> None:
    one = image.dtype.type(1)
    image_dy, image_dx, dy_above = np.zeros_like(image[0]), np.zeros_like(image[0]), 0 * image[0]
    for row in range(len(image)):
        _compute_row_differences(image, row, image_dy, image_dx)
        dy, dx = dual[0, row], dual[1, row]
        for column in range(len(dy)):
            a, b = (
                dy[column] + step * image_dy[column],
                dx[column] + step * image_dx[column],
            )
            scale = one / np.sqrt(max(a * a + b * b, one))
            dy[column], dx[column] = a * scale, b * scale
        _compute_adjoint_row(dy_above, dy, dx, weight, adjoint_dual[row])
        dy_above = dy


@_fastmath_kernel
def _descent_kernel(image: Array, step: float, squared_smoothing: float, steps: int) -> None:
    one, gradient = image.dtype.type(1), np.empty_like(image)
    dy, dx, dy_above = np.zeros_like(image[0]), np.zeros_like(image[0]), np.zeros_like(image[0])
    for _ in range(steps):
        dy_above[:], squared_norm = 0, 0.0
        for row in range(len(image)):
            _compute_row_differences(image, row, dy, dx)
            for column in range(len(dy)):
                scale = one / np.sqrt(dy[column] ** 2 + dx[column] ** 2 + squared_smoothing)
                dy[column], dx[column] = dy[column] * scale, dx[column] * scale
            out, row_squared_norm = gradient[row], image.dtype.type(0)
            _compute_adjoint_row(dy_above, dy, dx, one, out)
            for column in range(len(out)):
                row_squared_norm += out[column] ** 2
            dy_above, dy, squared_norm = dy, dy_above, squared_norm + float(row_squared_norm)
        if squared_norm == 0:
            return
        pixels, flat_gradient = image.reshape(-1), gradient.reshape(-1)
        factor = image.dtype.type(step / np.sqrt(squared_norm))
        for pixel in range(len(pixels)):
            pixels[pixel] -= factor * flat_gradient[pixel]


def _expand_per_item(values: Tensor, images: Tensor) -> Array:
    return values.to(images).flatten().expand(len(images)).numpy()


def update_dual(dual: Tensor, images: Tensor, step: Tensor, weight: Tensor) -> Tensor:
    """Take one dual step of total variation.

    Args:
        dual: The dual variable, (batch, 2, 1, H, W). It is incremented by step · ∇x and projected
            onto unit balls, in place.
        images: The images x, (batch, 1, H, W).
        step: One step size, or one per item.
        weight: One weight, or one per item.

    Returns:
        weight · ∇ᵀ dual, in the shape of `images`.
    """
    adjoint_dual = images.new_empty(images.shape)
    duals, planes, adjoint_duals = (
        dual[:, :, 0].numpy(),
        images.contiguous().numpy(),
        adjoint_dual.numpy(),
    )
    steps, weights = _expand_per_item(step, images), _expand_per_item(weight, images)

    def process_items(first: int, stop: int) -> None:
        for item in range(first, stop):
            _dual_step_kernel(
                duals[item], planes[item, 0], steps[item], weights[item], adjoint_duals[item, 0]
            )

    run_in_parallel(process_items, len(images))
    return adjoint_dual


def descend_total_variation(images: Tensor, step: Tensor, steps: int, smoothing: float) -> Tensor:
    """Take normalised gradient steps on smoothed total variation.

    Args:
        images: Real images, (batch, 1, H, W).
        step: The Euclidean length of the steps: one number, or one per item.
        steps: The number of steps.
        smoothing: The gradient magnitude below which the penalty is quadratic, in image units.

    Returns:
        The last iterate, in the shape of `images`.
    """
    result = images.contiguous().clone()
    planes, step_lengths = result.numpy(), _expand_per_item(step, images)

    def process_items(first: int, stop: int) -> None:
        for item in range(first, stop):
            _descent_kernel(
                planes[item, 0], step_lengths[item], planes.dtype.type(smoothing**2), steps
            )

    run_in_parallel(process_items, len(images))
    return result
