"""Direct Fourier inversion of parallel projections, by gridding.

By the Fourier slice theorem, the transform of a view is a radial line of the image's transform. The
lines are density-compensated with the ramp filter and gridded onto a Cartesian grid, whose inverse
transform is the image.
"""

import math
from itertools import product

import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.operators import ConeBeam, Geometry, ParallelBeam
from ddl_torch.tasks.ct.redundancy_weights import compute_redundancy_weights
from ddl_torch.tasks.fbp import FilterWindow, build_ramp_filter, check_sinogram, find_fft_length

# The width of the Kaiser-Bessel kernel in grid cells, and the oversampling factor of the grid.
_KERNEL_WIDTH, _OVERSAMPLING = 4, 2
# The shape parameter that minimises aliasing (Beatty, Nishimura and Pauly, 2005).
_KERNEL_BETA = math.pi * math.sqrt((_KERNEL_WIDTH * (1 - 0.5 / _OVERSAMPLING)) ** 2 - 0.8)
_SLICE_CHUNK_SIZE = 8


def fourier_inversion(
    sinogram: Tensor, geometry: Geometry, *, window: FilterWindow = "ramp", cutoff: float = 1.0
) -> Tensor:
    """Reconstruct parallel projections by direct Fourier inversion.

    Args:
        sinogram: Line integrals, (batch, 1, views, bins).
        geometry: A parallel beam.
        window: The apodisation window of the ramp filter.
        cutoff: The frequency at which the window ends, as a fraction of the detector's Nyquist
            frequency.

    Returns:
        Attenuation in 1/mm, (batch, 1, H, W).

    Raises:
        ValueError: If the shape of `sinogram` does not match `geometry`.
        InputError: If the beam is not parallel, or a displaced detector leaves lines unmeasured.
    """
    if not isinstance(geometry, ParallelBeam):
        beam = "cone" if isinstance(geometry, ConeBeam) else "fan"
        raise InputError(f"Fourier inversion needs parallel rays, not a {beam} beam; use fbp.")
    check_sinogram(sinogram, geometry)
    # The FFT is long enough that no pixel receives the periodic copy of any bin.
    max_radius_mm = math.hypot(*geometry.size) * geometry.pixel_mm / 2 + abs(geometry.offset_mm)
    fft_length = find_fft_length(
        math.ceil(2 * max_radius_mm / geometry.detector_mm) + geometry.detectors
    )
    cycles_per_bin = torch.fft.rfftfreq(fft_length, dtype=torch.float64)
    angles = torch.tensor(geometry.angles, dtype=torch.float64)[:, None]
    cycles_per_pixel = cycles_per_bin * geometry.pixel_mm / geometry.detector_mm
    row_frequency, column_frequency = (
        -angles.sin() * cycles_per_pixel,
        angles.cos() * cycles_per_pixel,
    )

    # The FFT origins are bin 0 and pixel size // 2; a linear phase moves them to the axis.
    row_shift, column_shift = ((1 - count % 2) / 2 for count in geometry.size)
    phase_cycles = (
        cycles_per_bin * geometry.axis_bin
        + row_frequency * row_shift
        + column_frequency * column_shift
    )
    response = build_ramp_filter(fft_length, window, cutoff) / (fft_length * geometry.detector_mm)
    response[1:-1] *= 2  # These also represent their negative frequencies.
    # Detail finer than the pixels would only alias.
    response = response * (torch.maximum(row_frequency.abs(), column_frequency.abs()) <= 0.5)
    factors = (response * torch.exp(2j * math.pi * phase_cycles)).to(sinogram.dtype.to_complex())

    weights, factors = (
        torch.from_numpy(compute_redundancy_weights(geometry)).to(sinogram),
        factors.to(sinogram.device),
    )
    axes = [
        _GriddingAxis(pixel_count, frequency.flatten(), sinogram)
        for pixel_count, frequency in zip(
            geometry.size, (row_frequency, column_frequency), strict=True
        )
    ]
    images = [
        _apply_adjoint_nufft(
            (torch.fft.rfft(chunk[:, 0] * weights, fft_length) * factors).flatten(1), *axes
        )
        for chunk in sinogram.split(_SLICE_CHUNK_SIZE)
    ]
    return torch.cat(images)[:, None]


class _GriddingAxis:
    """Gridding tables of one axis: (taps, samples) cells and weights, and per-pixel apodisation."""

    def __init__(self, pixel_count: int, cycles_per_pixel: Tensor, like: Tensor) -> None:
        self.size = find_fft_length(_OVERSAMPLING * pixel_count)
        position = cycles_per_pixel * self.size
        cells = torch.ceil(position - _KERNEL_WIDTH / 2) + torch.arange(_KERNEL_WIDTH)[:, None]
        distance = (2 * (cells - position) / _KERNEL_WIDTH).to(like)
        self.cells = (cells.long() % self.size).to(like.device)
        self.weights = torch.i0(_KERNEL_BETA * (1 - distance**2).clamp(min=0).sqrt())
        pixel_offsets = torch.arange(pixel_count, device=like.device) - pixel_count // 2
        root = (
            _KERNEL_BETA**2 - (math.pi * _KERNEL_WIDTH / self.size * pixel_offsets.to(like)) ** 2
        ).sqrt()
        self.pixel_cells, self.apodisation = (
            pixel_offsets % self.size,
            _KERNEL_WIDTH * root.sinh() / root,
        )


def _apply_adjoint_nufft(
    amplitudes: Tensor, row_axis: _GriddingAxis, column_axis: _GriddingAxis
) -> Tensor:
    """Grid (batch, samples) Fourier amplitudes and return the real images, (batch, H, W)."""
    components = torch.view_as_real(amplitudes).mT.flatten(0, 1).contiguous()
    grid = components.new_zeros(len(components), row_axis.size * column_axis.size)
    for row, column in product(range(_KERNEL_WIDTH), repeat=2):
        cells = row_axis.cells[row] * column_axis.size + column_axis.cells[column]
        contributions = components * (row_axis.weights[row] * column_axis.weights[column])
        grid.scatter_add_(1, cells.expand_as(contributions), contributions)
    spectra = torch.complex(grid[0::2], grid[1::2]).unflatten(1, (row_axis.size, column_axis.size))
    row_transforms = torch.fft.ifft(spectra, norm="forward")[..., column_axis.pixel_cells]
    images = torch.fft.ifft(row_transforms, dim=1, norm="forward").real[:, row_axis.pixel_cells]
    return images / (row_axis.apodisation[:, None] * column_axis.apodisation)
