import numpy as np
import pytest

from ddl_torch.operators import FanBeam, ParallelBeam
from ddl_torch.tasks.axis import find_axis

INCLUSIONS = [(-20, 11, 9, 0.02), (14, 22, 6, 0.03), (5, -19, 12, -0.005)]


def simulate_scan(discs, arc, views, *, fan, shift, bins=151):
    common_fields = {"size": (1, 1), "angles": np.radians(17 + np.arange(views) * arc / views)}
    common_fields |= {"detectors": bins, "offset_mm": -shift}
    fan_beam = {"source_to_axis_mm": 300, "source_to_detector_mm": 300}
    geometry = FanBeam(**common_fields, **fan_beam) if fan else ParallelBeam(**common_fields)
    normal_angle, distance = geometry.compute_ray_lines()
    integrals = sum(
        2
        * value
        * np.sqrt(
            (r**2 - (distance - x * np.cos(normal_angle) - y * np.sin(normal_angle)) ** 2).clip(0)
        )
        for x, y, r, value in discs
    )
    return np.log(3e4 / np.random.default_rng(0).poisson(3e4 * np.exp(-integrals))), geometry


@pytest.mark.parametrize(("fan", "arc"), [(False, 180), (False, -360), (True, 360), (True, 210)])
@pytest.mark.parametrize(("radius", "views"), [(50, 12), (110, 90)], ids=["few views", "truncated"])
def test_axis_error_is_below_quarter_bin(fan, arc, radius, views):
    axis = find_axis(
        *simulate_scan([(4, -3, radius, 0.01), *INCLUSIONS], arc, views, fan=fan, shift=2.5)
    )
    assert axis.bin == pytest.approx(77.5, abs=min(0.25, 4 * axis.error))


def test_beam_drift_does_not_bias_axis():
    sinogram, geometry = simulate_scan(
        [(4, -3, 30, 0.01), *INCLUSIONS], 180, 12, fan=False, shift=-20.3
    )
    drifted = sinogram + np.linspace(0, 0.05, 12)[:, None]
    assert find_axis(drifted, geometry).bin == pytest.approx(54.7, abs=0.25)


@pytest.mark.parametrize(
    ("discs", "arc"), [(INCLUSIONS, 120), ([(0, 0, 1, 0)], 180), ([(0, 0, 1, 0)], 360)]
)
def test_returns_none_for_limited_angle_or_pure_noise(discs, arc):
    assert find_axis(*simulate_scan(discs, arc, 60, fan=False, shift=2.5)) is None
