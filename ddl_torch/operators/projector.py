"""The X-ray transform."""

from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from ddl_torch._utils.devices import has_triton
from ddl_torch.operators._kernels import cone_torch, joseph_torch
from ddl_torch.operators._kernels.joseph_rays import get_rays
from ddl_torch.operators.base import Operator
from ddl_torch.operators.geometry import ConeBeam, Geometry, ViewIndices


@cache
def _select_backend(device: torch.device) -> ModuleType:
    if has_triton(device):
        from ddl_torch.operators._kernels import joseph_triton

        return joseph_triton
    if device.type != "cpu":
        return joseph_torch
    from ddl_torch.operators._kernels import (
        joseph_cpu,  # Deferred, because importing Numba is slow.
    )

    return joseph_cpu


def _select_cone_backend(device: torch.device) -> ModuleType:
    if has_triton(device):
        from ddl_torch.operators._kernels import cone_triton

        return cone_triton
    if device.type != "cpu":
        return cone_torch
    from ddl_torch.operators._kernels import cone_cpu

    return cone_cpu


def _prepare_input(x: Tensor) -> Tensor:
    """Return `x` contiguous and at least float32: 16 bits cannot sum hundreds of samples."""
    if not x.is_floating_point():
        raise ValueError(f"Projector expects real floating-point values, got {x.dtype}")
    return x.detach().to(torch.promote_types(x.dtype, torch.float32)).contiguous()


class Projector(Operator):
    """Line integrals by Joseph's method, with the exact transpose as the adjoint.

    Maps (batch, 1, rows, columns) to (batch, 1, views, bins), or for a cone beam (batch, 1, slices,
    rows, columns) to (batch, 1, views, detector_rows, bins).

    Args:
        geometry: The scan geometry. Its lengths are in mm, so attenuation in 1/mm gives
            dimensionless integrals.
    """

    is_real_only = True

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        self.domain_shape = (1, *geometry.image_shape)
        self.range_shape = (1, *geometry.data_shape)

    def subset(self, views: ViewIndices) -> Projector:
        """Return the projector of a subset of the views.

        Args:
            views: A slice or a sequence of view indices, whose order is kept.
        """
        return Projector(self.geometry.subset(views))

    def _forward(self, x: Tensor) -> Tensor:
        images = _prepare_input(x)
        if isinstance(self.geometry, ConeBeam):
            return (
                _select_cone_backend(x.device)
                .project(self.geometry, images[:, 0])[:, None]
                .to(x.dtype)
            )
        sinograms = images.new_zeros(len(x), *self.range_shape)
        for rays in get_rays(self.geometry):
            _select_backend(x.device).project(rays, images[:, 0], sinograms.flatten(1))
        return sinograms.to(x.dtype)

    def _adjoint(self, y: Tensor) -> Tensor:
        sinograms = _prepare_input(y)
        if isinstance(self.geometry, ConeBeam):
            volumes = _select_cone_backend(y.device).back_project(self.geometry, sinograms[:, 0])
            return volumes[:, None].to(y.dtype)
        images = sinograms.new_zeros(len(y), *self.domain_shape)
        for rays in get_rays(self.geometry):
            _select_backend(y.device).back_project(rays, images[:, 0], sinograms.flatten(1))
        return images.to(y.dtype)
