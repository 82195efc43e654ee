"""Faulty rays, wrong geometries and the data residual of CT, on closed-form sinograms of balls."""

import re
import warnings

import numpy as np
import pytest

import ddl_torch
from ddl_torch.errors import InputError
from ddl_torch.inference.ct.source import SinogramSource
from ddl_torch.inference.infer import infer
from ddl_torch.io import SinogramOptions
from ddl_torch.messages import DataWarning
from ddl_torch.operators import ParallelBeam

PHOTONS, BIN_COUNT = 5e4, 63
NO_COUNTS = np.log(2 * PHOTONS)
FAN = {"source_to_axis_mm": 200, "source_to_detector_mm": 200}
DEGREES = np.arange(60) * 6.0
# x, y, z, radius and attenuation, in mm and 1/mm.
BODY = [(1, -2, 0, 24, 0.03), (10, 6, 0, 5, 0.03), (-11, -4, 0, 4, -0.02)]
BEADS = [(20, 7, 0, 3, 0.1), (-16, 15, 0, 2.5, 0.1), (-3, -22, 0, 3, 0.1)]


def project_balls(balls, degrees=DEGREES, *, fan=True, heights=(0,), axis_shift=0, photons=PHOTONS):
    """Return (row, view, bin) line integrals for bins that are 1 mm wide at the axis."""
    angles = np.radians(degrees)[:, None, None]
    detector_direction = np.concatenate([np.cos(angles), np.sin(angles), 0 * angles], -1)
    ray_direction = np.concatenate([-np.sin(angles), np.cos(angles), 0 * angles], -1)
    positions = (np.arange(3 * BIN_COUNT) - 1) / 3 - (BIN_COUNT - 1) / 2 - axis_shift
    ends = (
        positions[:, None] * detector_direction
        + np.multiply.outer(heights, [0, 0, 1])[:, None, None]
    )
    rays = ends + 200 * ray_direction if fan else ray_direction
    rays = rays / np.linalg.norm(rays, axis=-1, keepdims=True)
    integrals = 0
    for *centre, radius, value in balls:
        squared_distance = (np.cross(centre - ends, rays) ** 2).sum(-1)
        integrals = integrals + 2 * value * np.sqrt((radius**2 - squared_distance).clip(0))
    integrals = integrals.reshape(len(heights), -1, BIN_COUNT, 3).mean(-1)
    if photons is None:
        return integrals
    return np.log(
        photons / np.random.default_rng(0).poisson(photons * np.exp(-integrals)).clip(0.5)
    )


def compute_psnr(image, balls=BODY):
    offsets = (np.arange(3 * BIN_COUNT) - 1) / 3 - (BIN_COUNT - 1) / 2
    x, y = np.meshgrid(offsets, -offsets)
    truth = sum(value * (np.hypot(x - a, y - b) < radius) for a, b, _, radius, value in balls)
    truth = truth.reshape(BIN_COUNT, 3, BIN_COUNT, 3).mean((1, 3))
    margin = (image.shape[-1] - BIN_COUNT) // 2
    image = image[..., margin : margin + BIN_COUNT, margin : margin + BIN_COUNT]
    return 10 * np.log10(truth.max() ** 2 / np.mean((image - truth) ** 2))


def replace_rays(sinograms, index, value):
    sinograms = sinograms.copy()
    sinograms[index] = value
    return sinograms


@pytest.fixture
def reconstruct(tmp_path):
    """Returns the (slice, y, x) image, all messages as one string, and the warnings."""

    def run(sinograms, method="fbp", *, fan=True, angles=DEGREES, **options):
        np.save(tmp_path / "scan.npy", sinograms)
        options = SinogramOptions(
            angles=angles, **{"detector_mm": 1} | (FAN if fan else {}) | options
        )
        paths = tmp_path / "scan.npy", tmp_path / "image.npy"
        with warnings.catch_warnings(action="ignore", category=DataWarning):
            messages = infer(ddl_torch.load(method), *paths, sinogram=options, axes="row,view,bin")
        image = np.load(paths[1])
        warning_messages = [
            text for text in messages if text.severity == "warning" and "training" not in text
        ]
        return image.reshape(-1, *image.shape[-2:]), "\n".join(messages), warning_messages

    return run


