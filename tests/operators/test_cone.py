import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from ddl_torch.operators import ConeBeam, FanBeam, Projector, projector
from ddl_torch.operators._kernels import cone_torch

# Unsorted, with a repeat, and with the axes and diagonals, where the traversal direction changes.
ANGLES = [0.3, 0.0, math.pi / 4, math.pi / 2, 2.0, 0.3, math.pi, 4.1, -0.9]
FAN = {
    "size": (61, 70),
    "angles": ANGLES,
    "detectors": 75,
    "pixel_mm": 0.7,
    "detector_mm": 1.3,
    "offset_mm": -4.5,
    "source_to_axis_mm": 70,
    "source_to_detector_mm": 120,
}
CONE = ConeBeam(**FAN, slices=67, slice_mm=0.6, detector_rows=69, row_mm=1.2, row_offset_mm=5)
CENTRE_MM, HALF_AXES_MM = np.array([4.0, -3.0, 5.0]), np.array([18.0, 15.0, 13.0])


def create_centred_axis(count):
    return np.arange(count) - (count - 1) / 2


def create_ellipsoid():
    z, down, x = np.ix_(*(create_centred_axis(4 * count) / 4 for count in CONE.image_shape))
    points = x * CONE.pixel_mm, -down * CONE.pixel_mm, z * CONE.slice_mm
    terms = zip(points, CENTRE_MM, HALF_AXES_MM, strict=True)
    inside = torch.tensor(sum(((point - centre) / axis) ** 2 for point, centre, axis in terms) < 1)
    return torch.nn.functional.avg_pool3d(inside[None, None].float(), 4)


def compute_ellipsoid_chords():
    """Compute exact chord lengths from source and pixel positions, independently of the package."""
    angles = np.array(ANGLES)[:, None, None]
    detector_axis = np.stack([np.cos(angles), np.sin(angles), 0 * angles], -1)
    central_ray = np.stack([-np.sin(angles), np.cos(angles), 0 * angles], -1)
    horizontal = (1.3 * create_centred_axis(75) - 4.5)[:, None] * detector_axis
    vertical = (1.2 * create_centred_axis(69) + 5)[:, None, None] * [0, 0, 1]
    direction = 120 * central_ray + horizontal + vertical
    p, v = (-70 * central_ray - CENTRE_MM) / HALF_AXES_MM, direction / HALF_AXES_MM
    a, b, c = (v * v).sum(-1), (p * v).sum(-1), (p * p).sum(-1) - 1
    return 2 * np.sqrt((b * b - a * c).clip(0)) / a * np.linalg.norm(direction, axis=-1)


def draw_normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def apply_forward_and_adjoint(geometry, dtype=torch.float32):
    operator = Projector(geometry)
    volumes, data = (
        draw_normal(2, *s, dtype=dtype) for s in (operator.domain_shape, operator.range_shape)
    )
    return operator(volumes), operator.adjoint(data)


def test_ellipsoid_matches_analytic_projections():
    chords = compute_ellipsoid_chords()
    difference = Projector(CONE)(create_ellipsoid())[0, 0].numpy() - chords
    # Voxels blur the outline, where nearly all of the error lies.
    assert np.linalg.norm(difference) < 0.02 * np.linalg.norm(chords)
    assert np.linalg.norm(difference[chords > 10]) < 0.005 * np.linalg.norm(chords)


def test_prism_matches_fan_beam_scaled_by_obliquity():
    image, cone = draw_normal(1, 1, *CONE.size), replace(CONE, slice_mm=3)
    data = Projector(cone)(image[:, :, None].expand(-1, -1, cone.slices, -1, -1))
    horizontal, vertical = (
        1.3 * create_centred_axis(75) - 4.5,
        1.2 * create_centred_axis(69)[:, None] + 5,
    )
    obliquity = torch.tensor(np.sqrt(1 + vertical**2 / (120**2 + horizontal**2))).float()
    expected = Projector(FanBeam(**FAN))(image)[:, :, :, None] * obliquity
    torch.testing.assert_close(data, expected, atol=1e-4, rtol=0)


def test_subset_projects_selected_views():
    operator, volume = Projector(CONE), draw_normal(1, 1, *CONE.image_shape)
    assert torch.equal(operator.subset([7, 0, 7])(volume), operator(volume)[:, :, [7, 0, 7]])


SMALL_CONE = replace(CONE, size=(19, 22), detectors=21, slices=37, detector_rows=43)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
@pytest.mark.parametrize(
    "changes",
    [
        # The CPU kernels have three gather paths, selected by the row spacing in slices.
        *({"row_mm": spacing} for spacing in (0.2, 0.7, 1.0, 1.9, 4.0)),
        {"slices": 1, "slice_mm": 8},
        {"detector_rows": 1},
        {"size": (1, 1), "angles": [0.0]},
        {"source_to_axis_mm": 10.2, "source_to_detector_mm": 15},
        {"row_offset_mm": 1e4},
        {"offset_mm": 1e4},
    ],
    ids=str,
)
def test_torch_path_equals_cpu_kernels(changes, dtype, tolerance, monkeypatch):
    geometry = replace(SMALL_CONE, **changes)
    cpu_results = apply_forward_and_adjoint(geometry, dtype)
    monkeypatch.setattr(projector, "_select_cone_backend", lambda device: cone_torch)
    monkeypatch.setattr(cone_torch, "SAMPLE_CHUNK_SIZE", 50_000)
    with torch.inference_mode():
        torch_results = apply_forward_and_adjoint(geometry, dtype)
    for actual, expected in zip(torch_results, cpu_results, strict=True):
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


def test_results_do_not_depend_on_the_thread_count(monkeypatch):
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=thread_count: count)
        results.append(apply_forward_and_adjoint(SMALL_CONE))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("slices", 0),
        ("slice_mm", -1),
        ("detector_rows", 2.5),
        ("row_mm", 0),
        ("row_offset_mm", math.nan),
    ],
)
def test_error_names_invalid_geometry_field(name, value):
    with pytest.raises(ValueError, match=name):
        replace(CONE, **{name: value})
