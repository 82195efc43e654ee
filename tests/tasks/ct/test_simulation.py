import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from ddl_torch.operators import ConeBeam, FanBeam, ParallelBeam, Projector
from ddl_torch.tasks import CtMeasurement, FewViewCt, LimitedAngleCt, LowDoseCt, Seed
from ddl_torch.tasks.fbp import filtered_back_projection

SIZE, WATER_PER_MM = (81, 95), 0.02


def simulate_disc_scan(beam, degrees, pixel_mm):
    """Return the closed-form scan of an off-centre water disc, and masks of water and of air."""
    grid = {"size": SIZE, "angles": np.radians(degrees), "detectors": 171, "pixel_mm": pixel_mm}
    if beam == "fan":
        distances = {"source_to_axis_mm": 200 * pixel_mm, "source_to_detector_mm": 330 * pixel_mm}
        geometry = FanBeam(**grid, detector_mm=1.3 * pixel_mm, **distances)
    else:
        geometry = ParallelBeam(**grid, detector_mm=0.8 * pixel_mm)
    (centre_x, centre_y), radius = (12, -6), 25
    normal_angle, distance = geometry.compute_ray_lines()
    ray_offset = (
        distance / pixel_mm - centre_x * np.cos(normal_angle) - centre_y * np.sin(normal_angle)
    )
    sinogram = 2 * WATER_PER_MM * pixel_mm * np.sqrt(np.maximum(radius**2 - ray_offset**2, 0))
    rows, columns = np.indices(SIZE)
    centre_distance = np.hypot(columns - 47 - centre_x, 40 - rows - centre_y)
    water_masks = [(centre_distance < radius - 4) & side for side in (columns < 59, columns >= 59)]
    return (
        torch.tensor(sinogram[None, None]),
        geometry,
        water_masks,
        (centre_distance > 29) & (centre_distance < 34),
    )


@pytest.mark.parametrize("window", ["ramp", "hann"])
@pytest.mark.parametrize(
    ("beam", "degrees", "pixel_mm"),
    [
        ("parallel", np.arange(0, 180, 2.0), 0.4),
        ("parallel", 37 - np.arange(0, 360, 3.0), 2.5),
        ("parallel", np.linspace(0, 180, 61), 1.0),
        ("parallel", np.arange(0, 250, 2.0), 1.0),
        ("fan", np.arange(0, 360, 2.0), 0.7),
        ("fan", 100 + np.arange(0, 225, 1.5), 0.7),
        ("fan", 20 - np.arange(0, 290, 1.5), 1.6),
    ],
)
def test_fbp_gives_0_hu_for_water_and_minus_1000_for_air(beam, degrees, pixel_mm, window):
    sinogram, geometry, water_masks, air = simulate_disc_scan(beam, degrees, pixel_mm)
    hu = 1000 * (
        filtered_back_projection(sinogram, geometry, window=window)[0, 0] / WATER_PER_MM - 1
    )
    assert [float(hu[water_mask].mean()) for water_mask in water_masks] == pytest.approx(
        [0, 0], abs=10
    )
    assert float(hu[air].mean()) == pytest.approx(-1000, abs=10)


@pytest.mark.parametrize("beam", ["parallel", "fan"])
def test_fbp_is_invariant_to_unsorted_and_repeated_angles(beam):
    degrees = np.arange(0, 360, 7.2)
    shuffled = np.random.default_rng(0).permutation([*degrees, *degrees[:9]])
    images = [
        filtered_back_projection(*simulate_disc_scan(beam, d, 1.0)[:2]) for d in (degrees, shuffled)
    ]
    torch.testing.assert_close(*images)


def test_estimates_intensity_scale_of_uncalibrated_scan():
    sinogram, geometry, *_ = simulate_disc_scan("parallel", np.arange(0, 180, 2.0), 1.0)
    measurement = CtMeasurement.from_sinogram(1e3 * sinogram, geometry)
    assert float(measurement.scale) == pytest.approx(2e3 * WATER_PER_MM, rel=0.02)


