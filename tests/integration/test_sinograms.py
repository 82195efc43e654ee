"""Measured CT through the CLI, on analytic sinograms whose rays are computed independently."""

import re
import runpy
import zipfile
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import scipy.io
import tifffile

from ddl_torch.inference.ct.geometry_estimation import GeometryEstimate
from ddl_torch.io import SinogramOptions, read_projections

WATER_PER_MM = 0.02
FAN = {"source_to_axis_mm": 300, "source_to_detector_mm": 450}
DISC = [(6, -4, 0, 34, WATER_PER_MM)]
# x, y, z, radius, attenuation. Five balls make an L: its stem on the left, its foot below.
LETTER = [(x, y, 0, 7, 0.03) for x, y in ((-15, 21), (-15, 6), (-15, -9), (0, -9), (15, -9))]


def project_balls(balls, degrees, bins=75, pitch=1.8, *, shift=0, heights=(0,), fan=None):
    """Return (view, row, bin) line integrals, with the axis `shift` bins above the detector's
    centre.
    """
    angle = np.radians(degrees)[:, None, None, None]
    detector_direction = np.concatenate([np.cos(angle), np.sin(angle), 0 * angle], -1)
    ray_direction = np.concatenate([-np.sin(angle), np.cos(angle), 0 * angle], -1)
    position = ((np.arange(3 * bins) - 1) / 3 - (bins - 1) / 2 - shift)[:, None] * pitch
    ends = position * detector_direction + np.multiply.outer(heights, [0, 0, 1])[:, None]
    starts = ends - ray_direction
    if fan:
        starts = -fan["source_to_axis_mm"] * ray_direction
        ends = ends + starts + fan["source_to_detector_mm"] * ray_direction
    rays = (ends - starts) / np.linalg.norm(ends - starts, axis=-1, keepdims=True)
    integrals = 0
    for *centre, radius, value in balls:
        squared_distance = (np.cross(centre - starts, rays) ** 2).sum(-1)
        integrals = integrals + 2 * value * np.sqrt(np.maximum(radius**2 - squared_distance, 0))
    return integrals.reshape(len(degrees), len(heights), bins, 3).mean(-1)


def format_flags(settings):
    return [
        part for key, value in settings.items() for part in (f"--{key.replace('_', '-')}", value)
    ]


def save_npz(data, degrees, name="scan.npz", **keys):
    keys = {"detector_mm": 1.8, "pixel_mm": 1.5, "size": (65, 71)} | keys
    np.savez(name, sinogram=data.transpose(1, 0, 2), angles_deg=degrees, **keys)
    return name


@pytest.fixture
def run_infer(ddl):
    """Returns the (slice, y, x) values, their (z, y, x) in mm, and the notes."""

    def run(*arguments, method="fbp"):
        result = ddl("infer", method, *arguments, "-o", "out.nii")
        assert result.status == 0, result.err
        image = nibabel.load("out.nii", mmap=False)
        values, spacing = image.get_fdata().T, image.header.get_zooms()[::-1]
        axes = [
            (np.arange(n) - (n - 1) / 2) * d for n, d in zip(values.shape, spacing, strict=True)
        ]
        return values, np.meshgrid(axes[0], -axes[1], axes[2], indexing="ij"), result.err

    return run


def assert_water_disc(values, grid, x=6, y=-4, radius=34):
    distance = np.hypot(grid[2] - x, grid[1] - y)
    inside = distance < radius - 5
    for part in (distance < 10, grid[2] < x - 10, grid[2] > x + 10, grid[1] > y + 10):
        assert values[inside & part].mean() == pytest.approx(0, abs=10)
    air = (distance > radius + 4) & (np.hypot(grid[2], grid[1]) < radius + 9)
    assert values[air].mean() == pytest.approx(-1000, abs=10)


@pytest.mark.parametrize(
    ("angles", "degrees", "fan", "extra"),
    [
        ("0:180", np.arange(60) * 3, {}, []),
        ("-90..90", np.arange(-90, 91, 2), {}, ["--pixel-mm", 0.7, "window=hann"]),
        ("33:-327", 33 - np.arange(45) * 8, {}, ["--size", "61x75", "window=shepp_logan"]),
        ("0:360", np.arange(40) * 9, FAN, ["--size", 48]),
        ("250:50", 250 - np.arange(100) * 2, FAN, []),
    ],
)
def test_water_is_0_and_air_is_minus_1000_hu(run_infer, angles, degrees, fan, extra):
    tifffile.imwrite("scan.tif", np.float32(project_balls(DISC, degrees, fan=fan)[:, 0]))
    geometry = format_flags(
        fan | {"angles": angles, "detector_mm": 1.8, "water_per_mm": WATER_PER_MM}
    )
    assert_water_disc(*run_infer("scan.tif", *geometry, *extra)[:2])


