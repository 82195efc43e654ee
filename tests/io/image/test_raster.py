import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from ddl_torch.errors import InputError
from ddl_torch.io import create_blank_scan, find_scans, read_scan, write_scan

GREY = np.arange(35, dtype=np.uint8).reshape(5, 7) * 7


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_colour_reads_as_unrounded_luma_regardless_of_alpha(tmp_path, name, mode):
    source = "RGB" if (mode, name) == ("P", "a.tif") else "RGBA"  # TIFF's palettes have no alpha
    Image.new("RGBA", (7, 5), (255, 102, 0, 9)).convert(source).convert(mode).save(tmp_path / name)
    scan = read_scan(tmp_path / name)
    assert (scan.shape, scan.units) == ((1, 5, 7), "grey")
    np.testing.assert_allclose(next(scan.slices()), 0.299 * 255 + 0.587 * 102, rtol=1e-6)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize(
    ("mode", "expected"), [("L", GREY), ("LA", GREY), ("1", (GREY > 127) * 255)]
)
def test_grey_images_keep_values(tmp_path, name, mode, expected):
    Image.fromarray(GREY).convert(mode, dither=Image.Dither.NONE).save(tmp_path / name)
    np.testing.assert_array_equal(next(read_scan(tmp_path / name).slices()), expected)


@pytest.mark.parametrize(("name", "tolerance"), [("a.png", 0), ("a.tif", 0), ("a.jpg", 2)])
def test_exif_orientation_6_rotates_90_degrees_clockwise(tmp_path, name, tolerance):
    exif = Image.Exif()
    exif[0x0112] = 6
    quality = {"quality": 100} if tolerance else {}
    Image.fromarray(GREY).save(tmp_path / name, exif=exif, **quality)
    scan = read_scan(tmp_path / name)
    assert scan.shape == (1, 7, 5)
    np.testing.assert_allclose(next(scan.slices()), np.rot90(GREY, -1), atol=tolerance)


def test_image_directory_stacks_in_numeric_order(tmp_path):
    for number in (10, 2, 1):
        Image.new("L", (7, 5), number).save(tmp_path / f"p{number}.png")
    assert len(find_scans(tmp_path).scans) == 3
    assert [plane[0, 0] for plane in read_scan(tmp_path).slices()] == [1, 2, 10]
    Image.new("L", (5, 7)).save(tmp_path / "p3.png")
    with pytest.raises(InputError, match=r"p3\.png, 1 x 7 x 5"):
        read_scan(tmp_path)


@pytest.mark.parametrize("compression", [None, "tiff_lzw", "tiff_adobe_deflate"])
def test_tiff_pages_are_slices(tmp_path, volume, compression):
    values = np.abs(volume).astype(np.uint16)
    first, *rest = map(Image.fromarray, values)
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest, compression=compression)
    np.testing.assert_array_equal(list(read_scan(tmp_path / "a.tif").slices()), values)


@pytest.mark.parametrize("is_single_page", [False, True])
def test_reads_imagej_stack_spacing(tmp_path, volume, is_single_page):
    metadata = {"axes": "ZYX", "unit": "mm", "spacing": 3}
    options = {
        "imagej": True,
        "resolution": (4, 2),
        "metadata": metadata,
        "truncate": is_single_page,
    }
    tifffile.imwrite(tmp_path / "a.tif", volume, **options)
    scan = read_scan(tmp_path / "a.tif")
    assert scan.spacing_mm == (3, 0.5, 0.25)
    np.testing.assert_array_equal(list(scan.slices()), volume)


@pytest.mark.parametrize(("dtype", "max_value"), [(np.uint8, 255), (np.uint16, 65535)])
def test_png_keeps_its_source_depth_and_clips_overshoot(tmp_path, dtype, max_value):
    Image.fromarray(np.zeros((1, 3), dtype)).save(tmp_path / "a.png")
    result = np.array([[-3, 99.6, max_value + 3]])
    write_scan(tmp_path / "b.png", read_scan(tmp_path / "a.png"), [result], description="")
    with Image.open(tmp_path / "b.png") as image:
        np.testing.assert_array_equal(image, np.array([[0, 100, max_value]], dtype), strict=True)


@pytest.mark.parametrize("values", [GREY * 10.0 + 0.25, GREY - 100.0, GREY * 3.0, GREY > 99])
def test_small_values_fill_png_range_and_round_trip(tmp_path, values):
    header = create_blank_scan((1, 5, 7), (1, 1, 1))
    write_scan(tmp_path / "a.png", header, [values], description="")
    with Image.open(tmp_path / "a.png") as image:
        assert np.asarray(image).max() >= 32768
    tolerance = 0.02 if (values % 1).any() else 0  # Integers are exact.
    np.testing.assert_allclose(next(read_scan(tmp_path / "a.png").slices()), values, 0, tolerance)


@pytest.mark.parametrize("scale", [1e-7, 1e-3, 1, 1e4])
def test_scaled_png_round_trip(tmp_path, volume, scale):
    plane = volume[0] * float(scale)
    header = create_blank_scan((1, 5, 7), (1, 1, 1))
    (note,) = write_scan(tmp_path / "a.png", header, [plane], description="")
    assert "scaled" in note
    actual = next(read_scan(tmp_path / "a.png").slices())
    np.testing.assert_allclose(actual, plane, atol=np.ptp(plane) / 65535)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_colour_tiff_matches_pillow_orientation_and_keeps_depth(tmp_path, orientation):
    colour = np.dstack([GREY, GREY // 2, 255 - GREY])
    tags = [(0x0112, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "a.tif", colour * np.uint16(257), photometric="rgb", extratags=tags)
    image = Image.fromarray(colour)
    image.getexif()[0x0112] = orientation
    expected = np.asarray(ImageOps.exif_transpose(image)) * 257.0
    np.testing.assert_array_equal(
        next(read_scan(tmp_path / "a.tif").in_colour().slices()), expected
    )


@pytest.mark.parametrize("name", ["rgb.png", "rgba.png", "la.png", "rgb.ppm", "rgb.tif"])
def test_16_bit_colour_keeps_its_low_bytes(tmp_path, name):
    path = tmp_path / name
    values = np.random.default_rng(0).integers(65536, size=(5, 7, len(path.stem)), dtype=np.uint16)
    if path.suffix == ".tif":
        tifffile.imwrite(path, values, photometric="rgb", compression="lzw")
    elif path.suffix == ".ppm":
        path.write_bytes(b"P6\n7 5\n65535\n" + values.astype(">u2").tobytes())
    else:
        path.write_bytes(imagecodecs.png_encode(values))
    expected = values[..., [0, 0, 0, 1]] if path.stem == "la" else values
    np.testing.assert_array_equal(next(read_scan(path).in_colour().slices()), expected)


def test_premultiplied_alpha_is_divided_out(tmp_path):
    stored = np.full((5, 7, 4), (40, 20, 0, 51), np.uint8)
    stored[0] = 0
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="rgb", extrasamples=["assocalpha"])
    plane = next(read_scan(tmp_path / "a.tif").in_colour().slices())
    np.testing.assert_allclose(plane[:2, 0], [(0, 0, 0, 0), (200, 100, 0, 51)])
