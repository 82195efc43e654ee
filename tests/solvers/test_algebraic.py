"""ART and SART against their definitions on the projector's dense matrix."""

from itertools import pairwise

import numpy as np
import pytest
import torch

from ddl_torch.operators import ConeBeam, FanBeam, ParallelBeam, Projector
from ddl_torch.solvers.algebraic import RowActionUpdate
from ddl_torch.solvers.ray_subsets import build_ray_subsets, compute_ray_stride, compute_view_order

ANGLES = [0.1, 2.3, 0.8, 4.0, 1.5]
SOURCE_DISTANCES = {"source_to_axis_mm": 30.0, "source_to_detector_mm": 50.0}
PARALLEL = ParallelBeam((19, 13), ANGLES, 31, pixel_mm=0.9, detector_mm=0.7, offset_mm=1.1)
FAN = FanBeam((13, 19), ANGLES, 27, pixel_mm=0.9, detector_mm=1.4, **SOURCE_DISTANCES)
CONE = ConeBeam((7, 6), ANGLES, 13, slices=4, detector_rows=7, **SOURCE_DISTANCES)
RELAXATIONS = [0.7, 1.0, 1.4]


def assert_matches_dense_update(geometry, simultaneous, subsets, update):
    """Assert that both backends equal `update(rows, residual)` applied to each subset of rays."""
    projector, generator = Projector(geometry), torch.Generator().manual_seed(0)
    pixel_count = int(np.prod(projector.domain_shape))
    matrix = (
        projector(torch.eye(pixel_count).view(-1, *projector.domain_shape)).flatten(1).T.numpy()
    )
    initial_value, truth = torch.rand(2, 3, *projector.domain_shape, generator=generator) ** 4
    data, expected = projector(truth), initial_value.flatten(1).double().numpy()
    for image, measured, relaxation in zip(expected, data.flatten(1), RELAXATIONS, strict=True):
        for rays in subsets:
            change = update(matrix[rays], measured[rays].numpy() - matrix[rays] @ image)
            image[:] = np.maximum(image + relaxation * change, 0)
    relaxations = torch.tensor(RELAXATIONS).view(3, *[1] * len(projector.range_shape))
    row_action = RowActionUpdate(projector, data, relaxations, simultaneous=simultaneous)
    for run in (row_action, row_action.run_in_torch):
        np.testing.assert_allclose(run(initial_value).flatten(1), expected, atol=2e-4)


def group_rays_by_view(geometry):
    return np.arange(np.prod(geometry.data_shape)).reshape(len(ANGLES), -1)[
        compute_view_order(geometry)
    ]


@pytest.mark.parametrize("geometry", [PARALLEL, FAN])
def test_art_matches_sequential_kaczmarz(geometry):
    rays = build_ray_subsets(geometry, compute_ray_stride(geometry)).entry[:, None]
    assert_matches_dense_update(
        geometry, False, rays, lambda a, r: r @ a / max((a**2).sum(), geometry.pixel_mm**2)
    )


def test_cone_beam_art_normalises_by_gram_row_sums():
    assert_matches_dense_update(
        CONE, False, group_rays_by_view(CONE), lambda a, r: r / np.maximum((a @ a.T).sum(1), 1) @ a
    )


@pytest.mark.parametrize("geometry", [PARALLEL, FAN, CONE])
def test_sart_averages_the_residuals_of_each_view(geometry):
    subsets = group_rays_by_view(geometry)
    if geometry is FAN:
        half_views = build_ray_subsets(FAN, 1)
        subsets = [half_views.entry[first:stop] for first, stop in pairwise(half_views.bounds)]
        assert len(ANGLES) < len(subsets) <= 2 * len(ANGLES)

    def update(a, residual):
        return residual / np.maximum(a.sum(1), geometry.pixel_mm) @ a / np.maximum(a.sum(0), 1e-18)

    assert_matches_dense_update(geometry, True, subsets, update)


def test_view_order_separates_directions_for_any_input_order():
    angles = np.arange(40) * np.pi / 40
    shuffled = np.random.default_rng(0).permutation(angles)
    ordered = shuffled[compute_view_order(ParallelBeam((4, 4), shuffled, 5))]
    np.testing.assert_array_equal(
        ordered, angles[compute_view_order(ParallelBeam((4, 4), angles, 5))]
    )
    np.testing.assert_array_equal(np.sort(ordered), angles)
    assert abs(np.sin(np.diff(ordered))).min() > np.sin(np.radians(55))
