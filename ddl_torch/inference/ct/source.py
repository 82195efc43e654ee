"""A measured CT scan as measurements: a few slices at a time, or one for a whole cone beam."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, repeat
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddl_torch.errors import InputError, prefix_errors_with_path
from ddl_torch.inference.ct.extended_grid import extend_grid_axially, extend_grid_in_plane
from ddl_torch.inference.ct.geometry_estimation import GeometryEstimate
from ddl_torch.inference.ct.reconstruction_grid import (
    check_cone_size,
    coarsen_to_rays,
    interpolate_rows,
    resample_to_grid,
)
from ddl_torch.inference.ct.residual import SinogramResidual
from ddl_torch.inference.guide import GUIDE_REORIENTED_NOTE, align_guide, iterate_guide_slices
from ddl_torch.inference.source import Solve, Source
from ddl_torch.io import Projections, Scan, SinogramOptions, read_projections
from ddl_torch.operators import ConeBeam, crop_or_pad
from ddl_torch.preprocessing.intensity_window import create_hounsfield_window
from ddl_torch.tasks import CtMeasurement
from ddl_torch.tasks.ct.redundancy_weights import is_displaced

_MAX_BATCH_RAY_COUNT = 1 << 24


class _Slice(NamedTuple):
    """A (views, bins) sinogram, the mask of its lost views, and its guide if there is one."""

    sinogram: np.ndarray
    lost_views: np.ndarray
    guide: Tensor | None


class SinogramSource(Source[_Slice]):
    """Estimates the geometry of a CT scan, masks its faulty rays and reconstructs it.

    Args:
        scan: An open scan, or the path of one.
        options: Values that override or complete the recorded geometry.
        axes: The order of the axes in the file at that path.
        key: The name of the array in that file.
        guide: A registered MR scan, for a guided model.
        device: Where measurements are created.
        enclose: Whether to solve on a grid that holds the whole object, and then crop.
    """

    def __init__(
        self,
        scan: Path | Projections,
        options: SinogramOptions,
        axes: str | None,
        key: str | None,
        guide: Scan | None,
        device: torch.device,
        *,
        enclose: bool,
    ) -> None:
        if not isinstance(scan, Projections):
            scan = read_projections(scan, options, axes=axes, key=key)
        self.scan, self.device = scan, device
        self.estimate = GeometryEstimate(self.scan, options)
        header, self.guide = self.estimate.header, guide
        if guide is not None:
            if isinstance(self.estimate.geometry, ConeBeam):
                raise InputError(
                    f"{scan.path} is a cone beam, and guided models take single slices."
                )
            self.guide = align_guide(guide, header)
            header = replace(header, files=(*header.files, *guide.files))
        super().__init__(header)
        self.geometry, self.enclose = self.estimate.geometry, enclose
        self.masker = self.estimate.create_masker()
        if enclose:
            if guide is None:
                self.geometry = coarsen_to_rays(self.geometry)
            self.is_coarsened = self.geometry != self.estimate.geometry
            self.geometry, self.radius_mm = extend_grid_in_plane(
                self.geometry, self.estimate.sample, truncated=self.estimate.truncated
            )
            self.check_slice_size(
                "a grid around the object, as all but fbp need,", *self.geometry.size
            )
            area_ratio = math.prod(self.geometry.size) // math.prod(header.shape[1:])
            self.batch_pixel_count //= max(area_ratio, 1)
        self.residual = SinogramResidual(self.estimate, fits_data=enclose)
        # A coarse grid would otherwise gather hundreds of large sinograms.
        max_slice_count = _MAX_BATCH_RAY_COUNT // math.prod(self.scan.shape[1:])
        max_pixel_count = max_slice_count * math.prod(self.header.shape[1:])
        self.batch_pixel_count = min(self.batch_pixel_count, max_pixel_count)

    def read_slices(self) -> Iterator[_Slice]:
        guides = (
            iterate_guide_slices(self.guide, self.header.shape[1:]) if self.guide else repeat(None)
        )
        for block in self.scan.blocks():
            sinograms = self.estimate.merge_views(block)
            yield from map(_Slice, sinograms, self._mask_faults(sinograms), guides, strict=False)

    def reconstruct_slab(self, slab: list[_Slice], solve: Solve) -> Iterator[np.ndarray]:
        for _, group in groupby(slab, key=lambda item: item.lost_views.tobytes()):
            sinograms, lost_views, guides = zip(*group, strict=True)
            guide = None
            if self.guide:
                guide = crop_or_pad(torch.cat(guides), self.geometry.size).to(self.device)
            yield from self._convert_units(
                self._solve_batch(np.stack(sinograms), lost_views[0], solve, guide)
            )

    def reconstruct_slices(self, solve: Solve, depth: int) -> Iterator[np.ndarray]:
        if not isinstance(self.geometry, ConeBeam):
            yield from super().reconstruct_slices(solve, depth)
            return
        rays = self._read_cone_projections()
        lost_views = self._mask_faults(rays.transpose(1, 0, 2))[0]
        with prefix_errors_with_path(self.header.path):
            if self.enclose:
                cone, rays = interpolate_rows(self.geometry, rays)
                self.geometry, rays = extend_grid_axially(cone, rays, self.radius_mm)
                check_cone_size(self.geometry)
            (volume,) = self._solve_batch(rays[None], lost_views, solve)
        yield from self._convert_units(volume)

    def create_messages(self) -> list[str]:
        notes = self.estimate.notes + self.scan.describe_repairs()
        notes += self.masker.create_messages() if self.masker else []
        notes += self.residual.create_messages()
        voxels = " x ".join(map(str, self.geometry.image_shape))
        if self.enclose and self.is_coarsened:
            notes.append(
                f"the rays are over 2 voxels apart, so {voxels} voxels are solved and interpolated"
            )
        elif self.geometry.image_shape != self.estimate.geometry.image_shape:
            notes.append(f"the object passes the grid, so {voxels} voxels are solved and cropped")
        return notes + [GUIDE_REORIENTED_NOTE] * bool(
            self.guide and GUIDE_REORIENTED_NOTE in self.guide.notes
        )

    def _read_cone_projections(self) -> np.ndarray:
        """Read all rays as (view, row, bin), without holding them twice."""
        rays = np.empty(self.estimate.geometry.data_shape, np.float32)
        rows = (views for block in self.scan.blocks() for views in self.estimate.merge_views(block))
        for row, views in enumerate(rows):
            rays[:, row] = views
        return rays

    def _mask_faults(self, sinograms: np.ndarray) -> np.ndarray:
        """Interpolate the faults of (row, view, bin) in place. Return which views are lost."""
        if self.masker is None:
            return np.zeros(sinograms.shape[:2], bool)
        return self.masker.mask_faults(sinograms)

    def _solve_batch(
        self, batch: np.ndarray, lost_views: np.ndarray, solve: Solve, guide: Tensor | None = None
    ) -> np.ndarray:
        geometry = self.geometry
        # Iterative methods drop lost views. Analytic ones need the interpolated views, and so
        # does a displaced detector, which measures most lines only once in a full turn.
        if self.enclose and lost_views.any() and not is_displaced(geometry):
            batch = batch.compress(~lost_views, axis=1)
            geometry = geometry.subset(np.flatnonzero(~lost_views).tolist())
        data, settings = torch.from_numpy(batch)[:, None].to(self.device), self.scan.settings
        measurement = CtMeasurement.from_sinogram(
            data, geometry, settings.water_per_mm, settings.photons, guide=guide
        )
        images = solve(measurement)
        self.residual.add_batch(measurement, images)
        return resample_to_grid(images, geometry, self.estimate.geometry)[:, 0].cpu().numpy()

    def _convert_units(self, images: np.ndarray) -> Iterator[np.ndarray]:
        water_per_mm = self.scan.settings.water_per_mm
        return (
            create_hounsfield_window().denormalise(image / (2 * water_per_mm))
            if water_per_mm
            else image
            for image in images
        )