def test_noise_is_poisson_and_is_estimated_from_the_data():
    task, field, seeds = FewViewCt(size=64, photons=1e4), torch.tensor([200.0]), [Seed("a")]
    air = task.simulate_line_integrals(torch.zeros(1, 1, 128, 128), field, seeds)
    assert float(air.std()) == pytest.approx(1e4**-0.5, rel=0.05)
    estimate = CtMeasurement.from_sinogram(air, task.create_geometry(), WATER_PER_MM).noise
    assert float(estimate) == pytest.approx(1e4**-0.5, rel=0.2)


def test_line_integral_is_path_length_times_attenuation():
    task = FewViewCt(size=32, views=4, beam="parallel", photons=None)
    integrals = task.simulate_line_integrals(
        torch.full((1, 1, 64, 64), 0.5), torch.tensor([150.0]), []
    )
    assert float(integrals[0, 0, 0, 23]) == pytest.approx(150 * WATER_PER_MM, rel=1e-3)


def test_rays_without_counts_stay_finite(create_body_phantom):
    task = FewViewCt(size=32, photons=10)
    integrals = task.simulate_line_integrals(
        task.prepare_images(create_body_phantom()), torch.tensor([5000.0]), [Seed("a")]
    )
    assert float(integrals.max()) == pytest.approx(math.log(10 / 0.5))


def test_simulates_on_oversampled_grid(create_body_phantom):
    task = FewViewCt(size=32, photons=None)
    measurement, target = task.simulate(
        task.prepare_images(create_body_phantom()), torch.tensor([200.0]), [Seed("a")]
    )
    mismatch = Projector(task.create_geometry())(target) - measurement.data
    assert 1e-3 < mismatch.norm() / measurement.data.norm() < 0.03


def test_unit_gradient_steps_on_the_data_term_fit_the_sinogram(create_body_phantom):
    task = FewViewCt(size=32, photons=None)
    measurement, target = task.simulate(
        task.prepare_images(create_body_phantom()), torch.tensor([200.0]), [Seed("a")]
    )
    term, image = measurement.data_term, torch.zeros_like(target)
    for _ in range(50):
        image = image + term.back_projection - term.normal(image)
    assert (measurement.operator(image) - measurement.data).norm() < 0.05 * measurement.data.norm()


def test_limited_angle_scan_spans_and_reports_arc(create_body_phantom):
    task = LimitedAngleCt(size=32, views=45, arc=90)
    np.testing.assert_allclose(np.degrees(task.compute_angles()), np.arange(-44, 45, 2), atol=1e-9)
    measurement, _ = task.simulate(
        task.prepare_images(create_body_phantom()), torch.tensor([200.0]), [Seed("a")]
    )
    assert measurement.get_acquisition_parameters()["arc"] == pytest.approx(90, abs=1)


def test_outliers_replace_requested_fraction_of_rays(create_body_phantom):
    task, arguments = FewViewCt(size=64), (torch.tensor([200.0]), [Seed("a")])
    images = task.prepare_images(create_body_phantom())
    corrupted = replace(task, outliers=0.1).simulate_line_integrals(images, *arguments)
    changed = corrupted != task.simulate_line_integrals(images, *arguments)
    assert float(changed.float().mean()) == pytest.approx(0.1, abs=0.015)


def test_cone_detector_covers_end_slices():
    task = LowDoseCt(size=32, views=8, slices=10, slice_pixels=2.0)
    projector = Projector(task.create_geometry())
    sensitivity = projector.adjoint(torch.ones(1, *projector.range_shape))[0, 0]
    assert (sensitivity[[0, -1]] > 0.7 * sensitivity[5]).all()


def test_sparse_row_cone_has_norm_of_central_fan():
    common_fields = {"size": (9, 8), "angles": [0, 1, 2], "detectors": 15}
    common_fields |= {"source_to_axis_mm": 100, "source_to_detector_mm": 150}
    cone = ConeBeam(**common_fields, slices=41, detector_rows=4, row_mm=15)
    cone_norm, fan_norm = (
        CtMeasurement.from_sinogram(torch.ones(1, 1, *beam.data_shape), beam).data_term.norm
        for beam in (cone, FanBeam(**common_fields))
    )
    assert cone_norm == pytest.approx(fan_norm, rel=0.1)
