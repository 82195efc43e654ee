import math
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from ddl_torch.operators import projector
from ddl_torch.operators._kernels import joseph_torch
from ddl_torch.operators._kernels.joseph_rays import RayCache
from ddl_torch.operators.geometry import FanBeam, ParallelBeam
from ddl_torch.operators.projector import Projector

# Unsorted, with a repeat, and with the axes and diagonals, where the traversal direction changes.
ANGLES = [0.3, 0.0, math.pi / 4, math.pi / 2, 2.0, 0.3, 3 * math.pi / 4, math.pi, 4.1, -0.9]
PARALLEL = ParallelBeam((95, 122), ANGLES, 131, pixel_mm=0.7, detector_mm=0.9, offset_mm=3.2)
FAN = FanBeam(
    (95, 122), ANGLES, 140, 0.7, 1.4, -4.5, source_to_axis_mm=120, source_to_detector_mm=200
)
parametrize_geometry = pytest.mark.parametrize("geometry", [PARALLEL, FAN], ids=["parallel", "fan"])

CENTRE_MM, HALF_AXES_MM, ATTENUATION_PER_MM = np.array([9.0, -6.0]), np.array([27.0, 18.0]), 0.02


def compute_pixel_centres(geometry, subdivisions=1):
    rows, columns = (count * subdivisions for count in geometry.size)
    spacing = geometry.pixel_mm / subdivisions
    x = (torch.arange(columns) - (columns - 1) / 2) * spacing
    y = ((rows - 1) / 2 - torch.arange(rows)) * spacing
    return x[None, :], y[:, None]


def create_ellipse(geometry):
    points = zip(compute_pixel_centres(geometry, 4), CENTRE_MM, HALF_AXES_MM, strict=True)
    inside = sum(((point - centre) / axis) ** 2 for point, centre, axis in points) < 1
    return ATTENUATION_PER_MM * torch.nn.functional.avg_pool2d(inside[None, None].float(), 4)


def compute_ellipse_sinogram(geometry):
    """Compute exact line integrals from source and bin positions, independently of the package."""
    angles = np.array(geometry.angles)[:, None]
    detector_axis = np.stack([np.cos(angles), np.sin(angles)], -1)
    central_ray = np.stack([-np.sin(angles), np.cos(angles)], -1)
    bins = np.arange(geometry.detectors)[:, None] - (geometry.detectors - 1) / 2
    shift = (bins * geometry.detector_mm + geometry.offset_mm) * detector_axis
    if isinstance(geometry, FanBeam):
        origin = -geometry.source_to_axis_mm * central_ray
        direction = geometry.source_to_detector_mm * central_ray + shift
    else:
        origin, direction = shift, central_ray
    p, v = (origin - CENTRE_MM) / HALF_AXES_MM, direction / HALF_AXES_MM
    a, b, c = (v * v).sum(-1), (p * v).sum(-1), (p * p).sum(-1) - 1
    return (
        ATTENUATION_PER_MM
        * 2
        * np.sqrt((b * b - a * c).clip(0))
        / a
        * np.linalg.norm(direction, axis=-1)
    )


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - expected) / np.linalg.norm(expected)


def draw_normal(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def apply_forward_and_adjoint(geometry, batch_size, dtype=torch.float32):
    operator = Projector(geometry)
    images, sinograms = (
        draw_normal(batch_size, *s, dtype=dtype)
        for s in (operator.domain_shape, operator.range_shape)
    )
    return operator(images), operator.adjoint(sinograms)


@pytest.fixture
def use_torch_path(monkeypatch):
    def switch_backend():
        monkeypatch.setattr(projector, "_select_backend", lambda device: joseph_torch)
        monkeypatch.setattr(joseph_torch, "SAMPLE_CHUNK_SIZE", 50_000)

    return switch_backend


@parametrize_geometry
def test_ellipse_matches_analytic_sinogram(geometry):
    sinogram = Projector(geometry)(create_ellipse(geometry))[0, 0]
    assert compute_relative_error(sinogram, compute_ellipse_sinogram(geometry)) < 0.01


def test_axis_aligned_views_equal_column_and_row_sums():
    image = draw_normal(1, 1, 21, 21)
    sinogram = Projector(ParallelBeam((21, 21), [0, math.pi / 2], 21))(image)[0, 0]
    torch.testing.assert_close(sinogram[0], image[0, 0].sum(0))
    torch.testing.assert_close(sinogram[1], image[0, 0].sum(1).flip(0))


@parametrize_geometry
def test_gaussian_projects_to_detector_coordinates(geometry):
    x, y = compute_pixel_centres(geometry)
    blob = torch.exp(-((x - 20) ** 2 + (y - 11) ** 2) / 4)
    sinogram = Projector(geometry)(blob[None, None])[0, 0, 2:]
    bins, magnification = geometry.compute_detector_coordinates(
        torch.tensor(20.0), torch.tensor(11.0), slice(2, None)
    )
    centroid = (sinogram * torch.arange(geometry.detectors)).sum(1) / sinogram.sum(1)
    torch.testing.assert_close(centroid, bins, atol=0.05, rtol=0)
    measured_magnification = (
        sinogram.sum(1) * geometry.detector_mm / (blob.sum() * geometry.pixel_mm**2)
    )
    torch.testing.assert_close(measured_magnification, magnification, atol=0, rtol=0.03)


@parametrize_geometry
def test_detector_coordinates_broadcast_the_points(geometry):
    for result in geometry.compute_detector_coordinates(
        *compute_pixel_centres(geometry), slice(1, 4)
    ):
        assert result.shape == (3, *geometry.size)


@parametrize_geometry
@pytest.mark.parametrize("views", [slice(1, None, 3), [7, 0, 7], torch.tensor([4])], ids=str)
def test_subset_projects_selected_views(geometry, views):
    operator, image = Projector(geometry), draw_normal(1, 1, *geometry.size)
    assert torch.equal(operator.subset(views)(image), operator(image)[:, :, views])


@parametrize_geometry
@pytest.mark.parametrize(
    ("batch_size", "dtype", "tolerance"), [(15, torch.float32, 1e-4), (1, torch.float64, 1e-12)]
)
def test_torch_path_equals_cpu_kernels(geometry, batch_size, dtype, tolerance, use_torch_path):
    cpu_results = apply_forward_and_adjoint(geometry, batch_size, dtype)
    use_torch_path()
    torch_results = apply_forward_and_adjoint(geometry, batch_size, dtype)
    torch.testing.assert_close(torch_results, cpu_results, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "geometry",
    [
        ParallelBeam((1, 1), ANGLES, 1),
        ParallelBeam((1, 40), ANGLES, 50),
        ParallelBeam((33, 2), ANGLES, 400, detector_mm=0.1),
        ParallelBeam((16, 32), [0.0], 9),
        ParallelBeam((8, 8), ANGLES, 4, offset_mm=1e12),
    ],
    ids=["one pixel", "one row", "fine bins", "one view", "all rays miss"],
)
def test_paths_agree_on_degenerate_geometries(geometry, use_torch_path):
    cpu_results = apply_forward_and_adjoint(geometry, 1, torch.float64)
    use_torch_path()
    torch.testing.assert_close(apply_forward_and_adjoint(geometry, 1, torch.float64), cpu_results)


def test_results_do_not_depend_on_the_thread_count(monkeypatch):
    results = []
    for thread_count in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=thread_count: count)
        results.append(apply_forward_and_adjoint(FAN, 2))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_first_use_in_inference_mode_does_not_break_training():
    operator = Projector(replace(FAN, offset_mm=0.123))
    with torch.inference_mode():
        operator(draw_normal(1, *operator.domain_shape))
    image = draw_normal(1, *operator.domain_shape).requires_grad_()
    operator(image).sum().backward()
    torch.testing.assert_close(image.grad, operator.adjoint(torch.ones(1, *operator.range_shape)))