FAULTS = {
    "blank view": (np.s_[:, 7], 0, "1 lost view;"),
    "views without counts": (np.s_[:, 20:23], NO_COUNTS, "3 lost views;"),
    "saturated first view": (np.s_[:, 0], -0.3, "1 lost view;"),
    "half a view": (np.s_[:, 31, 30:], 0, "1 lost view;"),
    "blank bin": (np.s_[..., 21], 0, "1 dead, stuck or hot bin;"),
    "dead bins": (np.s_[..., 40:42], NO_COUNTS, "2 dead, stuck or hot bins;"),
    "dead bin on the axis": (np.s_[..., 33], NO_COUNTS, "1 dead, stuck or hot bin;"),
    "dead last bin": (np.s_[..., -1], NO_COUNTS, "1 dead, stuck or hot bin;"),
    "stuck bin": (np.s_[..., 25], 1.0, "1 dead, stuck or hot bin;"),
    "hot bin": (np.s_[..., 44], -0.3, "1 dead, stuck or hot bin;"),
    "run of dropouts": (np.s_[:, 10:25, 38], NO_COUNTS, "15 dropouts;"),
    "single dropouts": (
        np.s_[:, [3, 9, 30, 41, 55], [20, 50, 33, 8, 27]],
        NO_COUNTS,
        "5 dropouts;",
    ),
    "saturated ray": (np.s_[:, 12, 30], -0.3, "1 dropout;"),
    "infinite views": (np.s_[:, [0, 20, 21]], np.inf, "3 lost views;"),
    "infinite half of a view": (np.s_[:, 31, 30:], np.inf, "1 lost view;"),
    "infinite bins": (np.s_[..., [0, 40, 41]], np.inf, "3 dead, stuck or hot bins;"),
    "infinite rays": (np.s_[:, [3, 9], [20, 50]], [np.inf, -np.inf], "2 dropouts;"),
}


@pytest.mark.parametrize("fan", [False, True])
@pytest.mark.parametrize("name", FAULTS)
def test_masks_faults_before_the_axis_search(reconstruct, name, fan):
    index, value, count = FAULTS[name]
    clean = project_balls(BODY, fan=fan, axis_shift=2.3)
    image, messages, (warning,) = reconstruct(replace_rays(clean, index, value), fan=fan)
    assert count in warning
    assert float(re.search(r"found at bin ([\d.]+)", messages)[1]) == pytest.approx(33.3, abs=0.1)
    assert compute_psnr(image) > compute_psnr(reconstruct(clean, fan=fan)[0]) - 1


@pytest.mark.parametrize("method", ["tv", "sart", "ct-modl"])
def test_iterative_methods_stay_within_1_db_of_the_clean_scan(reconstruct, method):
    clean = faulty = project_balls(BODY)
    for name in ("blank view", "blank bin", "run of dropouts"):
        faulty = replace_rays(faulty, *FAULTS[name][:2])
    expected, _, warning_messages = reconstruct(clean, method)
    assert not warning_messages
    assert compute_psnr(reconstruct(faulty, method)[0]) > compute_psnr(expected) - 1


def test_lost_views_do_not_break_the_full_turn_of_a_displaced_detector(reconstruct):
    clean = project_balls(BODY, axis_shift=15)
    faulty = replace_rays(clean, np.s_[:, 20:23], 0)
    expected, image = (reconstruct(rays, "tv", size=63, pixel_mm=1)[0] for rays in (clean, faulty))
    assert compute_psnr(image) > compute_psnr(expected) - 1


