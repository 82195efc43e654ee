"""Spikes, rounding error and arrays that are not centred k-space."""

import h5py
import numpy as np
import pytest
from scipy.special import j1

from ddl_torch.errors import InputError
from ddl_torch.io import open_kspace
from ddl_torch.io.mri.spikes import SpikeFilter, replace_spikes
from ddl_torch.messages import WarningMessage

SIZE = 61, 54
Y, X = np.meshgrid(*(2 * (np.arange(n) - n // 2) / n for n in SIZE), indexing="ij")
HEAD_PHANTOM = (np.hypot((X - 0.05) / 0.7, (Y + 0.08) / 0.8) < 1) + 0.6 * (
    np.hypot(X - 0.3, Y) < 0.2
)
LINE_OFFSETS = np.arange(SIZE[1]) - SIZE[1] // 2
LINE_MASK = (LINE_OFFSETS % 3 == 0) | (abs(LINE_OFFSETS) < 8)


def compute_fft(images, axes=(-2, -1)):
    spectrum = np.fft.fftn(np.fft.ifftshift(images, axes), axes=axes, norm="ortho")
    return np.fft.fftshift(spectrum, axes).astype(np.complex64)


def simulate_coil_images(image=HEAD_PHANTOM, coil_count=4, grid=(Y, X)):
    y, x = grid
    angles = 2 * np.pi * np.arange(coil_count)[:, None, None] / coil_count + 0.3
    distances = np.hypot(x - np.cos(angles), y - np.sin(angles))
    return image * np.exp(-(distances**2) / 1.6 + 1j * (angles + 0.6 * x * np.sin(angles)))


def add_noise(kspace, sigma=0.005):
    noise = np.random.default_rng(0).normal(0, sigma, (2, *kspace.shape))
    return (kspace + noise[0] + 1j * noise[1]).astype(np.complex64)


def simulate_kspace(image=HEAD_PHANTOM, coil_count=4):
    return add_noise(compute_fft(simulate_coil_images(image, coil_count)))


def read_array(tmp_path, array, **options):
    """Return the slices of k-space and the warnings."""
    np.save(tmp_path / "k.npy", array)
    scan = open_kspace(tmp_path / "k.npy", **options)
    warnings = [note for note in scan.notes if isinstance(note, WarningMessage)]
    return np.stack([raw_slice.kspace for raw_slice in scan.slices()]), warnings


@pytest.mark.parametrize("intensity_scale", [1e-24, 1, 1e20])
@pytest.mark.parametrize(
    ("offsets", "amplitude", "coil_gains"),
    [
        ([(20, -15)], 1.5, [1, 1, 1, 1]),
        ([(1, 0)], 1.5, [1, -1, 1, -1]),
        ([(3, -2)], 1e6, [0, 1, 0, 0]),
        ([(6, 4)], 0.1, [0, 0, 1, 0]),
        ([(-5, 2), (8, 5), (2, -6), (-22, 12)], 0.3, [1, 0, 0, 0]),
        ([(17, 18), (18, 18), (19, 18)], 0.5, [1, 1j, 1, 1]),
    ],
)
def test_replaced_spikes_approximate_true_samples(offsets, amplitude, coil_gains, intensity_scale):
    clean = simulate_kspace() * LINE_MASK
    peak, corrupt = np.linalg.norm(clean, axis=0).max(), clean.copy()
    spike = amplitude * peak * np.divide(coil_gains, np.linalg.norm(coil_gains))
    for row, column in offsets:
        corrupt[:, SIZE[0] // 2 + row, SIZE[1] // 2 + column] += spike
    result, count = replace_spikes(np.float32(intensity_scale) * corrupt[:, None])
    assert count == len(offsets)
    assert np.linalg.norm(result[:, 0] / np.float32(intensity_scale) - clean) < 0.04 * peak


@pytest.mark.parametrize(("row_step", "column_step"), [(2, 2), (1, 2), (1, 3), (4, 1)])
def test_main_lobe_without_calibration_lines_is_no_spike(row_step, column_step):
    row_offsets = np.arange(SIZE[0])[:, None] - SIZE[0] // 2
    mask = (row_offsets % row_step == 0) & (LINE_OFFSETS % column_step == 0)
    kspace = simulate_kspace(np.exp(-8 * (X**2 + Y**2)) + 0.1 * HEAD_PHANTOM) * mask
    assert replace_spikes(kspace[:, None])[1] == 0
    kspace[:, SIZE[0] // 2 + 12, SIZE[1] // 2 - 12] += abs(kspace).max()
    assert replace_spikes(kspace[:, None])[1] == 1


@pytest.mark.parametrize("options", [{"oversampling": 2}, {"axes": "coil,z,y,x"}])
def test_replaces_spike_before_fourier_transforms(tmp_path, options):
    z = np.linspace(-1, 1, 12)[:, None, None]
    images = simulate_coil_images()[:, None] * (np.hypot(z, np.hypot(X, Y)) < 0.75)
    kspace = add_noise(compute_fft(images, (1, 2, 3)))
    kspace = kspace if "axes" in options else kspace[:, 6]
    expected, _ = read_array(tmp_path, kspace, **options)
    kspace[(..., 2, 31, 27) if "axes" in options else (..., 41, 20)] += 0.5 * abs(kspace).max()
    np.save(tmp_path / "k.npy", kspace)
    spike_filter = SpikeFilter(open_kspace(tmp_path / "k.npy", **options))
    result = np.stack([raw_slice.kspace for raw_slice in spike_filter.slices()])
    assert spike_filter.spike_count == 1
    assert np.linalg.norm(result - expected) < 0.01 * np.linalg.norm(expected)


def test_replaces_single_coil_spike():
    clean = simulate_kspace(coil_count=1)
    corrupt = clean.copy()
    corrupt[0, 36, 23] += 1.5 * abs(clean).max()
    result, count = replace_spikes(corrupt[:, None])
    assert count == 1
    assert np.linalg.norm(result[:, 0] - clean) < 0.03 * abs(clean).max()


@pytest.mark.parametrize("coil_count", [1, 4])
@pytest.mark.parametrize(
    "image",
    [
        HEAD_PHANTOM,
        0 * HEAD_PHANTOM,
        1 + 0 * HEAD_PHANTOM,
        1 + (np.hypot(X, Y) < 0.3),
        abs(Y) < 0.3,
        HEAD_PHANTOM * (1 + np.cos(30 * X)) * (1 + np.cos(35 * Y)),
        np.hypot(X, Y) < 0.01,
        np.hypot(abs(X) - 0.55, Y) < 0.44,
    ],
    ids=["head", "empty", "constant", "filled", "bar", "tagged", "point", "legs"],
)
def test_clean_kspace_is_unchanged(tmp_path, image, coil_count):
    noiseless = compute_fft(simulate_coil_images(image, coil_count))
    for kspace in (add_noise(noiseless), add_noise(noiseless) * LINE_MASK):
        (result,), warnings = read_array(tmp_path, kspace)
        np.testing.assert_array_equal(result, kspace)
        assert (warnings, replace_spikes(kspace[:, None])[1]) == ([], 0)


@pytest.mark.parametrize("coil_count", [1, 4])
def test_keeps_periodic_peak_whose_mirror_is_unmeasured(coil_count):
    kspace = simulate_kspace(HEAD_PHANTOM * (1 + np.cos(14 * np.pi * X)), coil_count)
    kspace *= (LINE_OFFSETS % 4 == 2) & (LINE_OFFSETS > 0) | (abs(LINE_OFFSETS) < 8)
    assert replace_spikes(kspace[:, None])[1] == 0


@pytest.mark.parametrize(("frequency", "line_offset"), [(12 * np.pi, 2), (60, 1)])
def test_keeps_harmonics_of_undersampled_bar_phantom(frequency, line_offset):
    bars = (np.maximum(abs(X), abs(Y)) < 0.75) * (np.sin(frequency * X) > 0)
    mask = (line_offset == LINE_OFFSETS % 3) | (abs(LINE_OFFSETS) < 6)
    kspace = simulate_kspace(bars) * mask
    assert replace_spikes(kspace[:, None])[1] == 0
    kspace[:, 12, SIZE[1] // 2 + 15 + line_offset] += 0.3 * abs(kspace).max()
    assert replace_spikes(kspace[:, None])[1] == 1


def test_keeps_dc_of_bars_that_fill_the_field_of_view():
    offsets = np.arange(64) - 32
    y, x = np.meshgrid(offsets / 32, offsets / 32, indexing="ij")
    images = simulate_coil_images(np.arange(64) % 11 < 5.5, grid=(y, x))
    kspace = compute_fft(images) * ((offsets % 3 == 0) | (abs(offsets) < 8))
    assert replace_spikes(kspace[:, None])[1] == 0


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_zeroes_rounding_error_in_unsampled_lines(tmp_path, dtype):
    kspace = simulate_kspace() * LINE_MASK
    round_trip = np.fft.fft2(np.fft.ifft2(kspace.astype(dtype)))
    assert round_trip[..., ~LINE_MASK].any()
    (result,), _ = read_array(tmp_path, round_trip)
    np.testing.assert_array_equal(result != 0, kspace != 0)


def test_zeroes_near_zero_line_but_not_isolated_samples(tmp_path):
    kspace = simulate_kspace(coil_count=1)
    kspace[0, 3, 5] = kspace[0, 50, 41] = 1e-9
    np.testing.assert_array_equal(read_array(tmp_path, kspace)[0][0], kspace)
    kspace[..., 7] = 1e-9
    assert not read_array(tmp_path, kspace)[0][..., 7].any()


def test_preserves_decaying_spectrum_of_smooth_object(tmp_path):
    kspace = compute_fft(simulate_coil_images(np.exp(-12 * (X**2 + Y**2))))
    assert (abs(kspace) < 1e-6 * abs(kspace).max()).mean() > 0.1
    np.testing.assert_array_equal(read_array(tmp_path, kspace)[0][0], kspace)


@pytest.mark.parametrize("axes", [(1, 2), (1,), (2,)])
def test_corrects_missing_ifftshift(tmp_path, axes):
    images = simulate_coil_images()
    (result,), (warning,) = read_array(tmp_path, compute_fft(np.fft.fftshift(images, axes)))
    np.testing.assert_allclose(result, compute_fft(images), atol=1e-4)
    assert "ifftshift" in warning


def test_does_not_shift_legs_that_pass_the_field_of_view(tmp_path):
    kspace = simulate_kspace(np.hypot(abs(X) - 0.65, Y) < 0.45)
    (result,), warnings = read_array(tmp_path, kspace)
    np.testing.assert_array_equal(result, kspace)
    assert not warnings


@pytest.mark.parametrize(
    "maps",
    [np.ones((1, 1, 1)), np.array([1, 0.5j])[:, None, None], np.exp([Y + 1j * Y, -Y])],
    ids=["single_coil", "proportional_coils", "anterior_and_posterior_coils"],
)
def test_only_warns_of_split_object_if_coils_do_not_encode_position(tmp_path, maps):
    kspace = add_noise(compute_fft(maps * (np.hypot(abs(X) - 0.65, Y) < 0.45)))
    (result,), (warning,) = read_array(tmp_path, kspace)
    np.testing.assert_array_equal(result, kspace)
    assert "without ifftshift; it is not moved" in warning


def test_transforms_coil_images_and_rejects_magnitude_images(tmp_path):
    images = add_noise(simulate_coil_images())
    (result,), (warning,) = read_array(tmp_path, images)
    np.testing.assert_allclose(result, compute_fft(images), atol=1e-4)
    assert "coil images" in warning
    with pytest.raises(InputError, match=r"k\.npy holds magnitude images"):
        read_array(tmp_path, abs(images).astype(np.complex64))


@pytest.mark.parametrize("missing", [np.s_[..., :14], np.s_[..., -12:]])
def test_pads_partial_fourier_data(tmp_path, missing):
    expected = simulate_kspace()
    expected[missing] = 0
    (result,), (warning,) = read_array(tmp_path, expected[..., expected.any((0, 1))])
    np.testing.assert_array_equal(result, expected)
    assert "is padded" in warning
    assert "--keep-kspace" in warning


@pytest.mark.parametrize(
    ("shape", "offsets"),
    [
        ((128, 128), (9, 0)),
        ((130, 100), (9, 0)),
        ((96, 96), (0, -14)),
        ((128, 100), (-20, 0)),
        ((120, 100), (15, 12)),
    ],
    ids=["reported", "small_offset", "square", "power_of_two", "two_axes"],
)
def test_does_not_pad_kspace_with_phase_ramp(tmp_path, shape, offsets):
    # The analytic spectrum of a disk, so that no power wraps around to the opposite edge.
    indices = np.indices(shape) - (np.array(shape) // 2 + offsets)[:, None, None]
    radii = 2 * np.hypot(*indices) + 1e-6
    kspace = add_noise(100 * j1(radii) / radii)
    ((result,),), (warning,) = read_array(tmp_path, kspace)
    np.testing.assert_array_equal(result, kspace)
    assert "not padded; a phase ramp" in warning


@pytest.mark.parametrize(
    ("order", "axes"), [(None, "z,y,x"), ((0, 1), "coil,z,y,x"), ((1, 0), "z,coil,y,x")]
)
def test_suggests_axes_for_misidentified_partitions(tmp_path, order, axes):
    z = np.linspace(-1, 1, 10)[:, None, None]
    images = simulate_coil_images(coil_count=3)[:, None] * (np.hypot(z, np.hypot(X, Y)) < 0.75)
    kspace = add_noise(compute_fft(images, (1, 2, 3)))
    kspace = kspace[0] if order is None else kspace.transpose(*order, 2, 3)
    (warning,) = read_array(tmp_path, kspace)[1]
    assert warning.endswith(f"--axes {axes}")
    assert not read_array(tmp_path, kspace, axes=axes)[1]
    assert not read_array(tmp_path, add_noise(compute_fft(images)).swapaxes(0, 1))[1]


def test_rejects_radial_data(tmp_path):
    angles, radii = np.linspace(0, np.pi, 24, endpoint=False), np.arange(-32, 32) / 2
    trajectory = np.stack([np.outer(np.sin(angles), radii), np.outer(np.cos(angles), radii)])
    phase_y, phase_x = (
        np.exp(-1j * np.pi * k[..., None] * grid)
        for k, grid in zip(trajectory, (Y[:, 0], X[0]), strict=True)
    )
    spokes = np.einsum("sry,srx,yx->sr", phase_y, phase_x, HEAD_PHANTOM, optimize=True)
    with pytest.raises(InputError, match=r"k\.npy.*radial"):
        read_array(tmp_path, spokes)
    with h5py.File(tmp_path / "k.h5", "w") as file:
        file["rawdata"], file["trajectory"] = spokes[None, ..., None], trajectory
    with pytest.raises(InputError, match=r"k\.h5 holds radial"):
        open_kspace(tmp_path / "k.h5")
    with h5py.File(tmp_path / "k.h5", "w") as file:
        file["rawdata"], file["trajectory"] = simulate_kspace(), np.stack([Y, X])
    assert open_kspace(tmp_path / "k.h5").shape == (1, 4, *SIZE)
