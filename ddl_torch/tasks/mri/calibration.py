"""The autocalibration signal (ACS): the fully sampled centre of k-space, and its images."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch._utils.tensors import square_magnitude
from ddl_torch.errors import InputError
from ddl_torch.operators import centred_ifft, crop_or_pad

MIN_ACS_SIZE, DEFAULT_ACS_SIZE = 8, 24
_MAX_DC_OFFSET = 3  # samples by which a field gradient can displace the peak of k-space


def find_acs_size(mask: Tensor, max_size: int = DEFAULT_ACS_SIZE) -> tuple[int, int]:
    """Find the largest fully sampled region at the centre of k-space.

    Args:
        mask: (H, W) boolean sampling mask.
        max_size: The upper limit for each side, in samples.

    Returns:
        The (height, width) of the region; at least (1, 1).
    """
    central_mask = crop_or_pad(mask, [min(max_size, length) for length in mask.shape]).cpu().numpy()
    if central_mask.all():
        return central_mask.shape

    def is_fully_sampled(size: list[int]) -> bool:
        top, left = (
            length // 2 - n // 2 for length, n in zip(central_mask.shape, size, strict=True)
        )
        return bool(central_mask[top : top + size[0], left : left + size[1]].all())

    size, has_grown = [1, 1], True
    while has_grown:
        has_grown = False
        for axis in (0, 1):
            larger = [n + (axis == index) for index, n in enumerate(size)]
            if larger[axis] <= central_mask.shape[axis] and is_fully_sampled(larger):
                size, has_grown = larger, True
    return size[0], size[1]


def require_acs_size(mask: Tensor, max_size: int = DEFAULT_ACS_SIZE) -> tuple[int, int]:
    """Find the ACS size as `find_acs_size` does, and check that it suffices for calibration.

    Args:
        mask: (H, W) boolean sampling mask.
        max_size: The upper limit for each side, in samples.

    Returns:
        The (height, width) of the region.

    Raises:
        InputError: A side is shorter than `MIN_ACS_SIZE`.
    """
    size = find_acs_size(mask, max_size)
    if min(size) < MIN_ACS_SIZE:
        raise InputError(
            f"only {size[0]} x {size[1]} samples are complete at the centre of k-space, and "
            f"calibration needs {MIN_ACS_SIZE} x {MIN_ACS_SIZE}; check the order of the axes "
            "(--axes) and "
            "that k-space is centred. nlinv needs only a few neighbouring lines."
        )
    return size


def find_echo_shift(kspace: Tensor, mask: Tensor) -> tuple[int, int]:
    """Find the offset of the k-space peak from index n // 2.

    Partial Fourier data and asymmetric echoes that are saved without padding are off centre.

    Args:
        kspace: (coils, H, W).
        mask: (H, W) boolean sampling mask.

    Returns:
        The (y, x) offset in samples. A component is zero if it is at most 3 samples, or if the
        shift would leave too small an ACS region.
    """
    peak_index = divmod(int(square_magnitude(kspace).sum(0).argmax()), mask.shape[1])
    offsets = (index - length // 2 for index, length in zip(peak_index, mask.shape, strict=True))
    shift_y, shift_x = (offset if abs(offset) > _MAX_DC_OFFSET else 0 for offset in offsets)
    if not kspace.any() or shift_y == shift_x == 0:
        return 0, 0
    min_acs_size = min(*find_acs_size(mask), 2 * MIN_ACS_SIZE)
    shifts = (shift_y, shift_x), (shift_y, 0), (0, shift_x), (0, 0)
    return next(
        shift for shift in shifts if min(find_acs_size(shift_kspace(mask, shift))) >= min_acs_size
    )


def shift_kspace(values: Tensor, shift: tuple[int, int]) -> Tensor:
    """Translate k-space so that the sample at offset `shift` moves to the centre.

    Args:
        values: (..., H, W) k-space or mask.
        shift: The (y, x) offset in samples.

    Returns:
        (..., H, W), with zeros in the vacated samples.
    """
    shift_y, shift_x = shift
    return functional.pad(values, (-shift_x, shift_x, -shift_y, shift_y)) if any(shift) else values


def compute_shift_phase(shift: tuple[int, int], size: tuple[int, ...]) -> Tensor:
    """Compute the phase ramp that `shift_kspace` removes from an image.

    Args:
        shift: The (y, x) offset in samples.
        size: The image size, (H, W).

    Returns:
        (H, W) complex factors of unit magnitude.
    """
    y, x = (offset * (torch.arange(n) - n // 2) / n for offset, n in zip(shift, size, strict=True))
    return torch.exp(2j * math.pi * (y[:, None] + x))


def compute_low_resolution_images(acs_region: Tensor, size: tuple[int, ...]) -> Tensor:
    """Compute images of an ACS region, with a Hann window that suppresses ringing.

    Args:
        acs_region: (..., h, w) samples at the centre of k-space.
        size: The image size, (H, W).

    Returns:
        (..., H, W) complex images.
    """
    window_y, window_x = (
        torch.cos(math.pi * (torch.arange(n, device=acs_region.device) - n // 2) / (n + 1)) ** 2
        for n in acs_region.shape[-2:]
    )
    return centred_ifft(crop_or_pad(acs_region * window_y[:, None] * window_x, size))


def compute_virtual_coils(kspace: Tensor) -> Tensor:
    """Compute the principal components of the coil channels.

    Args:
        kspace: (..., coils, h, w).

    Returns:
        (..., coils, coils), with one component per column in descending order of energy. The
        largest entry of each is real, so that the result does not depend on the eigensolver.
    """
    samples = kspace.flatten(-2).to(torch.complex128)
    vectors = torch.linalg.eigh(samples @ samples.mH).eigenvectors.flip(-1)
    largest = vectors.take_along_dim(vectors.abs().argmax(-2, keepdim=True), -2)
    return (vectors * largest.sgn().conj()).to(kspace.dtype)
