"""Passes of ART and SART over a CT scan."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from ddl_torch._utils.devices import copy_to_device
from ddl_torch.operators.geometry import ConeBeam, Geometry
from ddl_torch.operators.projector import Projector
from ddl_torch.solvers.ray_subsets import build_ray_subsets, compute_ray_stride, compute_view_order

_MAX_CACHED_PIXELS = 2**26


class RowActionUpdate:
    """One pass of ART or SART over the data, which clamps the image at zero after each subset.

    SART updates x += relaxation · Aᵀ[(y - Ax) / A1] / Aᵀ1 for each view. A fan that straddles a
    diagonal of the image counts as two views.

    ART updates x += relaxation · a (y - a·x) / ||a||² for each ray a. Rays with no pixel in common
    are updated together, with the same result. In a cone beam all rays of a view are, and a·Σa'
    over the view replaces ||a||².

    Args:
        projector: The operator A.
        data: The line integrals y, (batch, *projector.range_shape).
        relaxation: A positive step size: one number, or one per item or per ray.
        simultaneous: True for SART and False for ART.
    """

    def __init__(
        self, projector: Projector, data: Tensor, relaxation: float | Tensor, *, simultaneous: bool
    ) -> None:
        self.projector, self.data, self.simultaneous = projector, data.detach(), simultaneous
        geometry = projector.geometry
        self._is_cone_beam = isinstance(geometry, ConeBeam)
        self._ray_stride = 1 if simultaneous or self._is_cone_beam else compute_ray_stride(geometry)
        if simultaneous:
            sums = projector(data.new_ones(1, *projector.domain_shape))
        else:
            sums = _compute_squared_ray_norms(geometry, self._ray_stride, data.device).to(data)
        # The clamp stops a ray that barely intersects the image from amplifying its noise.
        self._ray_weights = relaxation / sums.clamp(
            min=geometry.pixel_mm ** (1 if simultaneous else 2)
        )
        self._pixel_weights: dict[int, Tensor] = {}

    def __call__(self, image: Tensor) -> Tensor:
        image = image.detach().to(self.data)
        if self._is_cone_beam or image.device.type != "cpu":
            return self.run_in_torch(image)
        from ddl_torch.solvers._kernels import algebraic_cpu  # Importing Numba is slow.

        subsets = build_ray_subsets(self.projector.geometry, self._ray_stride)
        return algebraic_cpu.run_pass(
            image, self.data, self._ray_weights, subsets, self.simultaneous
        )

    def run_in_torch(self, image: Tensor) -> Tensor:
        """Run the pass in torch, for any device and geometry.

        Args:
            image: The current estimate, (batch, *projector.domain_shape).

        Returns:
            The updated estimate, in the same shape.
        """
        for index, (view, data, weights) in enumerate(self._subsets):
            update = view.adjoint((data - view(image)) * weights)
            if self.simultaneous:
                update *= self._get_pixel_weights(index, view, weights)
            image = update.add_(image).clamp_(min=0)
        return image

    @cached_property
    def _subsets(self) -> list[tuple[Projector, Tensor, Tensor]]:
        """Each subset's single-view projector, its data, and weights that are zero outside it."""
        return [
            (self.projector.subset([view]), self.data[:, :, view, None], weights)
            for view, weights in self._iterate_subset_weights()
        ]

    def _iterate_subset_weights(self) -> Iterator[tuple[int, Tensor]]:
        geometry = self.projector.geometry
        if self._is_cone_beam:
            yield from (
                (view, self._ray_weights[:, :, view, None]) for view in compute_view_order(geometry)
            )
            return
        subsets = build_ray_subsets(geometry, self._ray_stride)
        for first, stop in pairwise(subsets.bounds):
            views, bins = divmod(subsets.entry[first:stop], geometry.detectors)
            weights = torch.zeros_like(self._ray_weights[:, :, :1])
            bin_indices = copy_to_device(torch.from_numpy(bins), weights, torch.long)
            weights[:, 0, 0, bin_indices] = self._ray_weights[:, 0, int(views[0]), bin_indices]
            yield int(views[0]), weights

    def _get_pixel_weights(self, index: int, view: Projector, weights: Tensor) -> Tensor:
        if index in self._pixel_weights:
            return self._pixel_weights[index]
        sums = view.adjoint((weights[:1] > 0).to(weights))
        pixel_weights = torch.where(sums > 0, sums.reciprocal(), 0)
        if index * pixel_weights.numel() < _MAX_CACHED_PIXELS:
            self._pixel_weights[index] = pixel_weights
        return pixel_weights


@lru_cache(maxsize=2)
@torch.inference_mode(False)
def _compute_squared_ray_norms(geometry: Geometry, ray_stride: int, device: torch.device) -> Tensor:
    """Compute a·Σa' over each ray's subset, which is ||a||² if its rays do not overlap."""
    subset_indices = torch.arange(geometry.detectors, device=device) % ray_stride
    squared_norms = []
    for index in range(len(geometry.angles)):
        view = Projector(geometry.subset([index]))
        subset_masks = [
            (subset_indices == first).float().expand(view.range_shape)
            for first in range(ray_stride)
        ]
        stacked = torch.stack(subset_masks)
        squared_norms.append((stacked * view(view.adjoint(stacked))).sum(0, keepdim=True))
    return torch.cat(squared_norms, 2)