@pytest.mark.parametrize("fan", [{}, FAN])
@pytest.mark.parametrize("direction", [1, -1])
def test_preserves_image_orientation(run_infer, fan, direction):
    degrees = 20 + direction * np.arange(90) * 4
    values, (_, y, x), _ = run_infer(
        save_npz(project_balls(LETTER, degrees, fan=fan), degrees, **fan)
    )
    truth = sum(value * (np.hypot(x - a, y - b) < r) for a, b, _, r, value in LETTER)
    assert np.corrcoef(values.ravel(), truth.ravel())[0, 1] > 0.95


@pytest.mark.parametrize("method", ["fbp", "cg"])
def test_invariant_to_unsorted_and_repeated_angles(run_infer, method):
    degrees = np.arange(30) * 12.0
    shuffled = np.random.default_rng(0).permutation([*degrees, 24, 24, 96, 360])
    expected, actual = (
        run_infer(
            save_npz(project_balls(LETTER, scan_degrees, fan=FAN), scan_degrees, **FAN),
            method=method,
        )[0]
        for scan_degrees in (degrees, shuffled)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(("fan", "arc"), [({}, 180), ({}, 360), (FAN, 360), (FAN, 200)])
@pytest.mark.parametrize("shift", [2.5, -2.5])
def test_estimates_and_reports_off_centre_axis(run_infer, fan, arc, shift):
    degrees = np.arange(40) * arc / 40
    clean = project_balls(DISC + LETTER, degrees, shift=shift, fan=fan)
    noisy = np.log(1e4 / np.random.default_rng(0).poisson(1e4 * np.exp(-clean)))
    values, _, notes = run_infer(save_npz(noisy, degrees, **fan))
    assert float(re.search(r"found at bin ([\d.]+)", notes)[1]) == pytest.approx(
        37 + shift, abs=0.25
    )
    expected = run_infer(save_npz(noisy, degrees, offset_mm=-1.8 * shift, **fan))[0]
    assert (
        np.abs(values - expected).mean()
        < 0.1 * np.abs(run_infer("scan.npz", "--centre", "middle")[0] - expected).mean()
    )


@pytest.mark.parametrize("beam", ["fan", "parallel"])
def test_axis_estimate_of_simulated_and_cropped_scans(ddl, run_infer, ct_directory, beam):
    settings = f"size=64 views=30 photons=1e4 beam={beam}".split()
    ddl("simulate", "ct_few_view", ct_directory / "adams.nii.gz", "-o", "scan.npz", *settings)
    np.testing.assert_array_equal(
        run_infer("scan.npz")[0], run_infer("scan.npz", "--centre", "middle")[0]
    )
    keys = dict(np.load("scan.npz"))
    np.savez("cropped.npz", **keys | {"sinogram": keys["sinogram"][..., :-5]})
    estimated_bin = re.search(r"found at bin ([\d.]+)", run_infer("cropped.npz")[2])[1]
    assert float(estimated_bin) == pytest.approx((keys["sinogram"].shape[-1] - 1) / 2, abs=0.25)


def test_limited_angle_reports_unknown_axis_and_accepts_centre_flag(run_infer):
    degrees = np.arange(45) * 2
    centred = run_infer(save_npz(project_balls(LETTER, degrees), degrees))
    assert "cannot be told from these views, and is taken at the middle, bin 37" in centred[2]
    shifted = run_infer(save_npz(project_balls(LETTER, degrees, shift=2), degrees), "--center", 39)
    assert np.abs(shifted[0] - centred[0]).mean() < 1e-4


@pytest.mark.parametrize(("fan", "shift"), [({}, 14.3), (FAN, -13.6)])
def test_displaced_detector_requires_full_turn(ddl, run_infer, fan, shift):
    geometry = format_flags(fan | {"detector_mm": 1.8, "water_per_mm": WATER_PER_MM})
    data = project_balls(DISC, np.arange(120) * 3, bins=49, shift=shift, fan=fan)[:, 0]
    np.save("full.npy", data)
    values, grid, _ = run_infer("full.npy", "--angles", "0:360", *geometry)
    assert grid[2].max() > 43
    assert_water_disc(values, grid)
    np.save("short.npy", data[:70])
    short = ("short.npy", "--angles", "0:210", "--centre", 24 + shift, *geometry)
    assert "needs a full turn" in ddl("infer", "tv", *short, "-o", "no.npy").err


def test_padding_is_not_projected(ddl, create_body_phantom, write_nifti, tmp_path):
    hu = 2000 * create_body_phantom()[0].numpy() - 1000
    padded = hu.copy()
    padded[:, :2], padded[:, -2:] = -2000, -3024
    for name, values in (("plain", hu), ("padded", padded)):
        image = write_nifti(tmp_path / f"{name}.nii", values)
        ddl("simulate", "ct_few_view", image, "-o", f"{name}.npz", "size=32", "photons=null")
    np.testing.assert_array_equal(*(np.load(f"{n}.npz")["sinogram"] for n in ("plain", "padded")))


@pytest.mark.parametrize("input_variant", ["npz", "tiff", "upper rows"])
def test_cone_preserves_ball_position(run_infer, input_variant):
    degrees, rows = np.arange(60) * 6, (np.arange(29) - 14) * 2.4 + 3
    balls = [(6, -4, 9, 12, WATER_PER_MM), (-18, 10, -2, 8, WATER_PER_MM)]
    data = project_balls(balls, degrees, 55, shift=1.5, heights=rows, fan=FAN)
    keys = FAN | {
        "detector_mm": 1.8,
        "row_mm": 2.4,
        "row_offset_mm": 3,
        "water_per_mm": WATER_PER_MM,
    }
    if input_variant == "npz":
        values, grid, _ = run_infer(save_npz(data, degrees, slices=31, slice_mm=2, size=45, **keys))
        assert values.shape == (31, 45, 45)
    else:
        tifffile.imwrite("scan.tif", np.float32(data))
        row_flags = ["--rows", "8:"] if input_variant == "upper rows" else []
        values, grid, _ = run_infer(
            "scan.tif", "--angles", "0:360", *format_flags(keys), *row_flags
        )
    distance = np.linalg.norm(np.stack(grid, -1) - (9, -4, 6), axis=-1)
    assert values[distance < 8].mean() == pytest.approx(0, abs=10)
    mass = (values + 1000) * (distance < 16)
    assert [np.average(axis, weights=mass) for axis in grid] == pytest.approx([9, -4, 6], abs=0.2)


@pytest.mark.parametrize("method", ["sart_tv", "tv"])
@pytest.mark.parametrize(
    ("bins", "zoom", "max_error_hu"), [(75, ["--size", "21x16"], 40), (43, ["--size", 30], 150)]
)
def test_material_outside_grid_or_detector_does_not_bias_image(
    run_infer, method, bins, zoom, max_error_hu
):
    degrees = np.arange(60) * 6
    data = project_balls([(1, 0, 0, 34, WATER_PER_MM)], degrees, bins, fan=FAN)
    scan = save_npz(data, degrees, water_per_mm=WATER_PER_MM, pixel_mm=1.2, **FAN)
    values, _, notes = run_infer(scan, *zoom, "--pixel-mm", 1.2, method=method)
    assert np.abs(values).max() < max_error_hu
    assert "solved and cropped" in notes


@pytest.mark.parametrize("slices", [[], ["--slices", 4]])
def test_material_outside_cone_does_not_bias_end_slices(run_infer, slices):
    degrees = np.arange(40) * 9
    data = project_balls(
        [(0, 0, 0, 34, WATER_PER_MM)], degrees, 45, 3, heights=np.arange(-6, 7) * 3, fan=FAN
    )
    keys = FAN | {
        "detector_mm": 3,
        "row_mm": 3,
        "water_per_mm": WATER_PER_MM,
        "size": 41,
        "pixel_mm": 2,
    }
    values, (_, y, x), _ = run_infer(save_npz(data, degrees, **keys), *slices, method="sart_tv")
    assert len(values) == (4 if slices else 13)
    for plane in values:
        assert plane[np.hypot(x, y)[0] < 26].mean() == pytest.approx(0, abs=10)


DEGREES = np.arange(48) * 3.75
STACK = project_balls(DISC + LETTER, DEGREES, shift=2.3, heights=(-1.8, 0, 1.8, 3.6, 5.4))
DARK = np.random.default_rng(1).uniform(90, 110, STACK.shape[1:]).round()
FLAT = DARK + np.random.default_rng(2).uniform(4e4, 6e4, STACK.shape[1:]).round()
COUNTS = (DARK + (FLAT - DARK) * np.exp(-STACK)).round().astype(np.uint16)
PITCH = ["--detector-mm", 1.8]


def write_data_exchange(order=(0, 1, 2), theta=DEGREES, unit="deg", data=COUNTS, flat=FLAT):
    with h5py.File("scan.h5", "w") as file:
        frames = {"data": data, "data_white": [flat - 9, flat + 9], "data_dark": [DARK]}
        for name, values in frames.items():
            stored = file.create_dataset(f"exchange/{name}", data=np.transpose(values, order))
            if order != (0, 1, 2):
                names = [name.replace("data", "theta"), "y", "x"]
                stored.attrs["axes"] = np.bytes_(":".join(names[axis] for axis in order))
        if theta is not None:
            file["exchange/theta"] = theta
        if theta is not None and unit:
            file["exchange/theta"].attrs["units"] = unit
        file["measurement/instrument/detector/actual_pixel_size_x"] = [1800.0]
        file["measurement/instrument/detector/actual_pixel_size_x"].attrs["units"] = "microns"
    return ["scan.h5"]


def write_exchange_with_view_axis(name):
    with h5py.File(*write_data_exchange(), "r+") as file:
        file.move("exchange/theta", f"exchange/{name}")
        file["exchange/data"].attrs["axes"] = f"{name}:y:x"
        file["exchange/data_white"].attrs["axes"] = f"{name}_white:y:x"
    return ["scan.h5"]


def write_exchange_with_unwritten_arrays():
    with h5py.File(*write_data_exchange(data=COUNTS - DARK, flat=FLAT - DARK), "r+") as file:
        for name in ("exchange/data_dark", "exchange/theta"):
            shape = file.pop(name).shape
            file.create_dataset(name, shape, "f4")
    return ["scan.h5"]


def write_matlab_v73(name, arrays):
    """Write a MATLAB 7.3 file: a text header, reversed axes, and text as uint16."""
    with h5py.File(name, "w", userblock_size=512) as file:
        for key, value in arrays.items():
            is_text = isinstance(value, str)
            values = np.uint16(list(map(ord, value))) if is_text else np.float64(value)
            file[key] = np.atleast_2d(values).T
            file[key].attrs["MATLAB_class"] = np.bytes_("char" if is_text else "double")
    with open(name, "r+b") as file:  # noqa: PTH123
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return name


def write_image_directory():
    Path("scan ü/dark").mkdir(parents=True)
    for index, view in enumerate(COUNTS):
        tifffile.imwrite(f"scan ü/p{index}.tif", view)
    tifffile.imwrite("scan ü/flat_1.tif", np.uint16(FLAT))
    tifffile.imwrite("scan ü/dark/1.tif", np.uint16(DARK))
    Path("scan ü/angles.csv").write_text(
        "\ufeffangle\r\n" + "\r\n".join(map(str, DEGREES)), "utf-8"
    )
    return ["scan ü", "--angles", "scan ü/angles.csv", *PITCH]


def write_zipped_directory():
    arguments = write_image_directory()
    with zipfile.ZipFile("scan.zip", "w") as archive:
        for file in Path("scan ü").rglob("*.*"):
            archive.write(file)
    return ["scan.zip", *arguments[1:]]


def write_sinogram_pages():
    tifffile.imwrite("s.tif", COUNTS.transpose(1, 0, 2), imagej=True)
    tifffile.imwrite("i0.tif", np.uint16([FLAT] * 2))
    np.save("d.npy", DARK)
    references = ["--flats", "i0.tif", "--darks", "d.npy"]
    return ["s.tif", "--angles", "0:180", "--axes", "row,view,bin", *references, *PITCH]


def write_transmission_npy():
    np.save("t.npy", np.asfortranarray(np.exp(-STACK).astype(">f4")))
    np.save("a.npy", np.radians(DEGREES))
    return ["t.npy", "--angles", "a.npy", "--flats", 1, *PITCH]


def write_matlab_workspace():
    images = {"proj": COUNTS.transpose(1, 2, 0), "I0": FLAT, "off": DARK, "theta": DEGREES}
    scipy.io.savemat(
        "w.mat", {"scan": images, "remark": "text", "cell": np.array([1, "a"], object)}
    )
    return ["w.mat", "--key", "scan.proj", "--flats", "scan.I0", "--darks", "scan.off", *PITCH]


def write_matlab_with_npz_keys():
    keys = {"sinogram": STACK.transpose(1, 0, 2), "angles_deg": DEGREES, "detector_mm": 1.8}
    return [write_matlab_v73("k.mat", keys | {"phantom": np.ones((9, 9))})]


def write_incomplete_npz():
    keys = {"sinogram": STACK.transpose(1, 0, 2), "angles_deg": np.radians(DEGREES)}
    np.savez_compressed("c.npz", **keys, detector_mm=7, remark=np.array([None]))
    return ["c.npz", "--radians", *PITCH]


SCAN_WRITERS = {
    "data exchange": write_data_exchange,
    "sinogram order": lambda: write_data_exchange((1, 0, 2), np.radians(DEGREES), "radians"),
    "radians without a unit": lambda: write_data_exchange(theta=np.radians(DEGREES), unit=None),
    "views along z": lambda: write_exchange_with_view_axis("z"),
    "views along omega": lambda: write_exchange_with_view_axis("omega"),
    "unwritten darks and theta": write_exchange_with_unwritten_arrays,
    "no theta": lambda: write_data_exchange(theta=None),
    "processed": lambda: [*write_data_exchange(data=STACK), "--flats", "none"],
} | {
    write.__name__: write
    for write in (
        write_image_directory,
        write_zipped_directory,
        write_sinogram_pages,
        write_transmission_npy,
        write_matlab_workspace,
        write_matlab_with_npz_keys,
        write_incomplete_npz,
    )
}


@pytest.mark.parametrize("name", SCAN_WRITERS)
def test_file_format_matches_npz_reconstruction(run_infer, name, monkeypatch):
    clean, grid, _ = run_infer(save_npz(STACK, DEGREES, size=75, pixel_mm=1.8))
    monkeypatch.setattr("ddl_torch.io.ct.projections._RAY_CHUNK_SIZE", 2 * STACK[:, 0].size)
    values, actual_grid, _ = run_infer(*SCAN_WRITERS[name]())
    np.testing.assert_allclose(values, clean, atol=5e-5)
    np.testing.assert_allclose(actual_grid, grid, atol=1e-4)


def test_reads_heltomo_matlab_v73_volume_as_cone(run_infer):
    degrees = np.arange(40) * 9
    data = project_balls(LETTER, degrees, 47, heights=(np.arange(9) - 4) * 1.8, fan=FAN)
    parameters = {"distanceSourceOrigin": 30, "distanceSourceDetector": 45, "distanceUnit": "cm"}
    parameters |= {"effectivePixelSizePost": 0.12, "angles": degrees}
    struct = {f"CtData/parameters/{name}": value for name, value in parameters.items()}
    values = run_infer(
        write_matlab_v73("h.mat", struct | {"CtData/sinogram": data.transpose(2, 0, 1)})
    )[0]
    clean = run_infer(save_npz(data, degrees, row_mm=1.8, size=47, pixel_mm=1.2, **FAN))[0]
    np.testing.assert_allclose(values, clean, atol=1e-6)


def test_source_distances_select_fan_for_slices_and_cone_for_projections(ddl):
    np.save("scan.npy", STACK)
    projections = (
        "scan.npy",
        "--angles",
        "0:180",
        "--axes",
        "view,row,bin",
        *PITCH,
        *format_flags(FAN),
    )
    assert "  fan beam" in ddl("inspect", save_npz(STACK, DEGREES), *format_flags(FAN)).out
    assert "  cone beam" in ddl("inspect", *projections).out
    assert "  fan beam" in ddl("inspect", *projections, "--beam", "fan").out


def test_rows_flag_selects_slices_and_sets_spacing(run_infer):
    all_slices, _, _ = run_infer(*write_data_exchange(), "--centre", 39.3)
    selected_slices, (z, _, _), _ = run_infer("scan.h5", "--centre", 39.3, "--rows", "1::2")
    np.testing.assert_allclose(selected_slices, all_slices[1::2], atol=1e-6)
    assert np.ptp(z) == pytest.approx(3.6)
    np.testing.assert_allclose(
        run_infer("scan.h5", "--centre", 39.3, "--rows", -1)[0], all_slices[-1:], atol=1e-6
    )


def test_interpolates_dead_pixels_and_clamps_zero_counts(run_infer):
    clean = run_infer(*write_data_exchange())[0]
    counts, flat = COUNTS.copy(), FLAT.copy()
    counts[:, 0, 30], flat[0, 30] = 0, DARK[0, 30]
    counts[7, 1, 40:42] = 0
    values, _, notes = run_infer(*write_data_exchange(data=counts, flat=flat), "--centre", 39.3)
    assert np.abs(values[0] - clean[0]).max() < 0.2 * WATER_PER_MM
    assert "neighbours: 1\n" in notes
    assert "finite: 2\n" in notes


def test_inspect_reports_detected_and_assumed_geometry(ddl):
    text = ddl("inspect", *write_image_directory()[:3]).out
    for expected_text in (
        "5 slices, 48 views, 75 bins",
        "taken as view,row,bin",
        "by 1 flat and 1 dark",
        "parallel beam",
        "taken to be 1 mm wide",
        "found at bin 39.3",
        "5 x 75 x 75 voxels",
    ):
        assert expected_text in text
    assert "subject" in ddl("inspect", "scan ü/p3.tif").out


@pytest.mark.parametrize("has_references", [True, False])
def test_inspect_recognises_a_directory_of_projections(ddl, has_references):
    directory = Path(write_image_directory()[0])
    for name in [] if has_references else ["flat_1.tif", "dark/1.tif"]:
        (directory / name).unlink()
    text = ddl("inspect", directory).out
    assert "views: 48" + ", flats: 1, darks: 1" * has_references + "\n" in text
    assert "add --angles" in text
    assert "subjects" not in text


def test_inspect_does_not_group_unrelated_numbered_images(ddl, create_body_phantom):
    Path("images").mkdir()
    for index in range(12):
        tifffile.imwrite(
            f"images/p{index}.tif", np.roll(create_body_phantom(seed=index)[0, 0], 7 * index, 0)
        )
    assert "scans: 12" in ddl("inspect", "images").out


def test_inspect_marks_warnings_and_shows_the_outer_axis(ddl):
    lost = STACK.copy()
    lost[7] = 0
    assert "  warning: infer masks faulty rays; in 5 of 5 rows: 1 lost view" in (
        ddl("inspect", save_npz(lost, DEGREES)).out
    )
    truncated = ddl("inspect", save_npz(STACK[..., 23:], DEGREES), "--centre", "middle").out
    assert "  warning: the object is wider" in truncated
    values = np.random.default_rng(0).random((9, 8, 5, 3), np.float32)
    nibabel.save(nibabel.Nifti1Image(values, np.eye(4)), "echoes.nii")
    text = ddl("inspect", "echoes.nii").out
    assert "5 x 8 x 9 voxels" in text
    assert "3 volumes" in text


def test_lost_view_does_not_trigger_axis_order_error(run_infer):
    sinogram = project_balls([(6, -4, 0, 20, WATER_PER_MM)], DEGREES)[:, 0]
    sinogram[20] = 11
    np.save("scan.npy", sinogram)
    assert "1 lost view" in run_infer("scan.npy", "--angles", "0:180")[2]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, (False, False, False)),
        ({"detector_mm": 1.8}, (True, False, False)),
        ({"detector_mm": 1.8, "directions": np.eye(3)}, (True, True, False)),
        ({"detector_mm": 1.8, "directions": np.eye(3), "centre_mm": [1, 2, 3]}, (True, True, True)),
    ],
)
def test_header_marks_only_stated_geometry_as_known(tmp_path, keys, expected):
    np.savez(tmp_path / "scan.npz", sinogram=STACK[:, 0], angles_deg=DEGREES, **keys)
    options = SinogramOptions(centre="middle")
    header = GeometryEstimate(read_projections(tmp_path / "scan.npz", options), options).header
    assert (header.spacing_known, header.orientation_known, header.position_known) == expected


