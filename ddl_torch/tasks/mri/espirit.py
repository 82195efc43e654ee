"""Coil maps from calibration lines by ESPIRiT (Uecker et al. 2014)."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from ddl_torch._utils.tensors import square_magnitude
from ddl_torch.operators import resize_periodic
from ddl_torch.tasks.measurement import replace_zeros_with_one
from ddl_torch.tasks.mri.calibration import compute_low_resolution_images, compute_virtual_coils

_SINGULAR_VALUE_THRESHOLD = 0.02  # relative to the largest; smaller ones are not signal
_SUPPORT_THRESHOLD = 0.8  # pixels with a lower eigenvalue are outside the object
_COARSE_GRID_SIZE = 64  # the maps are smooth, so they are solved on this grid and interpolated
# An object is aliased if the second eigenvalue exceeds the threshold in this fraction of it.
_ALIASED_FRACTION, _ALIASED_EIGENVALUE = 0.02, 0.9
# Tissue below _SINGULAR_VALUE_THRESHOLD stays in the support if its low-resolution image exceeds
# this fraction of the peak, and these multiples of `noise_sigma` and of the noise estimated from
# the calibration matrix's singular values.
_MIN_TISSUE_FRACTION, _INPUT_NOISE_FACTOR, _CALIBRATION_NOISE_FACTOR = 1e-3, 2.0, 4.0


def espirit(
    calibration: Tensor,
    size: tuple[int, ...],
    *,
    set_count: int | None = 1,
    noise_sigma: float | Tensor = 0.0,
) -> Tensor:
    """Estimate coil sensitivity maps from calibration data.

    The sets are orthonormal within the object's support, and zero elsewhere. The first includes the
    smooth phase of the image, so that the image left to solve for is nearly real.

    Args:
        calibration: (batch, coils, h, w) fully sampled regions at the centre of k-space.
        size: The image size, (H, W).
        set_count: The number of map sets. None adds a second for items whose object is aliased.
        noise_sigma: The standard deviation of a complex sample, in the units of `calibration`; a
            scalar or (batch,).

    Returns:
        (batch, sets, coils, H, W) complex maps.
    """
    peak = replace_zeros_with_one(calibration.abs().amax((1, 2, 3), keepdim=True))
    calibration, noise_sigma = calibration / peak, noise_sigma / peak.flatten()
    low_resolution_images = compute_low_resolution_images(calibration, size)
    if calibration.shape[1] == 1:
        return compute_unit_phasor(low_resolution_images)[:, None]

    grid_size = tuple(min(_COARSE_GRID_SIZE, length) for length in size)
    coarse_images = compute_low_resolution_images(calibration, grid_size).movedim(1, -1)
    matrices, calibration_sigma = _compute_pixel_matrices(calibration, grid_size, noise_sigma)
    eigenvalues, eigenvectors = _compute_leading_eigenpairs(matrices, coarse_images)
    min_sigma = (_CALIBRATION_NOISE_FACTOR * calibration_sigma).maximum(
        _INPUT_NOISE_FACTOR * noise_sigma
    )
    is_dim = _find_dim_tissue(
        coarse_images, eigenvalues > _SUPPORT_THRESHOLD, min_sigma, calibration.shape[2:]
    )
    # Below the support threshold the eigenvectors are arbitrary, so the coil images give the maps.
    first_vectors = torch.where(
        is_dim & (eigenvalues <= _SUPPORT_THRESHOLD),
        _normalise_vectors(coarse_images, -1),
        eigenvectors,
    )
    maps = [
        _interpolate_maps(
            eigenvalues.masked_fill(is_dim, 1), first_vectors, coarse_images, size, []
        )
    ]
    for _ in range(min(set_count or 2, calibration.shape[1]) - 1):
        matrices = (
            matrices - (eigenvalues * eigenvectors)[..., None] * eigenvectors.conj()[..., None, :]
        )
        if (
            set_count is None
            and not _is_aliased(_compute_frobenius_norms(matrices), coarse_images).any()
        ):
            break  # the norm bounds the eigenvalue, so power iteration is unnecessary
        eigenvalues, eigenvectors = _compute_leading_eigenpairs(
            matrices, _select_dominant_columns(matrices)
        )
        if set_count is None:
            eigenvalues = eigenvalues * _is_aliased(eigenvalues, coarse_images)
            if not eigenvalues.any():
                break
        maps.append(
            _interpolate_maps(
                eigenvalues,
                eigenvectors,
                eigenvectors * (eigenvalues > _SUPPORT_THRESHOLD),
                size,
                maps,
            )
        )
    maps[0] = maps[0] * compute_unit_phasor(
        (maps[0].conj() * low_resolution_images).sum(1, keepdim=True)
    )
    return torch.stack(maps, 1)


def compute_unit_phasor(values: Tensor) -> Tensor:
    """Divide values by their magnitudes.

    Args:
        values: A complex tensor of any shape.

    Returns:
        `values / |values|`, and 1 where `values` is zero.
    """
    return torch.where(values == 0, 1, values.sgn())


def _find_dim_tissue(
    images: Tensor, support: Tensor, min_sigma: Tensor, acs_size: tuple[int, ...]
) -> Tensor:
    """Find tissue that is too dim for the retained singular values, as far from a surface coil.

    Args:
        images: (batch, *grid, coils) low-resolution images of the ACS regions.
        support: (batch, *grid, 1), where the eigenvalue exceeds the support threshold.
        min_sigma: (batch,). Tissue must be brighter than k-space noise of this standard deviation.
        acs_size: The (height, width) of the ACS regions.

    Returns:
        A (batch, *grid, 1) mask of such tissue outside `support`, with a margin around it.
    """
    grid_size, coil_count = images.shape[1:3], images.shape[3]
    power, support = square_magnitude(images).sum(-1)[:, None], support.movedim(-1, 1)
    # The Hann window of `compute_low_resolution_images` has a mean square of 3/8 along each axis.
    noise_gain = coil_count * (3 / 8) ** 2 * math.prod(acs_size) / math.prod(grid_size)
    min_power = (noise_gain * min_sigma.square().view(-1, 1, 1, 1)).maximum(
        _MIN_TISSUE_FRACTION**2 * power.amax((2, 3), keepdim=True)
    )
    radius_y, radius_x = (
        math.ceil(length / side) for length, side in zip(grid_size, acs_size, strict=True)
    )

    def dilate_mask(mask: Tensor) -> Tensor:
        padded = functional.pad(mask, (radius_x, radius_x, radius_y, radius_y))
        return padded.unfold(2, 2 * radius_y + 1, 1).any(-1).unfold(3, 2 * radius_x + 1, 1).any(-1)

    # Erosion by one low-resolution pixel removes the blur and the side lobes of bright tissue.
    core = ~dilate_mask(power <= min_power) & ~support
    return dilate_mask(dilate_mask(core)).movedim(1, -1)


def _compute_pixel_matrices(
    calibration: Tensor, grid_size: tuple[int, ...], noise_sigma: Tensor
) -> tuple[Tensor, Tensor]:
    """Transform the projection onto the signal subspace of k-space windows to image space.

    Returns:
        The (batch, *grid_size, coils, coils) matrices, and the (batch,) noise standard deviation of
        a sample as estimated from the median singular value.
    """
    batch_size, coil_count, *acs_size = calibration.shape
    kernel_size = min(6, max(3, min(acs_size) // 3))  # a small ACS has too few large windows
    blocks = functional.unfold(calibration, kernel_size)
    # The smaller of the two Gram matrices gives the basis several times faster than an SVD.
    is_tall = blocks.shape[1] > blocks.shape[2]
    energies, basis = torch.linalg.eigh(blocks.mH @ blocks if is_tall else blocks @ blocks.mH)
    # No singular value of pure noise is much larger than this.
    max_noise_singular_value = noise_sigma[:, None] * sum(map(math.sqrt, blocks.shape[1:]))
    min_energy = max_noise_singular_value.square().clamp(
        _SINGULAR_VALUE_THRESHOLD**2 * energies[:, -1:], energies[:, -1:] / 25
    )
    is_signal = energies > min_energy
    rank = max(1, int(is_signal.sum(1).max()))
    basis = (basis * is_signal[:, None])[..., -rank:]
    if is_tall:
        basis = functional.normalize(blocks @ basis, dim=1)
    projection = (basis @ basis.mH).reshape(
        batch_size, coil_count, kernel_size, kernel_size, coil_count, kernel_size, kernel_size
    )

    taps = torch.arange(kernel_size).to(energies)
    positions = ((torch.arange(n).to(energies) - n // 2) / n for n in grid_size)
    phase_y, phase_x = (
        torch.exp(2j * math.pi * coordinates[:, None, None] * (taps[:, None] - taps)) / kernel_size
        for coordinates in positions
    )
    row_transform = torch.einsum("bcijdkl,yik->byjlcd", projection, phase_y)
    matrices = phase_x.flatten(1) @ row_transform.reshape(
        batch_size, grid_size[0], kernel_size**2, coil_count**2
    )
    median_variance = energies.median(1).values.clamp(min=0) / max(blocks.shape[1:])
    return matrices.unflatten(-1, (coil_count, coil_count)), median_variance.sqrt()


def _compute_leading_eigenpairs(matrices: Tensor, initial_vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return (..., 1) eigenvalues and (..., coils) eigenvectors by power iteration.

    This is far faster here than `eigh`. For a repeated eigenvalue, the eigenvector is the
    projection of `initial_vectors` onto its eigenspace.
    """
    matrix_power = matrices
    for _ in range(3):
        matrix_power = (
            matrix_power / _compute_frobenius_norms(matrix_power).clamp(min=1e-9)[..., None]
        )
        matrix_power = matrix_power @ matrix_power
    vectors = initial_vectors
    for _ in range(4):
        vectors = _normalise_vectors(
            (matrix_power @ _normalise_vectors(vectors, -1)[..., None])[..., 0], -1
        )
    return ((matrices @ vectors[..., None])[..., 0] * vectors.conj()).real.sum(-1, True), vectors


