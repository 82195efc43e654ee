import shutil
import subprocess

import h5py
import numpy as np
import pytest
import scipy.io

from ddl_torch.errors import InputError
from ddl_torch.io import detect_input_kind, open_kspace, write_kspace

KSPACE = (np.arange(2 * 3 * 5 * 7).reshape(2, 3, 5, 7) * (1 + 2j)).astype(np.complex64)


def read_kspace(path, axes=None):
    return np.stack([raw_slice.kspace for raw_slice in open_kspace(path, axes=axes).slices()])


def save_cfl(path, array):
    path.write_bytes(array.tobytes(order="F"))
    path.with_suffix(".hdr").write_text(f"# Dimensions\n{' '.join(map(str, array.shape))}\n")
    return path


@pytest.mark.parametrize(
    ("stored", "axes", "expected"),
    [
        (KSPACE, None, KSPACE),
        (KSPACE[0], None, KSPACE[:1]),
        (KSPACE[0, 0], None, KSPACE[:1, :1]),
        (KSPACE[0].transpose(1, 2, 0), "y,x,coil", KSPACE[:1]),
        (KSPACE[:1].transpose(2, 3, 0, 1), "y, x, coil", KSPACE[:1]),
        (KSPACE[:, 0].T, "x,y,slice", KSPACE[:, :1]),
    ],
)
def test_reads_npy_as_slice_coil_y_x(tmp_path, stored, axes, expected):
    np.save(tmp_path / "k.npy", stored)
    kspace = read_kspace(tmp_path / "k.npy", axes)
    np.testing.assert_array_equal(kspace, expected, strict=True)


@pytest.mark.parametrize("dims", [(5, 7, 1, 3), (1, 5, 7, 3), (5, 1, 7, 3)])
def test_single_slice_bart_layouts_are_equivalent(tmp_path, dims):
    path = save_cfl(tmp_path / "k.cfl", KSPACE[0].transpose(1, 2, 0).reshape(dims))
    np.testing.assert_array_equal(read_kspace(path), KSPACE[:1], strict=True)


@pytest.mark.parametrize("slice_count", [1, 2])
def test_written_npy_loads_in_numpy(tmp_path, slice_count):
    write_kspace(tmp_path / "k.npy", KSPACE[:slice_count].shape, iter(KSPACE[:slice_count]))
    np.testing.assert_array_equal(
        np.load(tmp_path / "k.npy"), KSPACE[:slice_count].squeeze(), strict=True
    )


