import numpy as np
import pytest

from ddl_torch.errors import InputError
from ddl_torch.io import Sinogram, read_projections, write_sinogram

BIN_POSITIONS = np.linspace(-1, 1, 31)
ANGLES = np.linspace(0, 180, 9, endpoint=False)


def create_disc_sinogram(radius):
    return np.tile(2 * np.sqrt(np.maximum(radius**2 - BIN_POSITIONS**2, 0)), (9, 1))


def save_npz(path, **overrides):
    arrays = {
        "sinogram": create_disc_sinogram(0.7),
        "angles_deg": ANGLES,
        "detector_mm": 0.5,
        "pixel_mm": 1,
    }
    arrays |= {"size": 21} | overrides
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})
    return path


def test_minimal_file_defaults_to_square_parallel_slice(tmp_path):
    scan = read_projections(save_npz(tmp_path / "s.npz"))
    np.testing.assert_array_equal(
        next(scan.blocks()), np.float32([create_disc_sinogram(0.7)]), strict=True
    )
    assert np.resize(scan.settings.size, 2).tolist() == [21, 21]
    assert (scan.settings.detector_mm, scan.settings.beam) == (0.5, "parallel")


def test_writes_plain_arrays_under_public_keys(tmp_path):
    fan = Sinogram(
        np.float32([create_disc_sinogram(0.7)] * 2), ANGLES, 0.5, 1.0, (21, 19), 500.0, 900.0
    )
    write_sinogram(tmp_path / "s.npz", fan)
    with np.load(tmp_path / "s.npz") as file:
        assert (file["size"].tolist(), file["source_to_detector_mm"]) == ([21, 19], 900)
        assert "photons" not in file
    assert tuple(read_projections(tmp_path / "s.npz").settings.size) == (21, 19)


@pytest.mark.parametrize(
    "data",
    [
        500 * create_disc_sinogram(0.7),
        500 * create_disc_sinogram(1.5),
        create_disc_sinogram(4),
        0 * create_disc_sinogram(1),
    ],
)
def test_accepts_large_truncated_or_zero_line_integrals(tmp_path, data):
    scan = read_projections(save_npz(tmp_path / "s.npz", sinogram=data))
    np.testing.assert_array_equal(next(scan.blocks())[0], np.float32(data))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"pixel_mm": None}, "lacks pixel_mm"),
        ({"sinogram": BIN_POSITIONS}, r"shape \(31,\)"),
        ({"sinogram": create_disc_sinogram(0.7).T}, "views before bins"),
        ({"sinogram": create_disc_sinogram(0.7) * np.nan}, "NaN"),
        ({"sinogram": 1e5 * np.exp(-create_disc_sinogram(0.7))}, "raw counts"),
        ({"sinogram": np.exp(-create_disc_sinogram(0.7))}, "raw counts"),
        ({"angles_deg": np.radians(2 * ANGLES)}, "radians"),
        ({"detector_mm": 0}, "detector_mm must be one positive"),
        ({"detector_mm": "half"}, "real numbers"),
        ({"photons": np.array([None])}, "cannot be read"),
        ({"size": 20.5}, "whole number"),
        ({"source_to_axis_mm": 500}, "half a fan"),
        ({"source_to_axis_mm": 500, "source_to_detector_mm": 400}, "from the source"),
    ],
)
def test_rejects_invalid_file_with_cause(tmp_path, overrides, message):
    with pytest.raises(InputError, match=rf"s\.npz.*{message}"):
        read_projections(save_npz(tmp_path / "s.npz", **overrides))
