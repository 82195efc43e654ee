"""The SENSE normal operator on the CPU.

Images are split into panels of adjacent columns, which fill a vector and stay in cache. For a mask
of complete lines, the transform along the lines cancels, and each panel is processed for all coils
in one pass. Masking also conjugates k-space, which turns the inverse transform into a forward one
and avoids conjugating the maps; the sum is conjugated back at the end.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ddl_torch._jit.compilation import kernel, run_in_parallel
from ddl_torch._jit.simd import LANES, add, inner_kernel, load, multiply, split_complex, store
from ddl_torch._jit.simd_fft import (
    FftPlan,
    compute_digit_reversal,
    fft_from_digit_reversed,
    fft_to_digit_reversed,
    get_fft_plan,
    multiply_complex,
)

_PANEL_WIDTH = LANES // 2


class CpuNormal:
    """The normal operator AᴴA of `Sense`, as fused CPU kernels.

    Args:
        maps: Sensitivity maps, (batch or 1, sets, coils, H, W).
        sampled: The centred boolean sampling mask, (batch or 1, H or 1, W or 1).
    """

    def __init__(self, maps: Tensor, sampled: Tensor) -> None:
        has_full_rows, has_full_columns = (
            torch.equal(sampled.all(d), sampled.any(d)) for d in (-1, -2)
        )
        self._is_line_mask = has_full_rows or has_full_columns
        self._transposed = has_full_columns and not has_full_rows
        sampled = self._orient_images(sampled.expand(-1, *maps.shape[-2:]))
        self._maps = _split_into_panels(self._orient_images(maps))

        # FᴴMF is a circular convolution, so all centring shifts cancel except that of the mask.
        rows, columns = ((compute_digit_reversal(n) + n // 2) % n for n in sampled.shape[1:])
        if self._is_line_mask:
            mask = sampled[:, rows, :1].expand(-1, -1, _PANEL_WIDTH)
        else:
            mask = sampled[:, rows][:, :, columns].mT
        self._weights = _split_into_panels(mask * (1 - 1j))
        self._scale = 1 / (len(rows) if self._is_line_mask else len(rows) * len(columns))

    def __call__(self, x: Tensor) -> Tensor:
        """Return AᴴAx for complex `x`, (batch, sets, H, W), expanded to the full batch size."""
        x = self._orient_images(x.detach())
        panels = _split_into_panels(x)
        result = torch.zeros_like(panels)
        operands = [
            torch.view_as_real(operand.to(x.dtype)).flatten(-2).numpy()
            for operand in (panels, self._maps, self._weights, result)
        ]
        for item in range(len(x)):
            self._accumulate_item(
                x.shape[-1], *(operand[item % len(operand)] for operand in operands)
            )
        accumulator = result.conj_physical_().mul_(self._scale).transpose(-2, -3).flatten(-2)
        return self._orient_images(accumulator[..., : x.shape[-1]]).contiguous()

    def _accumulate_item(
        self,
        width: int,
        images: np.ndarray,
        maps: np.ndarray,
        weights: np.ndarray,
        accumulator: np.ndarray,
    ) -> None:
        _, coil_count, panel_count, height, _ = maps.shape
        column_plan = get_fft_plan(height, images.dtype)
        if self._is_line_mask:
            run_in_parallel(
                partial(_filter_lines, images, maps, weights[0], column_plan, accumulator),
                panel_count,
            )
            return
        # One coil's image between the two transforms, transposed and in panels.
        plane, row_plan = np.zeros_like(weights), get_fft_plan(width, images.dtype)
        for coil in range(coil_count):
            run_in_parallel(
                partial(_fill_plane, images, maps, coil, column_plan, plane), panel_count
            )
            run_in_parallel(partial(_filter_plane, plane, weights, row_plan), len(plane))
            run_in_parallel(
                partial(_accumulate_plane, plane, maps, coil, column_plan, accumulator), panel_count
            )

    def _orient_images(self, images: Tensor) -> Tensor:
        return images.mT if self._transposed else images


def _split_into_panels(images: Tensor) -> Tensor:
    """Rearrange (..., H, W) as contiguous (..., panels, H, columns), padded with zeros."""
    if padding := -images.shape[-1] % _PANEL_WIDTH:
        images = torch.nn.functional.pad(images, (0, padding))
    return images.unflatten(-1, (-1, _PANEL_WIDTH)).transpose(-2, -3).contiguous().resolve_conj()


@kernel()
def _filter_lines(
    images: np.ndarray,
    maps: np.ndarray,
    weights: np.ndarray,
    column_plan: FftPlan,
    accumulator: np.ndarray,
    start: int,
    stop: int,
) -> None:
    buffer, scratch = np.empty_like(weights), np.empty_like(weights)
    for panel in range(start, stop):
        for coil in range(maps.shape[1]):
            _compute_coil_image(images, maps, coil, panel, buffer)
            _filter_panel(buffer, scratch, weights, column_plan)
            _accumulate_coil(buffer, maps, coil, panel, accumulator)


@kernel()
def _fill_plane(
    images: np.ndarray,
    maps: np.ndarray,
    coil: int,
    column_plan: FftPlan,
    plane: np.ndarray,
    start: int,
    stop: int,
) -> None:
    buffer, scratch = np.empty_like(images[0, 0]), np.empty_like(images[0, 0])
    for panel in range(start, stop):
        _compute_coil_image(images, maps, coil, panel, buffer)
        fft_to_digit_reversed(buffer, scratch, column_plan)
        _transpose_panel(buffer, plane, panel, np.bool_(True))


@kernel()
def _filter_plane(
    plane: np.ndarray, weights: np.ndarray, row_plan: FftPlan, start: int, stop: int
) -> None:
    scratch = np.empty_like(plane[0])
    for panel in range(start, stop):
        _filter_panel(plane[panel], scratch, weights[panel], row_plan)


@kernel()
def _accumulate_plane(
    plane: np.ndarray,
    maps: np.ndarray,
    coil: int,
    column_plan: FftPlan,
    accumulator: np.ndarray,
    start: int,
    stop: int,
) -> None:
    buffer, scratch = np.zeros_like(accumulator[0, 0]), np.empty_like(accumulator[0, 0])
    for panel in range(start, stop):
        _transpose_panel(buffer, plane, panel, np.bool_(False))
        fft_from_digit_reversed(buffer, scratch, column_plan)
        _accumulate_coil(buffer, maps, coil, panel, accumulator)


@inner_kernel
def _compute_coil_image(
    images: np.ndarray, maps: np.ndarray, coil: int, panel: int, buffer: np.ndarray
) -> None:
    for set_index in range(len(maps)):
        image, sensitivity = images[set_index, panel], maps[set_index, coil, panel]
        for offset in range(0, buffer.size, LANES):
            product = multiply_complex(
                load(image, offset), *split_complex(load(sensitivity, offset))
            )
            store(buffer, offset, add(load(buffer, offset), product) if set_index else product)


@inner_kernel
def _accumulate_coil(
    buffer: np.ndarray, maps: np.ndarray, coil: int, panel: int, accumulator: np.ndarray
) -> None:
    for set_index in range(len(maps)):
        image, sensitivity = accumulator[set_index, panel], maps[set_index, coil, panel]
        for offset in range(0, buffer.size, LANES):
            product = multiply_complex(
                load(buffer, offset), *split_complex(load(sensitivity, offset))
            )
            store(image, offset, add(load(image, offset), product))


@inner_kernel
def _filter_panel(
    buffer: np.ndarray, scratch: np.ndarray, weights: np.ndarray, plan: FftPlan
) -> None:
    fft_to_digit_reversed(buffer, scratch, plan)
    for offset in range(0, buffer.size, LANES):
        store(buffer, offset, multiply(load(buffer, offset), load(weights, offset)))
    fft_from_digit_reversed(buffer, scratch, plan)


@inner_kernel
def _transpose_panel(buffer: np.ndarray, plane: np.ndarray, panel: int, into_plane: bool) -> None:
    """Copy between one panel of an image and the panels of its transpose."""
    first_column = panel * _PANEL_WIDTH
    for block in range(len(plane)):
        panel_block, plane_block = buffer[block * _PANEL_WIDTH :], plane[block, first_column:]
        source, target = (panel_block, plane_block) if into_plane else (plane_block, panel_block)
        for row in range(min(_PANEL_WIDTH, len(target))):
            for column in range(min(_PANEL_WIDTH, len(source))):
                real, imaginary = source[column, 2 * row], source[column, 2 * row + 1]
                target[row, 2 * column], target[row, 2 * column + 1] = real, imaginary
