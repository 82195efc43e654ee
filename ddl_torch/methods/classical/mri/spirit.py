"""SPIRiT (Lustig and Pauly 2010)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.methods.classical.mri import kspace_interpolation as kernels
from ddl_torch.methods.classical.mri.coil_by_coil import CoilByCoil
from ddl_torch.operators import centred_fft, centred_ifft, crop_or_pad
from ddl_torch.solvers import conjugate_gradient
from ddl_torch.tasks.mri.calibration import compute_virtual_coils


@dataclass(frozen=True)
class SpiritSettings:
    """The settings of `spirit`.

    Attributes:
        kernel: The maximum side of the window. Odd.
        weight: The Tikhonov weight on the missing samples, as a multiple of the noise variance.
        kernel_weight: The same for the kernels.
        steps: The number of CG iterations.
        coils: The maximum number of virtual coils. Time and memory grow with its square.
    """

    kernel: int = 7
    weight: float = 10.0
    kernel_weight: float = 150.0
    steps: int = 30
    coils: int = 16

    def __post_init__(self) -> None:
        require_positive(self, "weight", "kernel_weight", "steps", "coils")
        kernels.require_odd_kernel(self.kernel)


class Spirit(CoilByCoil):
    """SPIRiT: the missing samples that make k-space most consistent with itself."""

    name = "spirit"
    Settings = SpiritSettings

    def reconstruct_coil_images(
        self, kspace: Tensor, sampled: Tensor, calibration: Tensor, variance: float
    ) -> Tensor:
        """Minimise ‖(I - G)(y + x)‖² + λ‖x‖² over an x that is zero where y was sampled."""
        settings = self.settings
        basis = compute_virtual_coils(calibration)[:, : settings.coils]
        calibration, data = (torch.tensordot(basis.mH, k, 1) for k in (calibration, kspace))
        filters = fit_residual_filters(
            calibration, settings.kernel, settings.kernel_weight * variance
        )
        matrices = _compute_pixel_matrices(filters, sampled.shape)
        # A convolution commutes with shifts, so centred k-space needs none.
        missing = (~sampled).to(kspace.dtype)

        def apply_normal_operator(samples: Tensor) -> Tensor:
            images = torch.fft.ifft2(samples)
            mixed = torch.zeros_like(images)
            for column, image in zip(matrices, images[0], strict=True):
                mixed.addcmul_(column, image)
            return torch.fft.fft2(mixed).mul_(missing)

        missing_samples = conjugate_gradient(
            lambda x: apply_normal_operator(x).add_(x, alpha=settings.weight * variance),
            -apply_normal_operator(data[None]),
            max_iterations=settings.steps,
        )
        return centred_ifft(kspace + torch.tensordot(basis, missing_samples[0], 1))

    def search_space(self) -> dict[str, list[Any]]:
        return {"weight": [2.5, 10.0, 40.0], "kernel_weight": [50.0, 150.0, 450.0]}


def fit_residual_filters(calibration: Tensor, kernel: int, damping: float) -> Tensor:
    """Fit the filters I - G, where G predicts a sample from all others in its window.

    Args:
        calibration: The ACS region, (coils, h, w).
        kernel: The maximum side of the window.
        damping: The relative Tikhonov weight, as for `solve_ridge`.

    Returns:
        (source coils, target coils, window height, window width).
    """
    height, width = (
        min(kernel, 2 * kernels.compute_max_radius(n) + 1) for n in calibration.shape[1:]
    )
    window, coil_count = (height, width), len(calibration)
    gram = kernels.compute_covariance(calibration, window).flatten(2).flatten(0, 1)
    centre = slice((len(gram) - coil_count) // 2, (len(gram) + coil_count) // 2)
    # A column of the inverse, scaled to 1 on the diagonal, is the residual of regressing that
    # variable on all others. So one factorisation serves every coil.
    columns = kernels.solve_ridge(gram, torch.eye(len(gram)).to(gram)[:, centre], damping)
    return (
        (columns / columns[centre].diagonal())
        .reshape(*window, coil_count, coil_count)
        .permute(2, 3, 0, 1)
    )


def _compute_pixel_matrices(filters: Tensor, size: torch.Size) -> Tensor:
    """Compute (I - G)ᴴ(I - G) per pixel, (columns, rows, H, W), with the origin at the corner."""
    # The product is a filter of twice the radius, which this small grid represents exactly.
    grid = [2 * n - 1 for n in filters.shape[2:]]
    spectra = centred_fft(crop_or_pad(filters, grid)) * math.prod(grid) ** 0.5
    product = centred_ifft(torch.einsum("ithw,jthw->ijhw", spectra, spectra.conj()))
    row_transform, column_transform = (
        torch.exp(-2j * math.pi / n * torch.outer(torch.arange(n), torch.arange(m) - m // 2))
        / math.sqrt(m)
        for n, m in zip(size, grid, strict=True)
    )
    return row_transform.to(product) @ product @ column_transform.to(product).T
