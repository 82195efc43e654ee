from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage


@pytest.fixture
def colour_image(tmp_path, create_body_phantom):
    """Write a colour image and incompatible side files to the working directory's parent."""
    grey = ndimage.gaussian_filter(create_body_phantom((61, 53))[0, 0], 0.7)
    colour = (40 + grey[..., None] * (200, 150, 90)).astype(np.uint8)
    Image.fromarray(colour).save(tmp_path / "a.png")
    Image.fromarray(colour[..., 0] > 150).save(tmp_path / "mask.png")
    Image.new("L", (53, 61), 255).save(tmp_path / "white.png")
    Image.new("L", (5, 3)).save(tmp_path / "black.png")
    np.save(tmp_path / "stack.npy", np.ones((2, 3, 5)))
    np.save(tmp_path / "k.npy", np.ones((9, 7), complex))
    return colour


@pytest.mark.parametrize(
    ("simulation", "options"),
    [
        ("denoise", "--task denoise"),
        ("deblur blur=2 noise=0.002", "--blur 2"),
        ("inpaint --mask m.png", "--mask m.png"),
    ],
)
def test_infer_reduces_error_of_simulated_degradation(ddl, colour_image, simulation, options):
    task, *settings = simulation.split()
    assert ddl("simulate", task, "../a.png", "-o", "bad.png", *settings).status == 0
    assert ddl("infer", "tv", "bad.png", "-o", "good.png", *options.split()).status == 0
    degraded_error, restored_error = (
        np.array(Image.open(name), float) - colour_image for name in ("bad.png", "good.png")
    )
    assert np.linalg.norm(restored_error) < 0.7 * np.linalg.norm(degraded_error)


def test_tv_defaults_to_super_resolution(ddl, colour_image):
    ddl("infer", "tv", "../a.png", "-o", "out.png", "steps=2")
    assert np.array(Image.open("out.png")).shape == (122, 106, 3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("infer tv ../a.png --scale 2 --blur 1", "--scale asks for sr and --blur asks for deblur"),
        ("infer tv ../a.png --task denoise --mask m", "--task asks for denoise"),
        ("infer tv ../a.png --task denois", "did you mean denoise"),
        ("infer tv ../a.png --task deblur", "needs --blur"),
        ("infer tv ../a.png --task inpaint", "needs --mask"),
        ("infer tv ../a.png --scale 2 --noise 3", "sr takes no --noise"),
        ("infer tv ../a.png --noise nan", "--noise nan must be"),
        ("infer tv ../a.png --blur 0", "blur=0 must be"),
        ("infer tv ../a.png --blur psf.png", "psf.png does not exist"),
        ("infer tv ../a.png --blur ../black.png", "black.png: a point-spread function must"),
        ("infer tv ../a.png --blur ../stack.npy", "stack.npy has 2 slices"),
        ("infer tv ../a.png --mask ../black.png", "1 x 3 x 5 pixels, but the image 1 x 61 x 53"),
        ("infer tv ../a.png --mask ../white.png", "white.png marks every pixel"),
        ("infer tv ../a.png --mask ../mask.png -o ../mask.png", "is the input"),
        ("infer tv ../a.png --blur ../white.png -o ../white.png", "is the input"),
        ("infer tv ../k.npy --noise 3", "--noise is for images"),
        ("infer bicubic ../a.png --blur 1", "takes images to enlarge, not blurred images"),
        ("simulate denoise ../a.png noise=25", "fraction of the range"),
        ("simulate denoise ../a.png --mask m.png", "--mask is for inpaint"),
        ("simulate inpaint ../a.png", "needs --mask"),
        ("simulate inpaint ../a.png --mask ../a.png", "is the input"),
        ("simulate inpaint ../a.png --mask out.png", "lie in another output"),
        ("simulate inpaint ../a.png --mask m.jpg", "m.jpg has an unknown ending"),
        ("simulate inpaint ../a.png --mask new/m.png -o out.xyz", "out.xyz"),
    ],
)
def test_invalid_option_gives_single_line_error_and_no_output(ddl, colour_image, command, message):
    before = {path: path.read_bytes() for path in Path("..").glob("*.*")}
    result = ddl(*command.split(), *([] if " -o " in command else ["-o", "out.png"]))
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert message in result.err
    assert not list(Path().iterdir())
    assert before == {path: path.read_bytes() for path in Path("..").glob("*.*")}


def test_list_prints_all_for_method_supporting_every_family(ddl):
    assert ["tv", "classical", "all"] in [line.split()[:3] for line in ddl("list").out.splitlines()]