def test_consecutive_lost_views_do_not_break_the_axis_search_on_a_half_turn(reconstruct):
    degrees = np.arange(180.0)
    clean = project_balls([(0, 0, 0, 40, 0.03), *BODY[1:]], degrees, fan=False, axis_shift=2.3)
    messages = reconstruct(replace_rays(clean, np.s_[:, 50:54], np.inf), fan=False, angles=degrees)[
        1
    ]
    assert "found at bin" in messages
    assert float(re.search(r"found at bin ([\d.]+)", messages)[1]) == pytest.approx(33.3, abs=0.1)


def test_keep_bad_rays_disables_masking(reconstruct):
    faulty = replace_rays(project_balls(BODY), *FAULTS["dead bins"][:2])
    image, messages, _ = reconstruct(faulty, keep_bad_rays=True)
    assert "masked" not in messages
    assert compute_psnr(image) < 10


def test_masks_infinite_rays_of_an_array():
    clean = project_balls(BODY, fan=False)[0]
    faulty = replace_rays(replace_rays(clean, np.s_[:, 21], np.inf), [0, 7, -1], np.inf)
    geometry = ParallelBeam(
        size=(63, 63), pixel_mm=1, angles=np.radians(DEGREES), detectors=63, detector_mm=1
    )
    with pytest.warns(DataWarning, match="3 lost views; 1 dead, stuck or hot bin;"):
        image = ddl_torch.reconstruct(faulty, "fbp", geometry=geometry)
    expected = ddl_torch.reconstruct(clean, "fbp", geometry=geometry)
    assert compute_psnr(image) > compute_psnr(expected) - 1
    assert np.isinf(faulty[7]).all()
    with pytest.raises(InputError, match="infinite values; omit keep_bad_rays=True"):
        ddl_torch.reconstruct(faulty, "fbp", geometry=geometry, keep_bad_rays=True)


def test_masks_infinite_views_rows_and_pixels_of_a_cone(reconstruct):
    rays = project_balls(BODY, heights=np.arange(-4, 5))
    expected = reconstruct(rays, "sart")[0]
    rays[:, 11] = rays[5] = rays[3, :, 20] = rays[2, 30, 41] = np.inf
    volume, _, (warning,) = reconstruct(rays, "sart")
    assert f"1 lost view; {BIN_COUNT + 1} dead, stuck or hot bins; 1 dropout;" in warning
    assert compute_psnr(volume[3:6]) > compute_psnr(expected[3:6]) - 1


def test_infinite_view_is_excluded_from_the_mean_of_a_repeated_angle(reconstruct):
    clean = project_balls(BODY)
    repeated = np.concatenate([clean, np.full_like(clean[:, :1], np.inf)], axis=1)
    image = reconstruct(repeated, angles=np.r_[DEGREES, 360])[0]
    np.testing.assert_array_equal(image, reconstruct(clean)[0])


@pytest.mark.parametrize(
    ("index", "value", "options", "message"),
    [
        (np.s_[:, 7, 20], np.nan, {}, "NaN"),
        (np.s_[:, ::2], np.inf, {}, "infinite values in 50% of the rays"),
        (np.s_[:, 7], np.inf, {"keep_bad_rays": True}, "infinite values; omit --keep-bad-rays"),
        (np.s_[:, 7], np.inf, {"flats": 1}, "NaN or infinite"),
    ],
)
def test_rejects_non_finite_rays_that_are_not_masked(reconstruct, index, value, options, message):
    with pytest.raises(InputError, match=rf"scan\.npy holds {message}"):
        reconstruct(replace_rays(project_balls(BODY), index, value), **options)


@pytest.mark.parametrize("value", [65535, np.inf])
@pytest.mark.parametrize("views", [[0], [25], [0, 59]])
def test_saturated_views_are_masked_without_stated_axes(tmp_path, views, value):
    clean = project_balls(BODY, fan=False)[0]
    np.save(tmp_path / "scan.npy", replace_rays(clean, views, value))
    rays, _, source = read_rays(tmp_path / "scan.npy", SinogramOptions(angles="0:360"))
    assert source.masker.lost_views == set(views)
    np.testing.assert_allclose(rays[0], clean, atol=0.2)


