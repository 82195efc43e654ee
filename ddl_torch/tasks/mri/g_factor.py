"""The noise amplification of SENSE (Pruessmann et al. 1999; Robson et al. 2008)."""

import torch
from torch import Tensor

from ddl_torch._utils.tensors import square_magnitude
from ddl_torch.errors import InputError
from ddl_torch.operators import Sense
from ddl_torch.solvers import conjugate_gradient
from ddl_torch.tasks.base import create_generator
from ddl_torch.tasks.mri.measurement import MriMeasurement

_CHUNK_ELEMENT_COUNT = 2**21  # total size of the matrices inverted in one batch
_RIDGE = 1e-10  # keeps them invertible; pixels that the coils cannot unalias get a huge g-factor


@torch.no_grad()
def compute_g_factor(
    measurement: MriMeasurement,
    *,
    weight: float = 0.0,
    replica_count: int = 100,
    cg_steps: int = 50,
) -> Tensor:
    """Compute the noise of (AᴴA + weight)⁻¹Aᴴy, relative to √R times that of a full scan.

    R is the true acceleration, and the noise is assumed white and equal in all coils. The result is
    exact for a mask of whole lines. Other masks use pseudo-replicas of pure noise.

    Args:
        measurement: Provides the sensitivity maps and the mask.
        weight: The Tikhonov regularisation weight.
        replica_count: The number of replicas. A pixel's relative error is 1 / (2 √replica_count).
        cg_steps: The number of conjugate gradient iterations for each replica.

    Returns:
        (batch, 1, H, W) g-factors, zero outside the maps. Where two sets of maps overlap, their
        variances are averaged.

    Raises:
        InputError: `weight` is negative, or a count is not positive.
    """
    if not (weight >= 0 and replica_count > 0 and cg_steps > 0):
        raise InputError(
            f"the g-factor needs weight >= 0, replica_count > 0 and cg_steps > 0; "
            f"got {weight}, {replica_count} and {cg_steps}."
        )
    batch_size, _, *size = measurement.data.shape
    operator, factors = measurement.operator, []
    masks = operator.mask.bool().expand(batch_size, 1, *size)[:, 0]
    for maps, mask in zip(operator.maps.expand(batch_size, -1, -1, -1, -1), masks, strict=True):
        if (mask == mask[:1]).all():
            variance = _compute_exact_variance(maps, mask[0], weight)
        elif (mask == mask[:, :1]).all():
            variance = _compute_exact_variance(maps.mT, mask[:, 0], weight).mT
        else:
            variance = _estimate_replica_variance(maps, mask, weight, replica_count, cg_steps)
        power = square_magnitude(maps).sum(1)
        set_count = (power > 0).sum(0).clamp(min=1)
        factors.append(((variance * power).sum(0) / set_count * mask.float().mean()).sqrt())
    return torch.stack(factors)[:, None]


def _compute_exact_variance(maps: Tensor, column_mask: Tensor, weight: float) -> Tensor:
    """Compute (sets, H, W) variances from (sets, coils, H, W) maps and a (W,) column mask.

    Each image row is an independent problem, with one matrix AᴴA over its sets and pixels.
    """
    set_count, _, _, width = maps.shape
    pixels = torch.arange(width, device=maps.device)
    point_spread = torch.fft.ifft(torch.fft.ifftshift(column_mask).double())
    aliasing = point_spread[(pixels[:, None] - pixels) % width].repeat(set_count, set_count)
    variances = []
    for rows in (
        maps.permute(2, 1, 0, 3).flatten(2).split(max(1, _CHUNK_ELEMENT_COUNT // aliasing.numel()))
    ):
        rows = rows.to(aliasing.dtype)
        normal = (rows.mH @ rows) * aliasing
        normal.diagonal(dim1=1, dim2=2).add_(weight + _RIDGE)
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(normal))
        # With M = (AᴴA + λ)⁻¹, the covariance M AᴴA M is M - λM².
        variances.append(
            inverse.diagonal(dim1=1, dim2=2).real - weight * square_magnitude(inverse).sum(2)
        )
    variance = torch.cat(variances).clamp(min=0).to(maps.real.dtype)
    return variance.unflatten(1, (set_count, width)).transpose(0, 1)


def _estimate_replica_variance(
    maps: Tensor, mask: Tensor, weight: float, replica_count: int, cg_steps: int
) -> Tensor:
    operator, generator = Sense(maps[None], mask), create_generator("g-factor")
    total = torch.zeros_like(maps[:, 0].real)
    for _ in range(replica_count):
        noise = torch.randn(1, *operator.range_shape, dtype=maps.dtype, generator=generator)
        image = conjugate_gradient(
            lambda x: operator.normal(x) + weight * x,
            operator.adjoint(noise.to(maps)),
            max_iterations=cg_steps,
        )
        total += square_magnitude(image[0])
    return total / replica_count