def test_half_precision_is_summed_in_float32():
    image = create_ellipse(FAN).bfloat16()
    assert torch.equal(Projector(FAN)(image), Projector(FAN)(image.float()).bfloat16())


def test_rejects_integer_images():
    with pytest.raises(ValueError, match="floating-point"):
        Projector(FAN)(torch.ones(1, 1, *FAN.size, dtype=torch.int16))


def test_cache_evicts_least_recently_used_rays():
    first, second, third = (ParallelBeam((20, 20), [angle], 10) for angle in (0.1, 0.2, 0.3))
    cache = RayCache(budget_bytes=2 * 10 * 32)
    first_rays, second_rays = cache(first), cache(second)
    cache(first)
    cache(third)
    assert cache(first) is first_rays
    assert cache(second) is not second_rays
    assert len(cache(PARALLEL)[0].entry) > 20
    assert cache.used_bytes <= cache.budget_bytes


@parametrize_geometry
def test_geometries_compare_and_hash_by_value(geometry):
    equal_geometry = replace(
        geometry, size=[95, 122], angles=torch.tensor(ANGLES, dtype=torch.float64)
    )
    assert equal_geometry.angles == tuple(ANGLES)
    assert len({geometry, equal_geometry, pickle.loads(pickle.dumps(geometry))}) == 1
    assert geometry != geometry.subset(slice(1, None))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("size", 64),
        ("size", (0, 4)),
        ("size", (4.5, 4)),
        ("angles", []),
        ("angles", [[0.0]]),
        ("angles", [math.nan]),
        ("detectors", 0),
        ("pixel_mm", 0),
        ("pixel_mm", (1, 2)),
        ("detector_mm", "wide"),
        ("offset_mm", math.inf),
        ("source_to_axis_mm", 30),
        ("source_to_detector_mm", 80),
    ],
)
def test_error_names_invalid_geometry_field(name, value):
    with pytest.raises(ValueError, match=name):
        replace(FAN, **{name: value})


@pytest.mark.parametrize("views", [[10], [], slice(0)], ids=str)
def test_subset_rejects_missing_views(views):
    with pytest.raises(ValueError, match="view"):
        FAN.subset(views)


def test_import_does_not_load_numba():
    code = "import sys, ddl_torch.operators.projector; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


# ASTRA's fan beam has no interpolating kernel on the CPU, so there only the geometry is shared.
@pytest.mark.parametrize(
    ("geometry", "beam", "tolerance"), [(PARALLEL, "parallel", 1e-4), (FAN, "fan", 0.01)]
)
def test_sinogram_matches_astra(load_peer_output, geometry, beam, tolerance):
    astra = load_peer_output("astra_projections")
    geometry = replace(geometry, angles=astra["angles"], offset_mm=0)
    sinogram = Projector(geometry)(torch.from_numpy(astra["image"])[None, None])
    assert compute_relative_error(sinogram[0, 0], astra[beam]) < tolerance


@parametrize_geometry
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_agrees_with_the_cpu(geometry):
    operator = Projector(geometry)
    images, sinograms = (
        draw_normal(3, *operator.domain_shape),
        draw_normal(3, *operator.range_shape),
    )
    assert compute_relative_error(operator(images.cuda()).cpu(), operator(images).numpy()) < 1e-5
    assert (
        compute_relative_error(
            operator.adjoint(sinograms.cuda()).cpu(), operator.adjoint(sinograms).numpy()
        )
        < 1e-5
    )
