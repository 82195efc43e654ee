"""Filtered back-projection for parallel, fan and cone beams, at any set of angles."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from ddl_torch.operators import ConeBeam, FanBeam, Geometry
from ddl_torch.operators.backprojection import ViewChunks, backproject_pixel_driven
from ddl_torch.tasks.ct.redundancy_weights import (
    check_detector_coverage,
    compute_redundancy_weights,
)

FilterWindow = Literal["ramp", "shepp_logan", "cosine", "hamming", "hann"]

# Views are filtered in chunks of about this many rays, in multiples of this view count.
_CPU_RAY_CHUNK_SIZE, _VIEW_CHUNK_MULTIPLE = 1 << 17, 32
_GPU_RAY_CHUNK_SIZE = 1 << 24


def compute_ray_spacing(geometry: Geometry) -> float:
    """Compute the spacing of adjacent rays at the rotation axis.

    Args:
        geometry: The scan geometry.

    Returns:
        The bin pitch divided by the magnification, in mm.
    """
    return geometry.detector_mm / geometry.axis_magnification


def filtered_back_projection(
    sinogram: Tensor,
    geometry: Geometry,
    *,
    window: FilterWindow = "ramp",
    cutoff: float = 1.0,
) -> Tensor:
    """Reconstruct by filtered back-projection; for a cone, by Feldkamp, Davis and Kress (FDK).

    Args:
        sinogram: Line integrals, (batch, 1, *geometry.data_shape).
        geometry: A parallel, fan or cone beam, with any angles and detector offset.
        window: The apodisation window of the ramp filter.
        cutoff: The frequency at which the window ends, as a fraction of the detector's Nyquist
            frequency.

    Returns:
        Attenuation in 1/mm, (batch, 1, *geometry.image_shape).

    Raises:
        ValueError: If the shape of `sinogram` does not match `geometry`.
        InputError: If a displaced detector leaves lines through the object unmeasured.
    """
    check_sinogram(sinogram, geometry)
    padded_geometry, fft_length, response, weights = _prepare_filter(geometry, window, cutoff)
    response = response.to(sinogram.device, sinogram.dtype.to_complex())
    weights = weights.to(sinogram)
    if isinstance(geometry, ConeBeam):
        projections, obliquity = (
            sinogram[:, 0],
            torch.from_numpy(geometry.compute_obliquity()).to(sinogram),
        )
    else:
        projections, obliquity = sinogram[:, 0, :, None], sinogram.new_ones(1)

    def iterate_filtered_views() -> ViewChunks:
        ray_chunk_size = _CPU_RAY_CHUNK_SIZE if sinogram.is_cpu else _GPU_RAY_CHUNK_SIZE
        view_chunk_size = _VIEW_CHUNK_MULTIPLE * max(
            1, ray_chunk_size // (_VIEW_CHUNK_MULTIPLE * projections[:, 0].numel())
        )
        for start in range(0, len(weights), view_chunk_size):
            views = slice(start, min(start + view_chunk_size, len(weights)))
            spectrum = torch.fft.rfft(
                projections[:, views] * (weights[views] / obliquity), fft_length
            )
            yield (
                views,
                torch.fft.irfft(spectrum.mul_(response), fft_length)[
                    ..., : padded_geometry.detectors
                ],
            )

    return backproject_pixel_driven(padded_geometry, iterate_filtered_views(), sinogram)[:, None]


@lru_cache(maxsize=2)
@torch.inference_mode(False)
def _prepare_filter(
    geometry: Geometry, window: FilterWindow, cutoff: float
) -> tuple[Geometry, int, Tensor, Tensor]:
    """Return the padded geometry, the FFT length, the filter response and the ray weights."""
    padded_geometry, leading_bin_count = pad_detector(geometry)
    fft_length = find_fft_length(
        2
        * max(geometry.detectors + leading_bin_count, padded_geometry.detectors - leading_bin_count)
    )
    response = build_ramp_filter(fft_length, window, cutoff) / compute_ray_spacing(geometry)
    # The linear phase shifts bin 0 to index `leading_bin_count` of the padded detector.
    response = response * torch.exp(
        -2j * math.pi * leading_bin_count / fft_length * torch.arange(len(response)).double()
    )
    return (
        padded_geometry,
        fft_length,
        response,
        torch.from_numpy(compute_redundancy_weights(geometry))[:, None],
    )


def check_sinogram(sinogram: Tensor, geometry: Geometry) -> None:
    """Check that a sinogram can be reconstructed analytically.

    Args:
        sinogram: Line integrals, (batch, 1, *geometry.data_shape).
        geometry: The scan geometry.

    Raises:
        ValueError: If the shape of `sinogram` does not match `geometry`.
        InputError: If a displaced detector leaves lines through the object unmeasured.
    """
    if sinogram.shape[1:] != (1, *geometry.data_shape):
        expected = ", ".join(map(str, ("batch", 1, *geometry.data_shape)))
        raise ValueError(f"this geometry expects ({expected}), got {tuple(sinogram.shape)}")
    check_detector_coverage(sinogram, geometry)


def pad_detector(geometry: Geometry) -> tuple[Geometry, int]:
    """Pad the detector with bins for the tails of the ramp filter.

    Pixels that project outside the detector in some views need the tails. Far from the detector the
    tails are nearly constant, so the padding is bounded.

    Args:
        geometry: The scan geometry.

    Returns:
        The padded geometry, and the number of bins added before bin 0.
    """
    radius = math.hypot(*geometry.size) * geometry.pixel_mm / 2
    if isinstance(geometry, FanBeam):
        radius /= math.sqrt(1 - (radius / geometry.source_to_axis_mm) ** 2)
    side_widths = np.array([geometry.axis_bin, geometry.detectors - 1 - geometry.axis_bin])
    half_width = min(
        radius / compute_ray_spacing(geometry), side_widths.max() + geometry.detectors // 2
    )
    leading_bin_count, trailing_bin_count = (
        np.ceil(half_width - side_widths).clip(0).astype(int).tolist()
    )
    offset_mm = (
        geometry.offset_mm + (trailing_bin_count - leading_bin_count) / 2 * geometry.detector_mm
    )
    return replace(
        geometry,
        detectors=leading_bin_count + geometry.detectors + trailing_bin_count,
        offset_mm=offset_mm,
    ), leading_bin_count


def find_fft_length(min_length: int) -> int:
    """Find the shortest even FFT length that is 1, 3 or 5 times a power of two.

    Args:
        min_length: The lower bound, in samples.

    Returns:
        A length of at least `min_length`.
    """
    return min(
        odd_factor << max(1, (math.ceil(min_length / odd_factor) - 1).bit_length())
        for odd_factor in (1, 3, 5)
    )


def build_ramp_filter(length: int, window: FilterWindow, cutoff: float) -> Tensor:
    """Build the frequency response of a windowed ramp filter.

    Args:
        length: The length of the real FFT, in bins.
        window: The apodisation window.
        cutoff: The frequency at which the window ends, as a fraction of the Nyquist frequency.

    Returns:
        The response in cycles per bin, float64 (length // 2 + 1,).
    """
    # Sampling the band-limited kernel in space, instead of |f|, avoids a DC bias in the image.
    lags = torch.fft.fftfreq(length, 1 / length, dtype=torch.float64).round()
    kernel = torch.where(lags % 2 == 1, -((math.pi * lags) ** -2), 0)
    kernel[0] = 0.25
    frequency = 2 * torch.arange(length // 2 + 1, dtype=torch.float64) / length / cutoff
    taper = {
        "ramp": torch.ones_like(frequency),
        "shepp_logan": torch.sinc(frequency / 2),
        "cosine": torch.cos(math.pi * frequency / 2),
        "hamming": 0.54 + 0.46 * torch.cos(math.pi * frequency),
        "hann": torch.cos(math.pi * frequency / 2) ** 2,
    }[window]
    return torch.fft.rfft(kernel).real * taper * (frequency <= 1)
