from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, ImageCms

from ddl_torch.errors import InputError
from ddl_torch.inference.infer import infer
from ddl_torch.inference.simulate import simulate
from ddl_torch.tasks import Deblur, Denoise, Inpaint, SuperResolution

RGBA = np.random.default_rng(0).integers(40, 200, (21, 17, 4), np.uint8)
RGB = RGBA[..., :3]
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
TASK_OPTIONS = [{"scale": 2}, {"task": "denoise"}, {"noise": 9}, {"blur": 1}, {"mask": "mask.npy"}]


@pytest.fixture(autouse=True)
def _create_mask_in_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("mask.npy", RGBA[..., 3] > 150)


def read_pixels(path, mode=None):
    with Image.open(path) as image:
        return np.asarray(image.convert(mode or image.mode))


@pytest.mark.parametrize("output", ["out.png", "out.tif"])
@pytest.mark.parametrize(
    ("name", "mode", "expected_mode"),
    [
        ("a.png", "RGB", "RGB"),
        ("a.png", "RGBA", "RGBA"),
        ("a.tif", "RGBA", "RGBA"),
        ("a.png", "LA", "LA"),
        ("a.tif", "LA", "LA"),
        ("a.png", "P", "RGBA"),
        ("a.jpg", "CMYK", "RGB"),
    ],
)
def test_identity_method_preserves_pixels(spy, name, mode, expected_mode, output):
    Image.fromarray(RGBA).convert(mode).save(name)
    notes = "".join(infer(spy(), name, output, task="denoise"))
    np.testing.assert_array_equal(
        read_pixels(output), read_pixels(name, expected_mode), strict=True
    )
    assert "luma" not in notes
    assert "dropped" not in notes


def test_greyscale_output_format_gets_luma_and_notes(spy):
    Image.fromarray(RGBA).save("a.png")
    notes = infer(spy(), "a.png", "out.npy", task="denoise")
    np.testing.assert_allclose(np.load("out.npy"), read_pixels("a.png", "L"), atol=0.51)
    assert {"colour is turned to BT.601 luma", "transparency is dropped"} <= set(notes)


def test_method_input_matches_pillow_ycbcr_without_alpha(spy):
    Image.fromarray(RGBA).save("a.png")
    infer(method := spy(), "a.png", "out.png", task="denoise")
    planes = np.dstack([255 * measurement.data[0, 0].cpu() for measurement in method.measurements])
    np.testing.assert_allclose(planes, Image.fromarray(RGB).convert("YCbCr"), atol=1.1)


def test_upscaling_matches_pillow_bicubic_per_channel(spy):
    Image.fromarray(RGBA).save("a.png")
    infer(spy(), "a.png", "out.png", scale=3)
    large = [band.resize((51, 63), Image.BICUBIC) for band in Image.fromarray(RGBA).split()]
    assert np.abs(read_pixels("out.png") - np.dstack(large).astype(int))[6:-6, 6:-6].max() <= 1


def test_transparent_pixels_do_not_darken_edges(spy):
    rgba = np.zeros((21, 17, 4), np.uint8)
    rgba[5:14, 4:11] = (250, 200, 30, 255)
    Image.fromarray(rgba).save("a.png")
    infer(spy(), "a.png", "large.png", scale=2.4)
    simulate(SuperResolution(), "a.png", "small.png")
    for result in map(read_pixels, ("large.png", "small.png")):
        assert (result[result[..., 3] > 0, :3] == (250, 200, 30)).all()
        assert (result[0, 0, 3], result[..., 3].max()) == (0, 255)


@pytest.mark.parametrize("options", TASK_OPTIONS)
def test_infer_treats_grey_rgb_as_greyscale(spy, options):
    grey, methods = Image.fromarray(RGB[..., 0]), {"L": spy(torch.sqrt), "RGB": spy(torch.sqrt)}
    for mode, method in methods.items():
        grey.convert(mode).save("a.png")
        infer(method, "a.png", f"{mode}.png", **options)
    np.testing.assert_array_equal(read_pixels("RGB.png"), read_pixels("L.png", "RGB"), strict=True)
    assert torch.equal(*(method.measurements[-1].noise for method in methods.values()))