@pytest.mark.parametrize("photons", [PHOTONS, None])
def test_masks_every_eighth_bin_when_zeroed(tmp_path, photons):
    clean = project_balls([(12, 6, 0, 11, 0.06), (-12, -10, 0, 5, 0.1)], fan=False, photons=photons)
    np.save(tmp_path / "scan.npy", replace_rays(clean, np.s_[..., 2::8], 0))
    rays, stored, _ = read_rays(tmp_path / "scan.npy", SinogramOptions(angles="0:360"))
    expected = np.flatnonzero((clean.astype(np.float32) != stored).any((0, 1)))
    assert len(expected) >= 6
    np.testing.assert_array_equal(np.flatnonzero((rays != stored).any((0, 1))), expected)


def test_integer_line_integrals_of_a_truncated_object_are_not_counts(reconstruct):
    rays = 1e4 * project_balls([(7, 0, 0, 36, 0.03), *BODY[1:]], fan=False, photons=None)
    expected = reconstruct(rays, fan=False)[0]
    image = reconstruct(np.rint(rays).astype(np.uint16), fan=False)[0]
    np.testing.assert_allclose(image, expected, atol=0.01 * expected.max())


@pytest.mark.parametrize("index", [np.s_[..., :2], np.s_[:, 7:9], np.s_[:, 7:10, -1]])
def test_counts_without_air_are_refused_despite_zeros(reconstruct, index):
    tube = [(0, 0, 0, 50, 0.03), (0, 0, 0, 42, -0.03), BODY[1]]
    counts = np.uint16(3e4 * np.exp(-project_balls(tube, fan=False)))
    with pytest.raises(InputError, match="like raw counts"):
        reconstruct(replace_rays(counts, index, 0), fan=False)


def test_masks_faults_in_counts_of_single_slices_across_blocks(reconstruct, monkeypatch):
    monkeypatch.setattr("ddl_torch.io.ct.projections._RAY_CHUNK_SIZE", 2 * len(DEGREES) * BIN_COUNT)
    counts = np.rint(PHOTONS * np.exp(-project_balls(BODY).repeat(5, 0))).astype(np.uint16)
    options = {"flats": PHOTONS, "beam": "fan", "centre": "middle"}
    expected = reconstruct(counts, "sart", **options)[0]
    counts[1, 5], counts[2, 40:43], counts[4, :, 22], counts[4, 8, 40] = 0, 65535, 65535, 0
    images, _, (warning,) = reconstruct(counts, "sart", **options)
    assert "4 lost views; 1 dead, stuck or hot bin; 1 dropout;" in warning
    np.testing.assert_allclose(images[[0, 3]], expected[[0, 3]], atol=1e-6)
    assert min(map(compute_psnr, images)) > compute_psnr(expected[0]) - 1


@pytest.mark.parametrize("method", ["fbp", "sart"])
def test_masks_views_rows_and_pixels_of_a_cone(reconstruct, method):
    faulty = project_balls(BODY, heights=np.arange(-4, 5))
    expected, _, warning_messages = reconstruct(faulty, method)
    assert not warning_messages
    faulty[:, 11], faulty[5], faulty[3, :, 20], faulty[2, 30, 41] = 0, NO_COUNTS, 0, NO_COUNTS
    volume, _, (warning,) = reconstruct(faulty, method)
    assert f"1 lost view; {BIN_COUNT + 1} dead, stuck or hot bins; 1 dropout;" in warning
    assert compute_psnr(volume[3:6]) > compute_psnr(expected[3:6]) - 1


