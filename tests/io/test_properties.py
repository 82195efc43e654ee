"""Readers against other libraries' writers, and writers against their readers, on random scans."""

from dataclasses import replace

import h5py
import nibabel
import numpy as np
import pydicom
import pytest
import scipy.io
import tifffile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pydicom import uid
from scipy.spatial.transform import Rotation

from ddl_torch.io import create_blank_scan, open_kspace, read_projections, read_scan, write_scan
from ddl_torch.io.ct.options import SinogramOptions

# The fixtures are factories, which hold no state.
allow_function_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
shapes = st.tuples(st.integers(1, 4), st.integers(2, 6), st.integers(2, 6))
spacings = st.tuples(*[st.floats(0.05, 8)] * 3)
rotations = st.tuples(*[st.integers(-180, 180)] * 3).map(
    lambda angles: Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
)
origins = arrays(float, 3, elements=st.integers(-900, 900))


def draw_volumes(*dtypes):
    return arrays(st.sampled_from(dtypes), shapes, fill=st.nothing())


@pytest.fixture
def create_directory(tmp_path_factory):
    return lambda: tmp_path_factory.mktemp("example")


def compute_voxel_positions(scan):
    """(slice, row, column, 3): the LPS position of each voxel."""
    in_plane_offsets = np.moveaxis(np.indices(scan.shape[1:]), 0, -1) * scan.spacing_mm[1:]
    return scan.positions[:, None, None] + in_plane_offsets @ scan.directions[:, 1:].T


def compute_nifti_voxel_positions(image):
    ras = nibabel.affines.apply_affine(image.affine, np.indices(image.shape).T)
    return ras * [-1, -1, 1]


@allow_function_fixtures
@given(
    draw_volumes("u1", "<i2", ">i2", ">u2", "<i4"),
    spacings,
    rotations,
    st.sampled_from([1, -1]),
    origins,
)
def test_nifti_matches_nibabel_in_any_orientation(
    create_directory, values, spacing, rotation, handedness, origin
):
    affine = nibabel.affines.from_matvec(handedness * rotation * spacing, origin)
    header = nibabel.Nifti1Header(endianness=values.dtype.str[0].replace("|", "<"))
    image = nibabel.Nifti1Image(values.T, affine, header, dtype=values.dtype)
    nibabel.save(image, path := create_directory() / "a.nii.gz")
    scan = read_scan(path)
    np.testing.assert_array_equal(list(scan.slices()), values.astype(np.float32))
    np.testing.assert_allclose(
        compute_voxel_positions(scan), compute_nifti_voxel_positions(image), atol=1e-3
    )


@allow_function_fixtures
@given(
    draw_volumes("i2", "u2"),
    st.integers(12, 16),
    st.sampled_from(
        [None, uid.ImplicitVRLittleEndian, uid.RLELossless, uid.DeflatedExplicitVRLittleEndian]
    ),
    rotations,
    st.permutations(range(4)),
)
def test_dicom_slices_keep_values_and_positions(
    create_directory, save_dicom, values, bits, syntax, rotation, names
):
    values, (row_direction, column_direction), directory = (
        values >> (16 - bits),
        rotation.round(6)[:2],
        create_directory(),
    )
    corners = [
        (7, -3, 40) + 2.5 * z * np.cross(row_direction, column_direction)
        for z in range(len(values))
    ]
    for z, (plane, name) in enumerate(zip(values, names, strict=False)):
        tags = {"Modality": "MR", "RescaleSlope": z + 1, "RescaleIntercept": -z}
        tags["ImagePositionPatient"] = corners[z].round(5).tolist()
        tags["ImageOrientationPatient"] = [*row_direction.tolist(), *column_direction.tolist()]
        save_dicom(directory / str(name), plane, syntax=syntax, bits=bits, **tags)
    scan, z = read_scan(directory), np.arange(len(values))[:, None, None]
    np.testing.assert_array_equal(list(scan.slices()), values * (z + 1) - z)
    expected = np.array(corners) + 0.5 * column_direction + 0.75 * row_direction
    np.testing.assert_allclose(compute_voxel_positions(scan)[:, 1, 1], expected, atol=1e-3)