@pytest.mark.parametrize("task", [SuperResolution(), Denoise(), Deblur(), Inpaint(noise=0.1)])
def test_simulate_treats_grey_rgb_as_greyscale(task):
    for mode in ("L", "RGB"):
        Image.fromarray(RGB[..., 0]).convert(mode).save("a.png")
        mask = f"mask_{mode}.png" if task.name == "inpaint" else None
        simulate(task, "a.png", f"{mode}.png", mask=mask)
    np.testing.assert_array_equal(read_pixels("RGB.png"), read_pixels("L.png", "RGB"), strict=True)


@pytest.mark.parametrize("output", ["out.png", "out.npy"])
@pytest.mark.parametrize("noise", [None, 12.75])
def test_per_plane_noise_sigma_ignores_saturated_and_transparent_pixels(spy, noise, output):
    image = Image.new("RGBA", (143, 171), (150, 100, 120, 255))
    image.paste((150, 255, 120, 255), (0, 0, 143, 40))
    image.paste((150, 100, 120, 0), (0, 130, 143, 171))
    image.save("a.png")
    simulate(Denoise(noise=0.05), "a.png", "noisy.png")
    infer(method := spy(), "noisy.png", output, task="denoise", noise=noise)
    for measurement in method.measurements:
        actual_sigma = measurement.data[..., 40:130, :].std().item()
        assert measurement.noise.item() == pytest.approx(actual_sigma, rel=0.05)


def test_inpainting_preserves_known_colours_and_ignores_masked_values(spy):
    missing = np.load("mask.npy")
    for fill_value in (0, 255):
        Image.fromarray(np.where(missing[..., None], fill_value, RGBA)).save("a.png")
        infer(spy(torch.square), "a.png", f"{fill_value}.png", mask="mask.npy")
    np.testing.assert_array_equal(read_pixels("0.png"), read_pixels("255.png"))
    np.testing.assert_array_equal(read_pixels("0.png")[~missing], RGBA[~missing])


@pytest.mark.parametrize("output", ["out.png", "out.tif"])
@pytest.mark.parametrize(
    ("name", "mode", "expected_profile"),
    [("a.jpg", "RGB", SRGB), ("a.tif", "RGB", SRGB), ("a.jpg", "L", None)],
    ids=["jpeg", "tiff", "grey"],
)
def test_preserves_applicable_icc_profile_and_applies_exif_orientation(
    spy, name, mode, expected_profile, output
):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(RGB).convert(mode).save(name, icc_profile=SRGB, exif=exif)
    infer(spy(), name, output, task="denoise")
    with Image.open(output) as image:
        assert (image.size, image.getexif().get(0x0112, 1)) == ((21, 17), 1)
        assert image.info.get("icc_profile") == expected_profile


def test_16_bit_colour_stack_round_trips_exactly(spy):
    stack = np.random.default_rng(0).integers(1, 65536, (3, 21, 17, 4), np.uint16)
    tifffile.imwrite("a.tif", stack, photometric="rgb", extrasamples=["unassalpha"])
    infer(spy(), "a.tif", "out.tif", task="denoise")
    np.testing.assert_array_equal(tifffile.imread("out.tif"), stack, strict=True)


def test_png_preserves_16_bit_colour_and_rejects_floats(spy):
    rgb_16_bit = RGB * np.uint16(256) + RGB[::-1]
    tifffile.imwrite("a.tif", rgb_16_bit, photometric="rgb")
    infer(spy(), "a.tif", "out.png", task="denoise")
    np.testing.assert_array_equal(read_pixels("out.png"), RGB)  # Pillow takes the high bytes
    np.testing.assert_array_equal(imagecodecs.imread("out.png"), rgb_16_bit)
    tifffile.imwrite("a.tif", RGB / np.float32(255), photometric="rgb")
    with pytest.raises(InputError, match=r"float32; use \.tif"):
        infer(spy(), "a.tif", "float.png")


def test_stacks_directory_of_mixed_colour_modes(spy):
    Path("stack").mkdir()
    images = [Image.fromarray(RGBA).convert(mode) for mode in ("L", "RGB", "RGBA")]
    for index, image in enumerate(images):
        image.save(f"stack/{index}.png")
    infer(spy(), "stack", "out.tif", task="denoise")
    expected = [np.asarray(image.convert("RGBA")) for image in images]
    np.testing.assert_array_equal(tifffile.imread("out.tif"), expected)
