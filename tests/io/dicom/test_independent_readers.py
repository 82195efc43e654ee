"""Our DICOM output in independent readers: DCMTK's rendering and SimpleITK's geometry."""

import subprocess

import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset

from ddl_torch.io import create_blank_scan, read_scan, write_scan

RAMP = np.linspace(0, 1020, 21 * 17).reshape(21, 17).astype(np.uint16)
WINDOW = {"WindowCenter": 400, "WindowWidth": 600}


def build_lut(entries, first_input, bit_count):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [len(entries), first_input, bit_count])
    table.add_new("LUTData", "OW", entries.astype("<u2").tobytes())
    return [table]


VOI_LUT = {"VOILUTSequence": build_lut(4095 * np.linspace(0, 1, 800) ** 2, 100, 12)}
MODALITY_LUT = {"ModalityLUTSequence": build_lut(4095 * np.linspace(0, 1, 4096) ** 0.5, 0, 12)}


@pytest.fixture
def render_dicom(find_dcmtk_tool, tmp_path):
    program = find_dcmtk_tool("dcm2img", "dcmj2pnm")  # its name before DCMTK 3.6.9

    def render(path, options="+Wi 1"):
        output = tmp_path / "rendered.pgm"
        subprocess.run([program, *options.split(), "--write-raw-pnm", path, output], check=True)
        with Image.open(output) as image:
            return np.array(image, int)

    return render


def copy_scan(source, output_directory):
    scan = read_scan(source)
    write_scan(output_directory, scan, scan.slices(), description="copy")
    return sorted(output_directory.iterdir())


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize(
    ("tags", "options"),
    [
        (WINDOW, "+Wi 1"),
        ({"WindowCenter": [400, 100], "WindowWidth": [600, 50]}, "+Wi 2"),
        (WINDOW | {"VOILUTFunction": "SIGMOID"}, "+Wi 1"),
        (WINDOW | {"RescaleSlope": 2, "RescaleIntercept": -300}, "+Wi 1"),
        (WINDOW | {"RescaleSlope": 1, "RescaleIntercept": -1000, "Modality": "CT"}, "+Wi 1"),
        (VOI_LUT, "+Wl 1"),
        (MODALITY_LUT, "+Wm"),
        (MODALITY_LUT | {"WindowCenter": 1200, "WindowWidth": 1500}, "+Wi 1"),
        ({}, "-W"),
    ],
    ids=["window", "second", "sigmoid", "rescale", "hu", "voi lut", "lut", "lut window", "none"],
)
def test_renders_like_source(tmp_path, save_dicom, render_dicom, photometric, tags, options):
    source, tags = tmp_path / "a.dcm", {"Modality": "MR"} | tags
    pixels = RAMP + 1000 * (tags["Modality"] == "CT")
    save_dicom(source, pixels.astype(np.uint16), photometric=photometric, bits=12, **tags)
    (output,) = copy_scan(source, tmp_path / "out")
    expected = render_dicom(source, options)
    assert np.ptp(expected) > 50
    np.testing.assert_allclose(render_dicom(output, options), expected, atol=1)


def test_each_slice_keeps_its_window(tmp_path, save_dicom, render_dicom):
    for index, divisor in enumerate((50, 1)):
        window = {"WindowCenter": 500 / divisor, "WindowWidth": 1000 / divisor}
        save_dicom(tmp_path / f"in/{index}", RAMP // divisor, index, Modality="MR", **window)
    for index, output in enumerate(copy_scan(tmp_path / "in", tmp_path / "out")):
        np.testing.assert_array_equal(render_dicom(output), render_dicom(tmp_path / f"in/{index}"))


@pytest.mark.parametrize("modality", ["MR", "CT", None])
@pytest.mark.parametrize("scale", [1e-9, 1e-3, 0.7, 1e8])
def test_any_scale_renders_all_grey_levels(tmp_path, render_dicom, modality, scale):
    header = create_blank_scan((1, *RAMP.shape), (1, 1, 1), modality=modality)
    write_scan(tmp_path / "first", header, [RAMP * scale], description="")
    (second,) = copy_scan(tmp_path / "first", tmp_path / "second")
    for path in (tmp_path / "first/00001.dcm", second):
        np.testing.assert_allclose(render_dicom(path), RAMP / 4, atol=2)


def read_with_itk(sitk, path):
    names = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
    return sitk.ReadImage(names)


def locate_corners(image):
    """The physical positions of the outer corners, which resizing keeps."""
    size = np.array(image.GetSize())
    indices = (np.array(corner) * size - 0.5 for corner in np.ndindex(2, 2, 2))
    return [image.TransformContinuousIndexToPhysicalPoint(index.tolist()) for index in indices]


@pytest.mark.parametrize("modality", ["CT", "MR", "PT"])
def test_upscaled_series_keeps_physical_extent(tmp_path, save_dicom, volume, sitk, modality):
    row_direction, column_direction = np.array([0.6, 0.8, 0]), np.array([-0.48, 0.36, -0.8])
    for index, plane in enumerate(volume):
        position = (7, -3, 40) + 2.5 * index * np.cross(row_direction, column_direction)
        tags = {
            "ImagePositionPatient": position.round(6).tolist(),
            "ImageOrientationPatient": [*row_direction.tolist(), *column_direction.tolist()],
        }
        save_dicom(tmp_path / f"in/{index}", plane, Modality=modality, **tags)
    enlarged = volume.repeat(2, 1).repeat(3, 2)
    write_scan(
        tmp_path / "out", read_scan(tmp_path / "in").resize_grid(10, 21), enlarged, description=""
    )
    source, output = (read_with_itk(sitk, tmp_path / name) for name in ("in", "out"))
    np.testing.assert_allclose(locate_corners(output), locate_corners(source), atol=1e-3)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(output), enlarged)


def test_multiframe_output_keeps_physical_extent(tmp_path, save_dicom, volume, sitk):
    save_dicom(tmp_path / "a.dcm", volume, 300, SpacingBetweenSlices=4)
    copy_scan(tmp_path / "a.dcm", tmp_path / "out")
    source, output = (read_with_itk(sitk, tmp_path / name) for name in ("a.dcm", "out"))
    np.testing.assert_allclose(locate_corners(output), locate_corners(source), atol=1e-3)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(output), volume)
