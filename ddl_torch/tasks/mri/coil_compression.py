"""Pre-whitening and coil compression, as one matrix from a scanner's coils to virtual ones."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ddl_torch.tasks.mri.calibration import compute_virtual_coils

# More virtual coils than this cost time, and add next to nothing to a single slice.
DEFAULT_COIL_COUNT = 16
# Of the largest noise variance. A lower one belongs to a dead or copied channel.
_MIN_RELATIVE_VARIANCE = 1e-6


@dataclass(frozen=True)
class CoilCompression:
    """A linear map from the scanner's coils to virtual coils.

    Attributes:
        matrix: (virtual coils, coils), or None for the identity.
        inverse: Its right inverse, (coils, virtual coils), or None.
        noise_gain: The noise sigma of a virtual coil, over the root mean square of the coils'.
    """

    matrix: Tensor | None = None
    inverse: Tensor | None = None
    noise_gain: float = 1.0

    @classmethod
    def from_kspace(
        cls,
        kspace: Tensor,
        noise_covariance: np.ndarray | Tensor | None,
        max_coil_count: int | None = DEFAULT_COIL_COUNT,
    ) -> Self:
        """Compute the map that whitens the noise and keeps the strongest principal components.

        Args:
            kspace: Samples, (..., coils, H, W).
            noise_covariance: E[n nᴴ], (coils, coils), at any scale. None skips whitening.
            max_coil_count: The number of virtual coils to keep. None keeps all.
        """
        coil_count = kspace.shape[-3]
        max_coil_count = max_coil_count or coil_count
        if noise_covariance is None and coil_count <= max_coil_count:
            return cls()
        matrix = inverse = torch.eye(coil_count).to(kspace)
        noise_gain = 1.0
        if noise_covariance is not None:
            covariance = torch.as_tensor(noise_covariance).to(torch.complex128)
            variances, vectors = torch.linalg.eigh(covariance)
            # A direction without noise must not be amplified.
            has_noise = variances > _MIN_RELATIVE_VARIANCE * variances[-1]
            white_variance = variances[has_noise].median()
            noise_gain = float(white_variance / variances[has_noise].mean()) ** 0.5
            gains = (variances / white_variance).where(has_noise, 1).sqrt()
            matrix, inverse = (
                (vectors * gain @ vectors.mH).to(kspace) for gain in (1 / gains, gains)
            )
        if coil_count > max_coil_count:
            whitened = _mix_coils(matrix, kspace).movedim(-3, 0).flatten(1)[..., None]
            components = compute_virtual_coils(whitened)[:, :max_coil_count]
            matrix, inverse = components.mH @ matrix, inverse @ components
        return cls(matrix, inverse, noise_gain)

    def __call__(self, values: Tensor) -> Tensor:
        """Map (..., coils, H, W) k-space or images to (..., virtual coils, H, W)."""
        return _mix_coils(self.matrix, values)

    def apply_inverse(self, values: Tensor) -> Tensor:
        """Map virtual coils back to the scanner's.

        Args:
            values: k-space or images, (..., virtual coils, H, W).

        Returns:
            (..., coils, H, W), without the components that compression dropped.
        """
        return _mix_coils(self.inverse, values)


def _mix_coils(matrix: Tensor | None, values: Tensor) -> Tensor:
    if matrix is None:
        return values
    return (matrix.to(values.device) @ values.flatten(-2)).unflatten(-1, values.shape[-2:])