def _interpolate_maps(
    eigenvalues: Tensor,
    eigenvectors: Tensor,
    signal: Tensor,
    size: tuple[int, ...],
    previous_sets: list[Tensor],
) -> Tensor:
    """Upsample one set of maps to (batch, coils, H, W), orthogonal to `previous_sets`."""
    # Eigenvectors have any phase; that of the strongest virtual coil is smooth to interpolate.
    virtual_coil = compute_virtual_coils(signal.movedim(-1, 1))[:, None, None, :, 0]
    eigenvectors = eigenvectors * compute_unit_phasor(
        (eigenvectors.conj() * virtual_coil).sum(-1, keepdim=True)
    )
    maps = resize_periodic(eigenvectors.movedim(-1, 1), size)
    for previous_maps in previous_sets:
        maps = maps - previous_maps * (previous_maps.conj() * maps).sum(1, keepdim=True)
    return _normalise_vectors(maps, 1) * (
        resize_periodic(eigenvalues.movedim(-1, 1), size) > _SUPPORT_THRESHOLD
    )


def _is_aliased(second_eigenvalues: Tensor, images: Tensor) -> Tensor:
    power = square_magnitude(images).sum(-1, keepdim=True)
    is_object = power > 0.01 * power.amax((1, 2), keepdim=True)
    has_second_set = is_object & (second_eigenvalues > _ALIASED_EIGENVALUE)
    return has_second_set.sum((1, 2), keepdim=True) > _ALIASED_FRACTION * is_object.sum(
        (1, 2), keepdim=True
    )


def _select_dominant_columns(matrices: Tensor) -> Tensor:
    strongest = matrices.diagonal(dim1=-2, dim2=-1).real.argmax(-1)
    return matrices.take_along_dim(strongest[..., None, None], -1)[..., 0]


def _compute_frobenius_norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(torch.view_as_real(matrices).flatten(-3), dim=-1, keepdim=True)


def _normalise_vectors(vectors: Tensor, axis: int) -> Tensor:
    return vectors * square_magnitude(vectors).sum(axis, keepdim=True).clamp(min=1e-30).rsqrt()