CLEAN_OBJECTS = {
    "body": BODY,
    "wires": [*BODY, (12, -9, 0, 0.5, 2), (-6, 14, 0, 0.8, 1)],
    "opaque wire": [*BODY, (12, -9, 0, 1, 20)],
    "wire in air": [(12, -9, 0, 0.7, 1)],
    "centred wire": [(0, 0, 0, 24, 0.03), (0, 0, 0, 0.6, 2)],
    "centred tube": [(0, 0, 0, 24, 0.2), (0, 0, 0, 23, -0.2)],
    "metal": [*BODY, (8, -9, 0, 4, 3), (-9, 8, 0, 3, 3)],
    "centred metal": [*BODY, (0, 0, 0, 5, 3)],
    "plate": [*BODY, *[(5, y, 0, 0.6, 0.1) for y in np.arange(-18, 18, 0.7)]],
    "air": [(0, 0, 0, 1, 0)],
}


def read_rays(path, options, axes=None):
    source = SinogramSource(path, options, axes, None, None, "cpu", enclose=False)
    rays = np.stack([item.sinogram for item in source.read_slices()])
    stored = source.estimate.merge_views(np.concatenate(list(source.scan.blocks())))
    return rays, stored, source


@pytest.mark.parametrize("name", CLEAN_OBJECTS)
def test_leaves_clean_simulated_scans_unchanged(tmp_path, name):
    for view_count, photons in ((12, 1e5), (60, 200), (60, None), (90, 1e4)):
        degrees = np.arange(view_count) * 360 / view_count
        np.save(tmp_path / "scan.npy", project_balls(CLEAN_OBJECTS[name], degrees, photons=photons))
        options = SinogramOptions(angles=degrees, detector_mm=1, centre="middle", **FAN)
        rays, stored, source = read_rays(tmp_path / "scan.npy", options, "row,view,bin")
        np.testing.assert_array_equal(rays, stored)
        assert source.geometry.angles[1] > 0


def test_keeps_opaque_metal_whose_shadows_separate(reconstruct):
    for phase in range(0, 180, 15):
        balls = [*BODY, (14, 0, 0, 2.5, 30), (14, 7, 0, 2.5, 30)]
        rays = project_balls(balls, np.arange(60) * 3.0 + phase, fan=False)
        assert "masked" not in reconstruct(rays, fan=False, angles=np.arange(60) * 3.0)[1]


def test_masks_single_dropouts_in_a_textured_object(reconstruct):
    positions = np.random.default_rng(0).uniform(-16, 16, (12, 2))
    clean = project_balls([*BODY, *[(x, y, 0, 1.2, 0.3) for x, y in positions]])
    for view in range(4, 60, 8):
        assert "1 dropout;" in reconstruct(replace_rays(clean, np.s_[:, view, 30], NO_COUNTS))[1]


def test_leaves_clean_real_scans_bit_identical(real_data, tmp_path):
    paths = [real_data / "sinograms/tooth.h5", *real_data.glob("sinograms/htc2022_*.mat")]
    assert len(paths) == 5
    for path in paths:
        images = []
        for keep_bad_rays in (None, True):
            options = SinogramOptions(size=64, keep_bad_rays=keep_bad_rays)
            infer(ddl_torch.load("fbp"), path, tmp_path / "image.npy", sinogram=options)
            images.append(np.load(tmp_path / "image.npy"))
        np.testing.assert_array_equal(*images)


def test_leaves_the_real_cone_beam_projection_unchanged(real_data, tmp_path):
    view = np.load(real_data / "measured/ct/axitom_cone_projection.npz")["transmission"]
    np.save(tmp_path / "scan.npy", view[:, None].repeat(12, 1))
    options = SinogramOptions(angles="0:360", flats=1, detector_mm=0.1, centre="middle", **FAN)
    rays, stored, _ = read_rays(tmp_path / "scan.npy", options, "row,view,bin")
    np.testing.assert_array_equal(rays, stored)


