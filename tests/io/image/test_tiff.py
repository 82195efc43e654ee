import numpy as np
import pytest
import tifffile
from PIL import Image

from ddl_torch.io import create_blank_scan, read_scan, write_scan


def read_values(path):
    return np.stack(list(read_scan(path).slices()))


def save_calibrated(path, stored, calibration, **options):
    description = "ImageJ=1.54f\n" + "".join(f"{k}={v}\n" for k, v in calibration.items())
    tifffile.imwrite(path, stored, description=description, metadata=None, **options)


def test_imagej_signed_image_has_its_declared_values(tmp_path, volume):
    stored = (volume[0].astype(int) + 32768).astype(np.uint16)
    save_calibrated(tmp_path / "a.tif", stored, {"cf": 0, "c0": -32768.0, "c1": 1.0})
    np.testing.assert_array_equal(read_values(tmp_path / "a.tif"), volume[:1])
    scan = read_scan(tmp_path / "a.tif")
    write_scan(tmp_path / "b.png", scan, scan.slices(), description="")
    np.testing.assert_array_equal(read_values(tmp_path / "b.png"), volume[:1])


def test_imagej_polynomial_applies_to_stored_8_bit_numbers(tmp_path):
    stored, calibration = np.arange(35, dtype=np.uint8).reshape(5, 7), {"c0": 3, "c1": -2, "c2": 9}
    save_calibrated(tmp_path / "a.tif", stored, {"cf": 1, **calibration}, photometric="miniswhite")
    x = stored.astype(float)
    np.testing.assert_array_equal(read_values(tmp_path / "a.tif")[0], 3 - 2 * x + 9 * x**2)
    assert read_scan(tmp_path / "a.tif").units is None


@pytest.mark.parametrize(("dtype", "bits"), [("u1", 4), ("u1", 8), ("u2", 12), ("u2", 16)])
def test_miniswhite_is_inverted_at_every_depth(tmp_path, dtype, bits):
    max_value = 2**bits - 1
    stored = np.linspace(0, max_value, 35).astype(dtype).reshape(5, 7)
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="miniswhite", bitspersample=bits)
    expected = (max_value - stored) * (17.0 if bits == 4 else 1)
    np.testing.assert_array_equal(read_values(tmp_path / "a.tif")[0], expected)


def test_fax_compression_matches_pillow(tmp_path, volume):
    Image.fromarray(volume[0] > 0).save(tmp_path / "a.tif", compression="group4")
    np.testing.assert_array_equal(read_values(tmp_path / "a.tif")[0], 255 * (volume[0] > 0))


def test_ome_spacing_is_read_in_its_units(tmp_path, volume):
    sizes = {"PhysicalSizeX": 6.5, "PhysicalSizeY": 250, "PhysicalSizeZ": 0.02}
    units = {"PhysicalSizeYUnit": "nm", "PhysicalSizeZUnit": "mm"}
    metadata = {"axes": "ZYX", **sizes, **units}
    tifffile.imwrite(tmp_path / "a.ome.tif", volume, photometric="minisblack", metadata=metadata)
    scan = read_scan(tmp_path / "a.ome.tif")
    assert scan.spacing_known
    assert scan.spacing_mm == pytest.approx((0.02, 250e-6, 6.5e-3))
    np.testing.assert_array_equal(list(scan.slices()), volume)


@pytest.mark.parametrize(
    ("axes", "options"),
    [
        ("TZYX", {"imagej": True}),
        ("TZCYX", {"imagej": True}),
        ("TZCYX", {"imagej": True, "truncate": True}),
        ("TYX", {"imagej": True}),
        ("ZTYX", {"ome": True}),
        ("TCZYX", {"ome": True}),
    ],
)
def test_hyperstack_maps_z_to_slices_and_other_axes_to_volumes(tmp_path, axes, options):
    shape = [{"T": 2, "Z": 3, "C": 2, "Y": 5, "X": 7}[axis] for axis in axes]
    values = np.random.default_rng(0).integers(9999, size=shape, dtype=np.uint16)
    metadata = {"axes": axes, "finterval" if "imagej" in options else "TimeIncrement": 2.5}
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, values, photometric="minisblack", metadata=metadata, **options)
    expected = np.moveaxis(values, axes.index("Z"), -3) if "Z" in axes else values[:, None]
    scan = read_scan(path)
    assert (scan.slices_per_volume, scan.time_step_s) == (expected.shape[-3], 2.5)
    np.testing.assert_array_equal(list(scan.slices()), expected.reshape(-1, 5, 7))


def test_images_of_one_ome_file_are_separate_volumes(tmp_path, volume):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as writer:
        for values in (volume, -volume):
            writer.write(values, photometric="minisblack", metadata={"axes": "ZYX"})
    assert read_scan(tmp_path / "a.ome.tif").volumes == 2
    np.testing.assert_array_equal(read_values(tmp_path / "a.ome.tif"), [*volume, *-volume])


@pytest.mark.parametrize(("slice_count", "version"), [(250, 42), (257, 43)])
def test_output_above_4_gib_starts_as_bigtiff(tmp_path, slice_count, version):
    def generate_slices():
        yield np.zeros((2048, 2048), np.float32)
        (partial_file,) = tmp_path.rglob("*.tif")
        with partial_file.open("rb") as file:
            raise KeyboardInterrupt(file.read(4))

    header = create_blank_scan((slice_count, 2048, 2048), (1, 1, 1))
    with pytest.raises(KeyboardInterrupt) as interruption:
        write_scan(tmp_path / "a.tif", header, generate_slices(), description="")
    assert interruption.value.args == (b"II" + version.to_bytes(2, "little"),)


def test_spacing_too_fine_for_a_resolution_tag_is_kept_in_the_record(tmp_path, volume):
    write_scan(
        tmp_path / "a.tif", create_blank_scan(volume.shape, (1e-9,) * 3), volume, description=""
    )
    assert read_scan(tmp_path / "a.tif").spacing_mm == (1e-9,) * 3
