"""Analytic reconstruction: FBP, FDK and Fourier inversion."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from ddl_torch.errors import InputError
from ddl_torch.methods.classical.direct import Fbp, FbpSettings, FourierInversion
from ddl_torch.operators import ConeBeam, FanBeam, ParallelBeam, Projector, backprojection
from ddl_torch.tasks import CtMeasurement
from ddl_torch.tasks.ct.fourier_inversion import fourier_inversion
from ddl_torch.tasks.fbp import FilterWindow, filtered_back_projection

SIZE, WATER_PER_MM = (70, 81), 0.02
(CENTRE_X, CENTRE_Y), RADIUS = (7, -4), 24
FULL_TURN, HALF_TURN = np.arange(0, 360, 2.0), np.arange(0, 180, 2.0)
KINDS = ["parallel", "fourier", "fan", "cone"]


def create_geometry(kind, degrees, pixel_mm=1.0, bins=120, offset_bins=0.0):
    bin_mm = (1.3 if kind in ("fan", "cone") else 0.8) * pixel_mm
    plane = SIZE, np.radians(degrees), bins, pixel_mm, bin_mm, offset_bins * bin_mm
    fan = {"source_to_axis_mm": 150 * pixel_mm, "source_to_detector_mm": 250 * pixel_mm}
    if kind == "cone":
        axial_fields = {
            "slice_mm": 8 * pixel_mm,
            "row_mm": 6 * pixel_mm,
            "row_offset_mm": 2 * pixel_mm,
        }
        return ConeBeam(*plane, **fan, slices=7, detector_rows=19, **axial_fields)
    return FanBeam(*plane, **fan) if kind == "fan" else ParallelBeam(*plane)


def reconstruct(kind, data, geometry, **filter_settings):
    invert = fourier_inversion if kind == "fourier" else filtered_back_projection
    return invert(data, geometry, **filter_settings)


def project_water_disc(geometry):
    """Return the closed-form scan of an off-centre disc, or for a cone of an infinite cylinder."""
    normal_angle, distance = geometry.compute_ray_lines()
    ray_offset = (
        distance / geometry.pixel_mm
        - CENTRE_X * np.cos(normal_angle)
        - CENTRE_Y * np.sin(normal_angle)
    )
    chords = 2 * geometry.pixel_mm * np.sqrt((RADIUS**2 - ray_offset**2).clip(0))
    if isinstance(geometry, ConeBeam):
        chords = chords[:, None] * geometry.compute_obliquity()
    return torch.tensor(WATER_PER_MM * chords[None, None]).float()


def assert_is_water_in_air(kind, geometry, **filter_settings):
    hu = 1000 * (
        reconstruct(kind, project_water_disc(geometry), geometry, **filter_settings).numpy()
        / WATER_PER_MM
        - 1
    )
    row_offset, column_offset = np.indices(SIZE) - (np.array(SIZE)[:, None, None] - 1) / 2
    x, y = column_offset - CENTRE_X, -row_offset - CENTRE_Y
    centre_distance, quadrant = np.hypot(x, y), 2 * (x > 0) + (y > 0)
    regions = [(centre_distance < RADIUS - 4) & (quadrant == number) for number in range(4)]
    for region in [*regions, centre_distance < 6, (centre_distance > 14) & (centre_distance < 20)]:
        assert abs(hu[..., region].mean(-1)).max() < 10
    assert abs(hu[..., (centre_distance > 27) & (centre_distance < 30)].mean(-1) + 1000).max() < 10


def draw_noise(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def compute_relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual) - np.asarray(expected)) / np.linalg.norm(expected)


@pytest.mark.parametrize("window", get_args(FilterWindow))
@pytest.mark.parametrize("kind", KINDS)
def test_every_window_keeps_water_at_0_hu(kind, window):
    assert_is_water_in_air(kind, create_geometry(kind, FULL_TURN), window=window, cutoff=0.8)


@pytest.mark.parametrize(
    ("kind", "degrees", "pixel_mm"),
    [
        ("cone", 100 + np.arange(0, 220, 1.5), 0.7),
        ("cone", 20 - np.arange(0, 290, 1.5), 2.5),
        ("cone", np.random.default_rng(0).permutation([*FULL_TURN, *FULL_TURN[:30]]), 0.3),
        ("fourier", 37 - HALF_TURN, 0.4),
        ("fourier", np.arange(0, 250, 2.0), 2.5),
        ("fourier", 111.246 * np.arange(150), 1.0),
    ],
)
def test_short_reversed_and_unsorted_scans_keep_water_at_0_hu(kind, degrees, pixel_mm):
    assert_is_water_in_air(kind, create_geometry(kind, degrees, pixel_mm))


@pytest.mark.parametrize(
    ("degrees", "bins", "offset_bins"),
    [(FULL_TURN, 64, 22.3), (-FULL_TURN, 64, -26), (np.arange(177) * 360 / 177, 80, 12)],
)
@pytest.mark.parametrize("kind", KINDS)
def test_full_turn_supports_displaced_detector(kind, degrees, bins, offset_bins):
    assert_is_water_in_air(kind, create_geometry(kind, degrees, bins=bins, offset_bins=offset_bins))


@pytest.mark.parametrize("offset_bins", [2.5, -17])
@pytest.mark.parametrize("kind", KINDS)
def test_short_scan_supports_offset_without_truncation(kind, offset_bins):
    degrees = np.arange(0, 226, 2.0) if kind in ("fan", "cone") else HALF_TURN
    assert_is_water_in_air(kind, create_geometry(kind, degrees, offset_bins=offset_bins))


@pytest.mark.parametrize(
    ("degrees", "offset_bins", "cause"),
    [(np.arange(0, 220, 2.0), -22, "needs a full turn"), (FULL_TURN, 33, "outside the detector")],
)
@pytest.mark.parametrize("kind", KINDS)
def test_rejects_displaced_detector_with_unmeasured_lines(kind, degrees, offset_bins, cause):
    geometry = create_geometry(kind, degrees, bins=64, offset_bins=offset_bins)
    with pytest.raises(InputError, match=cause):
        reconstruct(kind, project_water_disc(geometry), geometry)


@pytest.mark.parametrize("span", [30, 120])
@pytest.mark.parametrize("kind", KINDS)
def test_limited_angle_centre_value_is_proportional_to_arc(kind, span):
    geometry = create_geometry(kind, np.arange(0, span, 1.0), offset_bins=9)
    image = reconstruct(kind, project_water_disc(geometry), geometry, window="hann")
    assert float(image[..., 37:41, 45:50].mean()) == pytest.approx(
        WATER_PER_MM * span / 180, rel=0.06
    )


def test_window_gain_at_half_nyquist_frequency():
    geometry = ParallelBeam((1, 201), [0.0], 201)
    wave = torch.cos(torch.pi / 2 * torch.arange(-100, 101)).reshape(1, 1, 1, -1)
    expected_gains = {
        "ramp": 1,
        "shepp_logan": 0.9003,
        "cosine": 0.7071,
        "hamming": 0.54,
        "hann": 0.5,
    }
    for window, expected_gain in expected_gains.items():
        centre_value = filtered_back_projection(wave, geometry, window=window)[0, 0, 0, 100]
        assert float(centre_value) == pytest.approx(torch.pi / 4 * expected_gain, rel=0.005)


@pytest.mark.parametrize("kind", KINDS)
def test_preserves_orientation_and_position(kind):
    geometry = create_geometry(kind, FULL_TURN, offset_bins=1.7)
    if kind == "cone":
        geometry = replace(geometry, slices=24, slice_mm=1.2, detector_rows=48, row_mm=1.4)
    image = torch.zeros(1, 1, *geometry.image_shape)
    letter = image[:, :, 11:21] if kind == "cone" else image
    letter[..., 15:55, 20:28] = letter[..., 47:55, 20:50] = 1
    result = reconstruct(kind, Projector(geometry)(image), geometry)
    assert torch.equal(result > 0.4, image > 0)


def test_fourier_inversion_reconstructs_gaussian_blob():
    geometry = create_geometry("fourier", HALF_TURN, offset_bins=3.3)
    normal_angle, distance = geometry.compute_ray_lines()
    ray_offset = distance - 15 * np.cos(normal_angle) - 9 * np.sin(normal_angle)
    sinogram = torch.tensor(np.sqrt(8 * np.pi) * np.exp(-(ray_offset**2) / 8))[None, None]
    rows, columns = np.indices(SIZE)
    blob = np.exp(-((columns - 40 - 15) ** 2 + (34.5 - rows - 9) ** 2) / 8)
    assert compute_relative_error(fourier_inversion(sinogram, geometry)[0, 0], blob) < 0.002


@pytest.mark.parametrize("kind", ["fan", "cone"])
def test_fourier_inversion_rejects_diverging_rays(kind):
    geometry = create_geometry(kind, FULL_TURN)
    with pytest.raises(InputError, match=f"not a {kind} beam; use fbp"):
        fourier_inversion(project_water_disc(geometry), geometry)


@pytest.mark.parametrize(("method", "kind"), [(Fbp, "parallel"), (FourierInversion, "fourier")])
def test_methods_forward_filter_settings(method, kind):
    geometry, filter_settings = (
        create_geometry(kind, HALF_TURN),
        {"window": "cosine", "cutoff": 0.6},
    )
    measurement = CtMeasurement.from_sinogram(project_water_disc(geometry), geometry, WATER_PER_MM)
    expected = reconstruct(kind, project_water_disc(geometry), geometry, **filter_settings)
    torch.testing.assert_close(method(FbpSettings(**filter_settings), None)(measurement), expected)


@pytest.mark.parametrize("batch", [2, 35])
@pytest.mark.parametrize("kind", KINDS)
def test_batch_items_are_independent(kind, batch):
    geometry = replace(create_geometry(kind, FULL_TURN[::5]), size=(21, 37))
    data = draw_noise(batch, 1, *geometry.data_shape)
    single_result = reconstruct(kind, data[-1:], geometry)
    assert compute_relative_error(reconstruct(kind, data, geometry)[-1:], single_result) < 1e-4


# The CPU kernels have three gather paths, selected by the pixel size in bins. With 121 bins the
# axis lies on a bin, where rounding can make a fan's positions non-monotonic.
@pytest.mark.parametrize("pixel_mm", [0.3, 0.75, 1.5, 3])
@pytest.mark.parametrize("kind", ["parallel", "fan", "cone"])
def test_torch_path_equals_cpu_kernels(kind, pixel_mm, monkeypatch):
    geometry = replace(
        create_geometry(kind, np.arange(0, 360, 9.0), bins=121), size=(45, 50), pixel_mm=pixel_mm
    )
    if kind == "cone":
        geometry = replace(geometry, slices=35, slice_mm=3 * pixel_mm)
    data = draw_noise(2, 1, *geometry.data_shape)
    kernel_result = filtered_back_projection(data, geometry)
    monkeypatch.setattr(backprojection, "SAMPLE_CHUNK_SIZE", 50_000)
    torch_result = filtered_back_projection(data.requires_grad_(), geometry)
    assert torch_result.requires_grad
    assert (torch_result - kernel_result).abs().max() < 2e-4 * kernel_result.abs().max()


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_match_finite_differences(kind):
    geometry = replace(create_geometry(kind, FULL_TURN[::30], bins=12), size=(7, 6))
    data = draw_noise(1, 1, *geometry.data_shape, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(lambda y: reconstruct(kind, y, geometry), data, fast_mode=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("kind", KINDS)
def test_cuda_agrees_with_the_cpu(kind):
    geometry = create_geometry(kind, FULL_TURN, offset_bins=9)
    cuda_result = reconstruct(kind, project_water_disc(geometry).cuda(), geometry).cpu()
    assert (
        compute_relative_error(
            cuda_result, reconstruct(kind, project_water_disc(geometry), geometry)
        )
        < 1e-4
    )


def test_rejects_mismatched_data_shape():
    with pytest.raises(ValueError, match=r"expects \(batch, 1, 90, 120\)"):
        filtered_back_projection(draw_noise(1, 1, 120, 90), create_geometry("parallel", HALF_TURN))


def test_fbp_matches_astra(load_peer_output):
    astra = load_peer_output("astra_fbp")
    sinogram = torch.from_numpy(astra["sinogram"])[None, None]
    image = filtered_back_projection(sinogram, ParallelBeam((96, 96), astra["angles"], 138))
    # ASTRA back-projects ray by ray, which leaves a ripple of about 1%.
    assert compute_relative_error(image[0, 0], astra["image"]) < 0.02


def test_cone_projections_and_fdk_match_rtk(load_peer_output):
    rtk = load_peer_output("rtk_cone")
    distances = {"source_to_axis_mm": 50, "source_to_detector_mm": 100}
    axial_fields = {"slices": 20, "detector_rows": 35, "row_mm": 2.0}
    geometry = ConeBeam((20, 20), rtk["angles"], 35, detector_mm=2.0, **distances, **axial_fields)
    projections = Projector(geometry)(torch.from_numpy(rtk["volume"])[None, None])
    assert compute_relative_error(projections[0, 0], rtk["projections"]) < 1e-4
    data = torch.from_numpy(rtk["analytic_projections"])[None, None]
    assert compute_relative_error(filtered_back_projection(data, geometry)[0, 0], rtk["fdk"]) < 1e-4