@pytest.mark.parametrize(
    ("name", "angles", "flats", "expected_bins"),
    [
        ("neutron_360", "0..360", 46904, [314, 346]),
        ("all_stripes", "0:180", 1, list(range(413, 421))),
        ("large_stripe", "0:180", 1, []),  # Its stripes are errors of gain.
    ],
)
def test_masks_only_the_faulty_bins_of_real_scans(real_data, name, angles, flats, expected_bins):
    options = SinogramOptions(angles=angles, flats=flats)
    rays, stored, _ = read_rays(real_data / f"measured/ct/sarepy_{name}.tif", options)
    assert np.flatnonzero((rays != stored).any((0, 1))).tolist() == expected_bins


@pytest.mark.parametrize("arc", [360, 220])
def test_corrects_reversed_rotation_direction_of_fan(reconstruct, arc):
    degrees = np.arange(90) * arc / 90
    sinogram = project_balls(BEADS, -degrees, axis_shift=1.7)
    expected, _, warning_messages = reconstruct(sinogram, angles=-degrees)
    image, _, (warning,) = reconstruct(sinogram, angles=degrees)
    assert not warning_messages
    assert "opposite direction of rotation" in warning
    np.testing.assert_allclose(image, expected, atol=1e-5)
    assert compute_psnr(image, BEADS) > 30


@pytest.mark.parametrize("method", ["fbp", "sart"])
def test_warns_of_high_residual_in_some_slices(reconstruct, method):
    degrees = np.arange(180) * 2.0
    clean, shifted = (project_balls(BODY, degrees, fan=False, axis_shift=shift) for shift in (0, 5))
    options = {"fan": False, "angles": degrees, "centre": "middle"}
    _, messages, warning_messages = reconstruct(clean.repeat(3, 0), method, **options)
    assert "data residual" in messages
    assert not warning_messages
    (warning,) = reconstruct(np.concatenate([clean, shifted, clean]), method, **options)[2]
    assert "far above the noise" in warning


@pytest.mark.parametrize("method", ["fbp", "sart", "cg"])
@pytest.mark.parametrize(
    ("name", "view_count", "arc", "photons"),
    [("wire in air", 12, 360, None), ("metal", 40, 360, 1e5), ("body", 30, 90, 200)],
)
def test_clean_scans_give_no_residual_warning(reconstruct, method, name, view_count, arc, photons):
    degrees = np.arange(view_count) * arc / view_count
    sinogram = project_balls(CLEAN_OBJECTS[name], degrees, photons=photons)
    assert not reconstruct(sinogram, method, angles=degrees, photons=photons)[2]


def test_sart_keeps_the_mass_of_a_thin_wire(reconstruct):
    sinogram = project_balls(CLEAN_OBJECTS["wire in air"], fan=False, photons=None)
    image = reconstruct(sinogram, "sart", fan=False)[0]
    assert image.sum() == pytest.approx(np.pi * 0.7**2, rel=0.3)


@pytest.mark.parametrize("method", ["fbp", "sart", "art", "tv", "cg"])
@pytest.mark.parametrize(
    "options", [{"rows": slice(None, None, 10)}, {"size": 120, "slices": 3}], ids=["rows", "size"]
)
def test_grid_finer_than_ray_spacing_preserves_attenuation(reconstruct, method, options):
    ball = project_balls([(0, 0, 0, 24, 0.02)], DEGREES[::3], heights=np.arange(-16, 16) * 2 + 1)
    rays = ball[..., 1:].reshape(32, 20, 31, 2).mean(-1)
    options = {"detector_mm": 2, "row_mm": 2, "offset_mm": 0.5} | options
    volume = reconstruct(rays, method, angles=DEGREES[::3], **options)[0]
    middle, centre, radius = len(volume) // 2, volume.shape[1] // 2, volume.shape[1] // 8
    core = volume[middle, centre - radius : centre + radius, centre - radius : centre + radius]
    assert core.mean() == pytest.approx(0.02, rel=0.05)
    assert core.std() < 0.002
