"""Coil combination, and the simulation of coil sensitivities and image phase."""

import math

import torch
from torch import Tensor

from ddl_torch._utils.tensors import square_magnitude
from ddl_torch.operators import resize
from ddl_torch.tasks.measurement import replace_zeros_with_one


def root_sum_of_squares(images: Tensor) -> Tensor:
    """Combine coils, or the sets of an image, by the root sum of squares.

    Args:
        images: (..., coils, H, W), real or complex.

    Returns:
        (..., 1, H, W) magnitudes.
    """
    power = square_magnitude(images).sum(-3, keepdim=True)
    # Several times faster than `vector_norm`. Masking keeps the gradient finite at zero.
    return replace_zeros_with_one(power).sqrt() * (power > 0)


def normalise_sensitivity_maps(maps: Tensor) -> Tensor:
    """Scale sensitivity maps to a root sum of squares of 1 wherever it is not zero.

    Args:
        maps: (..., coils, H, W).

    Returns:
        Maps of the same shape.
    """
    return maps * replace_zeros_with_one(root_sum_of_squares(maps)).reciprocal()


def simulate_sensitivity_maps(
    size: tuple[int, ...], coil_count: int, generator: torch.Generator
) -> Tensor:
    """Simulate small loop coils on an irregular ring, displaced from the slice plane.

    Args:
        size: The image size, (H, W).
        coil_count: The number of coils.
        generator: The source of the coils' random positions and gains.

    Returns:
        (coils, H, W) complex maps with a root sum of squares of 1.
    """

    def draw_jitter(amplitude: float) -> Tensor:
        return amplitude * (2 * torch.rand(coil_count, 1, 1, generator=generator) - 1)

    y, x = (torch.linspace(-1, 1, n) * n / max(size) for n in size)
    pixels = torch.complex(*torch.broadcast_tensors(x, y[:, None]))
    angular_offset = torch.rand((), generator=generator) + draw_jitter(0.2)
    angles = 2 * math.pi * (torch.arange(coil_count)[:, None, None] + angular_offset) / coil_count
    offsets = pixels - torch.polar(1.5 + draw_jitter(0.1), angles)
    distance_squared = offsets.real.square() + offsets.imag.square() + (0.5 + draw_jitter(0.4)) ** 2
    # A dipole's transverse field falls with the cube of distance and winds once around the loop.
    gain = torch.polar(1 + draw_jitter(0.3), draw_jitter(math.pi))
    fields = offsets.conj() * (distance_squared**-2) * gain
    return normalise_sensitivity_maps(fields)


def simulate_image_phase(magnitude: Tensor, generator: torch.Generator) -> Tensor:
    """Simulate phase: a smooth background, weaker local terms, and tissue-dependent shifts.

    Args:
        magnitude: (H, W) image with a nominal range of 0 to 1.
        generator: The source of random numbers.

    Returns:
        (H, W) phase in radians.
    """

    def draw_smooth_field(knot_count: int, max_sigma: float) -> Tensor:
        sigma = max_sigma * torch.rand((), generator=generator)
        coarse = sigma * torch.randn(1, 1, knot_count, knot_count, generator=generator)
        return resize(coarse.to(magnitude), tuple(magnitude.shape))[0, 0]

    # Fat precesses slower than water, so in many scans the phase jumps at its bright edges.
    # A prior trained without such discontinuities aliases the scalp into the brain.
    threshold_draw, shift_draw = torch.rand(2, generator=generator).tolist()
    fat_mask = torch.sigmoid((magnitude - 0.3 - 0.5 * threshold_draw) / 0.03) * (
        draw_smooth_field(6, 1.0) > 0
    )
    chemical_shift = fat_mask * 2.0 * (2 * shift_draw - 1) ** 3
    background_phase = draw_smooth_field(4, 2.0) + draw_smooth_field(16, 0.3)
    return background_phase + draw_smooth_field(8, 0.5) * magnitude.clamp(max=1.5) + chemical_shift
