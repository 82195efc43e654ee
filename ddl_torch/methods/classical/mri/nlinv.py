"""Nonlinear inversion for the image and the coils together (Uecker et al. 2008)."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.methods.classical.mri.coil_by_coil import CoilByCoil
from ddl_torch.operators import LinearMap, centred_ifft
from ddl_torch.solvers.gauss_newton import gauss_newton
from ddl_torch.tasks import MriMeasurement

_SOBOLEV_POWER = 16
_MIN_SOBOLEV_WEIGHT = 1e-3  # Cosines with a lower weight are omitted.


@dataclass(frozen=True)
class NlinvSettings:
    """The settings of `nlinv`.

    Attributes:
        weight: The penalty of the last Newton step, as a multiple of the noise variance.
        bandwidth: The frequency, in cycles per field of view, at which the Sobolev weight of the
            coils has fallen to 1 / e.
        steps: The number of Gauss-Newton steps.
        cg_steps: The number of CG iterations per step.
    """

    weight: float = 10.0
    bandwidth: float = 7.0
    steps: int = 9
    cg_steps: int = 10

    def __post_init__(self) -> None:
        require_positive(self, "weight", "bandwidth", "steps", "cg_steps")


class Nlinv(CoilByCoil):
    """NLINV: the image and smooth coil maps together, with few calibration lines."""

    name = "nlinv"
    Settings = NlinvSettings

    def extract_acs_regions(self, measurement: MriMeasurement) -> Iterable[Tensor]:
        """Return empty ACS regions: NLINV needs none, so scans without one are accepted."""
        return measurement.data[..., :0, :0]

    def reconstruct_coil_images(
        self, kspace: Tensor, sampled: Tensor, calibration: Tensor, variance: float
    ) -> Tensor:
        if _varies_along(sampled, 0) and not _varies_along(
            sampled, 1
        ):  # transforms along rows are faster
            return self.reconstruct_coil_images(kspace.mT, sampled.T, calibration, variance).mT
        _require_adjacent_lines(kspace)
        settings = self.settings
        model = _BilinearModel(kspace, sampled, settings.bandwidth)
        final_weight = min(settings.weight * variance, 1.0)
        weights = [final_weight ** ((step + 1) / settings.steps) for step in range(settings.steps)]
        solution = gauss_newton(
            model.linearise, model.create_initial_value(), weights, cg_steps=settings.cg_steps
        )
        images = torch.mul(*model.unpack_factors(solution))
        # As in GRAPPA and SPIRiT, the model supplies only what was not measured.
        return images + model.compute_residual(images)

    def search_space(self) -> dict[str, list[Any]]:
        return {"weight": [5.0, 10.0, 20.0], "bandwidth": [5.0, 7.0, 9.8]}


class _BilinearModel:
    """y = mask · Fourier · (image · coils), where each coil is a short series of weighted cosines.

    The unknowns are one (1, n) vector: an (H, W) image, then (coils, h, w) coefficients. Its length
    is the Sobolev norm of the coils. Unlike a Fourier series, cosines let opposite edges differ.
    """

    def __init__(self, kspace: Tensor, sampled: Tensor, bandwidth: float) -> None:
        self._zero_filled, self._size = centred_ifft(kspace).contiguous(), sampled.shape
        # The transform cancels along fully sampled lines, and only the mask needs an FFT shift.
        self._axes = (-2, -1) if _varies_along(sampled, 0) else (-1,)
        self._mask = torch.fft.ifftshift(sampled).to(kspace.dtype)

        cycles = torch.arange(max(self._size), device=kspace.device) / 2
        count = int((_compute_sobolev_weight(cycles / bandwidth) > _MIN_SOBOLEV_WEIGHT).sum())
        row_basis, column_basis = (_build_cosine_basis(n, min(n, count)) for n in self._size)
        self._row_basis, self._column_basis = row_basis.to(kspace.device), column_basis.to(kspace)
        radii = torch.hypot(cycles[: row_basis.shape[1], None], cycles[: column_basis.shape[1]])
        self._weights = _compute_sobolev_weight(radii / bandwidth)

    def create_initial_value(self) -> Tensor:
        """Create the unknowns for an image of ones and sensitivities of zero."""
        ones = torch.ones_like(self._zero_filled[0])
        return _pack_unknowns(ones, ones.new_zeros(len(self._zero_filled), *self._weights.shape))

    def unpack_factors(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (H, W) image and the (coils, H, W) maps of the unknowns `x`."""
        image, coefficients = x[0].tensor_split([self._size.numel()])
        rows = (coefficients.view(-1, *self._weights.shape) * self._weights) @ self._column_basis.T
        return image.view(self._size), _multiply_by_real_matrix(self._row_basis, rows)

    def compute_residual(self, coil_images: Tensor) -> Tensor:
        """Compute the data residual of (coils, H, W) `coil_images`, in image space."""
        return self._zero_filled - self._apply_mask(coil_images)

    def linearise(self, x: Tensor) -> tuple[LinearMap, Tensor]:
        """Return the Gauss-Newton system at `x`: the map JᴴJ, and Jᴴ of the residual."""
        image, coils = self.unpack_factors(x)
        image_conj, coils_conj = image.conj_physical(), coils.conj_physical()

        def adjoint(coil_images: Tensor) -> Tensor:
            rows = _multiply_by_real_matrix(self._row_basis.T, image_conj * coil_images)
            return _pack_unknowns(
                (coils_conj * coil_images).sum(0), rows @ self._column_basis * self._weights
            )

        def normal(step_vector: Tensor) -> Tensor:
            image_step, coil_step = self.unpack_factors(step_vector)
            return adjoint(self._apply_mask(coil_step.mul_(image).addcmul_(coils, image_step)))

        return normal, adjoint(self.compute_residual(image * coils))

    def _apply_mask(self, images: Tensor) -> Tensor:
        spectra = torch.fft.fftn(images, dim=self._axes).mul_(self._mask)
        return torch.fft.ifftn(spectra, dim=self._axes)


def _require_adjacent_lines(kspace: Tensor) -> None:
    """Reject a uniform lattice, on which an aliased image fits the data as well as the true one."""
    measured = (kspace != 0).any(0)
    for lines in (measured.any(0), measured.any(1)):
        if lines.sum() > 1 and not (lines[1:] & lines[:-1]).any():
            raise InputError(
                "nlinv needs a few neighbouring lines near the centre of k-space, and does not "
                "read a separate calibration scan; with one, use l1_espirit or spirit."
            )


def _varies_along(sampled: Tensor, axis: int) -> bool:
    return not torch.equal(sampled.any(axis), sampled.all(axis))


def _compute_sobolev_weight(frequency: Tensor) -> Tensor:
    return (1 + frequency.square() / _SOBOLEV_POWER) ** -_SOBOLEV_POWER


def _build_cosine_basis(length: int, count: int) -> Tensor:
    """Return the first `count` functions of the orthonormal DCT, (length, count)."""
    angles = torch.outer(torch.arange(length) + 0.5, torch.arange(count) * math.pi / length)
    return torch.nn.functional.normalize(angles.cos(), dim=0)


def _multiply_by_real_matrix(matrix: Tensor, values: Tensor) -> Tensor:
    """Compute `matrix @ values` for a real matrix, in half the time of a complex product."""
    pairs = torch.bmm(matrix.expand(len(values), -1, -1), torch.view_as_real(values).flatten(2))
    return torch.view_as_complex(pairs.unflatten(2, (-1, 2)))


def _pack_unknowns(image: Tensor, coefficients: Tensor) -> Tensor:
    return torch.cat([image.flatten(), coefficients.flatten()])[None]