@allow_function_fixtures
@given(draw_volumes("i2"), st.sampled_from([1e-9, 0.37, 1, 1e6]), spacings, rotations, origins)
def test_other_libraries_read_written_scans(
    create_directory, stored, unit, spacing, rotation, origin
):
    values, directory = (stored * np.float64(unit)).astype(np.float32), create_directory()
    header = create_blank_scan(values.shape, spacing, modality="MR")
    header = replace(header, directions=rotation, origin=origin)
    for name in ("a.nii.gz", "a.tif", "a.npy", "a.cfl", "dicom"):
        write_scan(directory / name, header, values, description="")
    image = nibabel.load(directory / "a.nii.gz")
    bart = np.fromfile(directory / "a.cfl", "<c8").reshape(len(values), *values.shape[:0:-1]).mT
    for actual in (
        image.get_fdata().T,
        tifffile.imread(directory / "a.tif"),
        np.load(directory / "a.npy"),
        bart,
    ):
        np.testing.assert_array_equal(actual.reshape(values.shape), values)
    np.testing.assert_allclose(
        compute_nifti_voxel_positions(image), compute_voxel_positions(header), atol=1e-3
    )

    files = [pydicom.dcmread(path) for path in sorted((directory / "dicom").iterdir())]
    actual = [pydicom.pixels.apply_modality_lut(file.pixel_array, file) for file in files]
    for mapping in files[0].get("RealWorldValueMappingSequence", []):
        actual = np.multiply(actual, mapping.RealWorldValueSlope) + mapping.RealWorldValueIntercept
    step = np.ptp(values.astype(float)) / 65535
    np.testing.assert_allclose(actual, values, atol=step, rtol=1e-6)
    for file, expected in zip(files, compute_voxel_positions(header), strict=True):
        row_direction, column_direction = np.reshape(file.ImageOrientationPatient, (2, 3))
        diagonal_position = file.ImagePositionPatient + np.array(file.PixelSpacing) @ [
            column_direction,
            row_direction,
        ]
        np.testing.assert_allclose(diagonal_position, expected[1, 1], atol=1e-3)


@allow_function_fixtures
@given(draw_volumes("u1", "u2"), st.sampled_from([".png", ".tif", ".pgm"]))
def test_grey_image_round_trip_is_exact(create_directory, values, suffix):
    Image.fromarray(values[0]).save(path := create_directory() / f"a{suffix}")
    scan = read_scan(path)
    write_scan(path.with_name("b.png"), scan, scan.slices(), description="")
    with Image.open(path.with_name("b.png")) as image:
        np.testing.assert_array_equal(image, values[0], strict=True)


def save_array(path, array):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["data"] = array
    elif path.suffix == ".mat":
        scipy.io.savemat(path, {"data": array}, do_compression=True)
    else:
        (np.save if path.suffix == ".npy" else np.savez_compressed)(path, array)
    return path


container_suffixes = st.sampled_from([".npy", ".npz", ".mat", ".h5"])


@allow_function_fixtures
@given(
    st.tuples(*[st.integers(1, 3)] * 2, *[st.integers(3, 7)] * 2),
    st.permutations(range(4)),
    container_suffixes,
)
def test_kspace_is_invariant_to_axis_order(create_directory, shape, order, suffix):
    kspace = (np.arange(np.prod(shape)) * (1 - 2j) + 1).reshape(shape)
    path = save_array(create_directory() / f"a{suffix}", kspace.transpose(order))
    scan = open_kspace(path, axes=",".join(np.take(["slice", "coil", "y", "x"], order)))
    np.testing.assert_array_equal([raw_slice.kspace for raw_slice in scan.slices()], kspace)


@allow_function_fixtures
@given(draw_volumes("u1", ">i2"), st.permutations(range(3)), container_suffixes)
def test_projections_are_invariant_to_axis_order(create_directory, values, order, suffix):
    path = save_array(create_directory() / f"a{suffix}", values.transpose(order))
    axes = ",".join(np.take(["row", "view", "bin"], order))
    scan = read_projections(path, SinogramOptions(angles="0:180", flats="none"), axes=axes)
    np.testing.assert_array_equal(np.concatenate(list(scan.blocks())), values)