@pytest.mark.parametrize("name", ["angles.npy", "darks.npy", "flats/1.tif"])
def test_rejects_an_output_that_is_read_for_the_scan(ddl, name):
    Path("flats").mkdir()
    tifffile.imwrite("flats/1.tif", np.uint16(FLAT))
    tifffile.imwrite("scan.tif", COUNTS)
    np.save("angles.npy", DEGREES)
    np.save("darks.npy", DARK)
    content = Path(name).read_bytes()
    options = ("--angles", "angles.npy", "--flats", "flats", "--darks", "darks.npy")
    assert ddl("infer", "fbp", "scan.tif", *options, "-o", name).status == 2
    assert Path(name).read_bytes() == content
    assert ddl("infer", "fbp", "scan.tif", *options, "-o", "image.npy").status == 0


@pytest.fixture(scope="module")
def invalid_scan_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("faulty")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for name, changes in {
            "radians.h5": {"theta": np.radians(DEGREES)},
            "degrees.h5": {"unit": "rad"},
            "short.h5": {"theta": DEGREES[1:]},
            "logged.h5": {"data": STACK},
            "unlit.h5": {"flat": 0 * FLAT},
            "nan.h5": {"data": np.where(np.arange(5)[:, None] == 4, np.nan, COUNTS)},
            "good.h5": {},
        }.items():
            Path(*write_data_exchange(**changes)).rename(name)
        Path("cut.h5").write_bytes(Path("good.h5").read_bytes()[:9000])
        Path("text.mat").write_text("no MATLAB file")
        for name, shape in (("huge.h5", (10**5,) * 3), ("hollow.h5", (9000,) * 3)):
            with h5py.File(name, "w") as file:
                file.create_dataset("exchange/data", shape, "f4", chunks=(1, 1, 64))
        with zipfile.ZipFile(save_npz(STACK, DEGREES, "huge.npz"), "a") as archive:
            header = {"descr": "<f4", "fortran_order": False, "shape": (9000,) * 3}
            with archive.open("more.npy", "w") as file:
                np.lib.format.write_array_header_1_0(file, header)
        scipy.io.savemat("two.mat", {"a": STACK[:, 0], "b": STACK[:, 1]})
        scipy.io.savemat("radon.mat", {"R": STACK[:, 0].T})
        scipy.io.savemat("kspace.mat", {"k": 1j * STACK})
        tifffile.imwrite("counts.tif", COUNTS)
        tifffile.imwrite("cut_counts.tif", COUNTS[..., 30:])
        tifffile.imwrite("few_slices.tif", STACK.transpose(1, 0, 2))
        tifffile.imwrite(
            "slices.tif", project_balls(DISC, DEGREES, heights=range(25)).swapaxes(0, 1)
        )
        np.save("stack.npy", STACK)
        tube = [(0, 0, 0, 90, 0.03), (0, 0, 0, 80, -0.03), *LETTER]
        np.save("tube.npy", np.uint16(3e4 * np.exp(-project_balls(tube, DEGREES)[:, 0])))
        np.save("flat.npy", FLAT[:, 1:])
        write_image_directory()
        tifffile.imwrite("scan ü/preview.tif", COUNTS[0])
        Path("scan ü").rename("mixed")
    return directory


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("radians.h5", "looks like radians"),
        ("degrees.h5", "looks like degrees"),
        ("short.h5", "lists 47 angles but the sinogram has 48 views"),
        ("logged.h5", "--flats none"),
        ("unlit.h5", "no brighter than the darks"),
        ("nan.h5", "NaN"),
        ("cut.h5", "cannot be read"),
        ("text.mat", "cannot be read"),
        ("huge.h5", "above the limit"),
        ("hollow.h5", "claims shape"),
        ("huge.npz", "claims shape"),
        ("two.mat", "choose one with --key"),
        ("two.mat --key c", "it holds a (48, 75); b (48, 75)"),
        ("two.mat --key a", "records no angles"),
        ("radon.mat --angles 0:180", "--axes, perhaps bin,view"),
        ("few_slices.tif --angles 0:180", "--axes, perhaps row,view,bin"),
        ("slices.tif --angles 0:180", "--axes, perhaps row,view,bin"),
        ("kspace.mat", "not MRI k-space"),
        ("counts.tif", "--angles 0:180"),
        ("counts.tif --angles 0:180", "like raw counts"),
        ("cut_counts.tif --angles 0:180", "like raw counts"),
        ("tube.npy --angles 0:180", "like raw counts"),
        ("counts.tif --angles 0:3.14 --flats 5e4", "add --radians"),
        ("counts.tif --angles 0-180", "neither a file nor a range"),
        ("counts.tif --angles 0:0 --flats 5e4", "one angle"),
        ("counts.tif --angles 0:180 --darks 100", "needs --flats"),
        ("counts.tif --angles 0:180 --flats 5e4 --water-per-mm 0.02", "give --detector-mm"),
        ("mixed --angles 0:180", "several series (p#.tif; preview.tif)"),
        ("stack.npy --angles 0:180", "name its order with --axes"),
        ("stack.npy --angles 0:180 --axes view,bin", "names 2 axes"),
        ("stack.npy --angles 0:180 --axes y,x,coil", "not understood"),
        ("good.h5 --beam cone", "no fan geometry"),
        ("good.h5 --beam helix", "parallel, fan or cone"),
        ("good.h5 --source-to-axis-mm 300", "half a fan"),
        ("good.h5 --centre 80", "outside the detector"),
        ("good.h5 --centre left", "auto or middle"),
        ("good.h5 --rows 7:", "rows 0 to 4"),
        ("good.h5 --rows 1-3", "START:STOP"),
        ("good.h5 --size 0", "positive whole number"),
        ("good.h5 --size 100000", "above the limit"),
        ("good.h5 --detector-mm 1e-300", "in millimetres"),
        ("good.h5 --pixel-mm nan", "positive number"),
        ("good.h5 --slices 3", "--rows chooses"),
        (
            "good.h5 --source-to-axis-mm 300 --source-to-detector-mm 450 --slices 1e9",
            "solved whole",
        ),
    ],
)
def test_invalid_input_prints_one_line_error_and_writes_no_output(
    ddl, invalid_scan_directory, command, cause
):
    name, *options = command.split()
    result = ddl("infer", "fbp", invalid_scan_directory / name, *options, "-o", "new/out.nii.gz")
    assert (result.status, result.err.count("\n")) == (2, 1), result.err
    assert name in result.err
    assert cause in result.err
    assert not list(Path().iterdir())


