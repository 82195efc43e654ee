import nibabel
import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from ddl_torch.errors import InputError
from ddl_torch.io import read_scan

NOISE = np.random.default_rng(0).uniform(0, 255, (153, 201, 3))
COLOUR = ndimage.gaussian_filter(NOISE, (0.6, 0.6, 0)).astype(np.uint8)

CORRUPTIONS = {
    "truncated": lambda data, start: data[:start],
    "early_end": lambda data, start: data[:start] + b"\xff\xd9" + data[start + 2 :],
    "zeroed": lambda data, start: data[:start] + bytes(512) + data[start + 512 :],
}


def assert_rejects_corruption(path, corruption):
    list(read_scan(path).slices())
    data = path.read_bytes()
    path.write_bytes(CORRUPTIONS[corruption](data, len(data) // 2))
    with pytest.raises(InputError, match=rf"{path.name} cannot be read"):
        list(read_scan(path).slices())


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.png", {}),
        ("a.jpg", {}),
        ("a.jpg", {"optimize": True, "quality": 95}),
        ("a.jpg", {"progressive": True, "quality": 95}),
        ("a.jpg", {"restart_marker_rows": 1, "quality": 95}),
        ("a.tif", {"compression": "jpeg"}),
        ("a.tif", {"compression": "tiff_adobe_deflate"}),
    ],
)
def test_rejects_corrupt_raster_image(tmp_path, name, options, corruption):
    Image.fromarray(COLOUR).save(tmp_path / name, **options)
    assert_rejects_corruption(tmp_path / name, corruption)


@pytest.mark.parametrize(
    ("options", "corruption"),
    [
        ({"compression": "lzw"}, "zeroed"),
        ({"compression": "lzw"}, "truncated"),
        ({"imagej": True, "truncate": True}, "truncated"),
        ({"truncate": True}, "truncated"),
    ],
)
def test_rejects_corrupt_tiff_stack(tmp_path, options, corruption):
    tifffile.imwrite(tmp_path / "a.tif", COLOUR.T, photometric="minisblack", **options)
    assert_rejects_corruption(tmp_path / "a.tif", corruption)


def test_rejects_empty_tiff_strip(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", COLOUR, compression="zlib", rowsperstrip=80)
    with tifffile.TiffFile(tmp_path / "a.tif", mode="r+") as tiff:
        page = tiff.pages.first
        page.tags["StripByteCounts"].overwrite((page.databytecounts[0], 0))
    with pytest.raises(InputError, match="strip or tile of page 1"):
        list(read_scan(tmp_path / "a.tif").slices())


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_rejects_corrupt_compressed_nifti(tmp_path, corruption):
    nibabel.Nifti1Image(COLOUR, np.eye(4)).to_filename(tmp_path / "a.nii.gz")
    assert_rejects_corruption(tmp_path / "a.nii.gz", corruption)


@pytest.mark.parametrize("options", [{"optimize": True}, {"progressive": True}, {"subsampling": 0}])
def test_uniform_jpeg_with_surplus_bytes_is_read(tmp_path, options):
    values = np.zeros((1001, 803, 3), np.uint8)  # Optimised tables code this as zero bytes.
    values[-20:, :201] = COLOUR[:20]
    Image.fromarray(values).save(path := tmp_path / "a.jpg", **options)
    with Image.open(path) as image:
        expected = np.asarray(image)
    path.write_bytes(path.read_bytes()[:-2] + bytes(40) + b"\xff\xd9 trailer")
    np.testing.assert_array_equal(next(read_scan(path).in_colour().slices()), expected)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("options", [{"optimize": True, "quality": 100}, {"progressive": True}])
def test_distinguishes_black_jpeg_border_from_zeroed_sector(tmp_path, options, mode):
    values = np.pad(COLOUR[..., 0], ((250, 300), (350, 350)))
    Image.fromarray(values).convert(mode).save(path := tmp_path / "a.jpg", **options)
    assert bytes(256) in path.read_bytes()
    with Image.open(path) as image:
        np.testing.assert_array_equal(next(read_scan(path).in_colour().slices()), image)
    if "optimize" in options:
        assert_rejects_corruption(path, "zeroed")