@pytest.mark.skipif(not shutil.which("bart"), reason="needs BART")
def test_written_cfl_uses_bart_slice_and_coil_dimensions(tmp_path):
    write_kspace(tmp_path / "k.cfl", KSPACE.shape, KSPACE)
    subprocess.run(["bart", "slice", "13", "1", "3", "2", "k", "one"], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(read_kspace(tmp_path / "one.cfl"), KSPACE[1:, 2:])


@pytest.mark.parametrize(
    ("stored", "axes", "message"),
    [
        (KSPACE[0].transpose(1, 2, 0), None, "--axes"),
        (KSPACE, "y,x,coil", "names 3 axes"),
        (KSPACE[0], "y,x,spoke", "not understood"),
        (KSPACE.real, None, "not k-space"),
        (KSPACE * np.nan, None, "NaN"),
    ],
)
def test_rejects_ambiguous_or_invalid_npy(tmp_path, stored, axes, message):
    np.save(tmp_path / "k.npy", stored)
    with pytest.raises(InputError, match=rf"k\.npy.*{message}"):
        read_kspace(tmp_path / "k.npy", axes)


@pytest.mark.parametrize(
    ("dims", "message"), [((35, 1, 1, 6), "2D or 3D"), ((5, 7, 1, 3, 2), "BART dimension 4")]
)
def test_rejects_unsupported_bart_dimensions(tmp_path, dims, message):
    with pytest.raises(InputError, match=message):
        read_kspace(save_cfl(tmp_path / "k.cfl", KSPACE.reshape(dims)))


def test_reads_echoes_and_time_frames_as_volumes(tmp_path):
    kspace = create_complex_noise(2, 3, 4, 2, 5, 7)  # time, echo, slice, coil, y, x
    stored = kspace.transpose(4, 5, 3, 1, 0, 2).reshape(5, 7, 1, 2, 1, 3, 1, 1, 1, 1, 2, 1, 1, 4)
    np.save(tmp_path / "k.npy", kspace)
    for scan in (
        open_kspace(save_cfl(tmp_path / "k.cfl", stored)),
        open_kspace(tmp_path / "k.npy", axes="time,echo,slice,coil,y,x"),
    ):
        np.testing.assert_array_equal(stack_slices(scan), kspace.reshape(24, 2, 5, 7))
        labels = [(part.temporal_index, part.echo_number) for part in scan.header.volume_metadata]
        assert labels == [(1, 1), (1, 2), (1, 3), (2, 1), (2, 2), (2, 3)]
        assert scan.header.volumes == 6


def test_cfl_writer_preserves_foreign_header(tmp_path):
    (tmp_path / "brain.hdr").write_bytes(bytes(348))
    with pytest.raises(InputError, match=r"brain\.hdr"):
        write_kspace(tmp_path / "brain.cfl", KSPACE.shape, KSPACE)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [bytes(348)]


def test_array_geometry_is_unknown(tmp_path):
    np.save(tmp_path / "k.npy", KSPACE)
    scan = open_kspace(tmp_path / "k.npy")
    for header, has_spacing in ((scan.header, False), (scan.with_spacing(2).header, True)):
        flags = header.spacing_known, header.orientation_known, header.position_known
        assert flags == (has_spacing, False, False)


def test_rejects_cfl_with_missing_or_mismatched_header(tmp_path):
    path = save_cfl(tmp_path / "k.cfl", KSPACE[0, 0])
    path.write_bytes(bytes(8))
    with pytest.raises(InputError, match="does not match"):
        read_kspace(path)
    (tmp_path / "k.hdr").unlink()
    with pytest.raises(InputError, match=r"put k\.hdr beside it"):
        read_kspace(path)


def apply_centred_transform(transform, array, axes):
    return np.fft.fftshift(transform(np.fft.ifftshift(array, axes), axes=axes, norm="ortho"), axes)


def create_complex_noise(*shape):
    return np.random.default_rng(0).standard_normal((*shape, 2), np.float32).view("c8")[..., 0]


def stack_slices(scan):
    kspace = np.stack([raw_slice.kspace for raw_slice in scan.slices()])
    assert (kspace.shape, kspace.dtype) == (scan.shape, np.complex64)
    assert scan.header.shape == (len(kspace), *scan.kept)
    return kspace


def test_all_array_formats_read_identically(tmp_path):
    kspace = create_complex_noise(3, 12, 10)
    pairs, coil_last = kspace[..., None].view("f4"), kspace.transpose(1, 2, 0)
    np.save(tmp_path / "complex.npy", kspace.astype(">c16"))
    np.save(tmp_path / "pairs.npy", pairs)
    np.savez(tmp_path / "a.npz", raw=kspace, mask=np.ones((12, 10)))
    np.savez(tmp_path / "pairs.npz", raw=pairs)
    scipy.io.savemat(tmp_path / "last.mat", {"raw": coil_last})
    scipy.io.savemat(tmp_path / "first.mat", {"raw": kspace})
    save_cfl(tmp_path / "a.cfl", coil_last[:, :, None])
    with h5py.File(tmp_path / "v73.mat", "w", userblock_size=512) as file:
        file["raw"] = coil_last[:, :, None].T.copy().view([("real", "f4"), ("imag", "f4")])
        file["raw"].attrs["MATLAB_class"] = b"single"
    compound = kspace.view([("real", "f4"), ("imag", "f4")])
    for name, values in {"complex": kspace, "pairs": pairs, "compound": compound}.items():
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["kspace"] = values
    for path in tmp_path.iterdir():
        assert detect_input_kind(path) == "kspace", path
        scan = open_kspace(path)
        np.testing.assert_array_equal(stack_slices(scan)[0], kspace, err_msg=path.name)
        assert next(scan.slices()).kspace.flags.c_contiguous
        assert path in scan.header.files


def test_complex_axis_may_have_any_position(tmp_path):
    np.save(tmp_path / "k.npy", np.stack([KSPACE.real, KSPACE.imag], 1))
    axes = "slice,complex,coil,y,x"
    assert detect_input_kind(tmp_path / "k.npy") == "image"
    assert detect_input_kind(tmp_path / "k.npy", axes=axes) == "kspace"
    np.testing.assert_array_equal(stack_slices(open_kspace(tmp_path / "k.npy", axes=axes)), KSPACE)


def test_real_array_with_last_axis_of_two_is_not_kspace(tmp_path):
    signed = create_complex_noise(9, 8)[..., None].view("f4")
    np.save(tmp_path / "a.npy", abs(signed))
    np.save(tmp_path / "signed.npy", signed)
    scipy.io.savemat(tmp_path / "a.mat", {"sinogram": abs(signed)})
    np.savez(tmp_path / "a.npz", sinogram=signed, angles_deg=np.arange(9))
    assert detect_input_kind(tmp_path / "a.npy") == "image"
    assert detect_input_kind(tmp_path / "signed.npy", has_geometry=True) == "sinogram"
    assert detect_input_kind(tmp_path / "signed.npy", axes="view,bin,slice") == "image"
    assert {detect_input_kind(tmp_path / name) for name in ("a.mat", "a.npz")} == {"sinogram"}


def test_ambiguous_mat_file_requires_key_and_axes(tmp_path):
    path = tmp_path / "a.mat"
    scipy.io.savemat(
        path,
        {"kData": create_complex_noise(9, 8, 2, 3), "coil_sens": create_complex_noise(9, 8, 3)},
    )
    with pytest.raises(InputError, match=r"kData.*coil_sens.*--key"):
        open_kspace(path)
    with pytest.raises(InputError, match="--axes"):
        open_kspace(path, key="kData")
    assert open_kspace(path, key="kData", axes="y,x,slice,coil").shape == (2, 3, 9, 8)


@pytest.mark.parametrize(
    ("size", "factor", "cropped_size"), [(24, 2, 12), (21, 1.5, 14), (20, 1.34, 15)]
)
def test_oversampling_removal_crops_image(tmp_path, size, factor, cropped_size):
    image = create_complex_noise(2, 10, size)
    np.save(tmp_path / "k.npy", apply_centred_transform(np.fft.fftn, image, (1, 2)))
    kspace = stack_slices(open_kspace(tmp_path / "k.npy", oversampling=factor))[0]
    start = size // 2 - cropped_size // 2
    expected = image[..., start : start + cropped_size]
    np.testing.assert_allclose(
        apply_centred_transform(np.fft.ifftn, kspace, (1, 2)), expected, atol=1e-5
    )


def test_removes_oversampling_only_along_fully_sampled_axis(tmp_path):
    kspace = create_complex_noise(2, 12, 20)
    kspace[..., 1::2] = 0
    np.save(tmp_path / "k.npy", kspace)
    scan = open_kspace(tmp_path / "k.npy", oversampling=2)
    assert (scan.shape[2:], scan.kept) == ((6, 20), (6, 20))
    assert not stack_slices(scan)[..., 1::2].any()
    scan = open_kspace(tmp_path / "k.npy", oversampling=(2, 1.25))
    assert (scan.shape[2:], scan.kept) == ((6, 20), (6, 16))
    kspace[:, 1::2] = 0
    np.save(tmp_path / "k.npy", kspace)
    scan = open_kspace(tmp_path / "k.npy", oversampling=2)
    assert scan.kept == (12, 10)
    np.testing.assert_array_equal(stack_slices(scan)[0], kspace)


@pytest.mark.parametrize(("factor", "message"), [(2, "both y and x"), (0.5, "at least 1")])
def test_rejects_invalid_oversampling(tmp_path, factor, message):
    np.save(tmp_path / "k.npy", create_complex_noise(8, 8))
    with pytest.raises(InputError, match=message):
        open_kspace(tmp_path / "k.npy", oversampling=factor)


def test_slices_3d_kspace_along_fully_sampled_axis(tmp_path):
    image = create_complex_noise(5, 6, 7, 2)
    kspace = apply_centred_transform(np.fft.fftn, image, (0, 1, 2)).astype("c8")
    slices = stack_slices(open_kspace(save_cfl(tmp_path / "k.cfl", kspace)))
    expected = apply_centred_transform(np.fft.fftn, image, (0, 1)).transpose(2, 3, 0, 1)
    np.testing.assert_allclose(slices, expected, atol=1e-5)
    kspace[:, 2, 3] = 0
    slices = stack_slices(open_kspace(save_cfl(tmp_path / "k.cfl", kspace)))
    assert slices.shape == (5, 2, 7, 6)
    assert not slices[..., 3, 2].any()
    kspace[1, 1, 1] = kspace[3, 4, 5] = 0
    with pytest.raises(InputError, match=r"3D.*every axis"):
        open_kspace(save_cfl(tmp_path / "k.cfl", kspace))


@pytest.mark.parametrize(
    ("name", "oversampling", "shape"),
    [
        ("chiew_brain16/raw_data.mat", None, (16, 96, 96)),
        ("espirit_brain8/full.hdr", None, (8, 230, 180)),
        ("graz_t2_brain4/t2brainRawdata.mat", 2, (4, 256, 256)),
        ("iraki_prescan16/preScanRefData.npy", None, (16, 64, 64)),
        ("ismrmrd_phantom14/meas_MID00349_FID09273_SNR_R3.h5", None, (14, 144, 192)),
        ("larson_sag1/se_t1_sag_data.mat", None, (1, 256, 256)),
        ("lustig_alias8/brain_alias_8ch.mat", None, (8, 320, 256)),
        ("sigpy_brain8_poisson/cartesian_ksp.npy", None, (8, 230, 180)),
    ],
)
def test_measured_files_have_centred_dc(real_data, name, oversampling, shape):
    (kspace,) = stack_slices(open_kspace(real_data / "kspace" / name, oversampling=oversampling))
    assert kspace.shape == shape
    peak = np.unravel_index(np.linalg.norm(kspace, axis=0).argmax(), shape[1:])
    np.testing.assert_allclose(peak, np.array(shape[1:]) // 2, atol=1)