def test_rejects_mismatched_flats_and_overwriting_flats(ddl, invalid_scan_directory):
    scan = ("infer", "fbp", invalid_scan_directory / "counts.tif", "--angles", "0:180", "--flats")
    assert (
        "5 rows of 75 bins" in ddl(*scan, invalid_scan_directory / "flat.npy", "-o", "out.npy").err
    )
    np.save("flat.npy", FLAT)
    assert "is the input" in ddl(*scan, "flat.npy", "-o", "flat.npy").err


def test_estimated_axis_minimises_negative_mass_of_tooth_scan(run_infer, real_data):
    def measure_negative_mass(*options):
        values, _, notes = run_infer(real_data / "sinograms/tooth.h5", "--rows", 0, *options)
        return -values[:, 160:480, 160:480].clip(max=0).sum(), notes

    # A wrong axis draws arcs of both signs, and nothing attenuates less than air.
    mass, notes = measure_negative_mass()
    estimated_bin = float(re.search(r"found at bin ([\d.]+)", notes)[1])
    assert all(
        mass < measure_negative_mass("--centre", estimated_bin + shift)[0] for shift in (-1, 1)
    )


def test_htc2022_reconstruction_matches_reference_orientation(real_data):
    # A rotated or mirrored image scores 0.32 at most.
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/examples/htc2022.py"))
    assert script["compute_matthews_correlation"](real_data / "sinograms", "fbp") > 0.45


@pytest.mark.parametrize("name", ["tb_subsample_90", "tc_subsample", "td_subsample"])
def test_htc2022_disc_diameter_is_70_mm(run_infer, real_data, name):
    path = real_data / f"sinograms/htc2022_{name}.mat"
    values, (_, y, x), _ = run_infer(path)
    angle = np.radians(
        scipy.io.loadmat(path, simplify_cells=True)["CtDataLimited"]["parameters"]["angles"].mean()
    )
    across, along = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    is_material = (values > 0.5 * np.quantile(values, 0.9)) & (np.abs(along) < 3)
    assert np.ptp(np.quantile(across[is_material], [0.001, 0.999])) == pytest.approx(70, abs=1)
