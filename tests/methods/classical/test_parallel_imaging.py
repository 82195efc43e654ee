"""GRAPPA, AUTO-SMASH, SPIRiT, NLINV and the g-factor."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from ddl_torch.errors import InputError
from ddl_torch.methods import build_method
from ddl_torch.methods.classical.mri import kspace_interpolation as kernels
from ddl_torch.methods.classical.mri.auto_smash import fit_uniform_mixture
from ddl_torch.methods.classical.mri.spirit import Spirit, SpiritSettings, fit_residual_filters
from ddl_torch.operators import Sense, centred_fft, centred_ifft, crop_or_pad
from ddl_torch.solvers.gauss_newton import gauss_newton
from ddl_torch.tasks import MriMeasurement
from ddl_torch.tasks.base import create_generator
from ddl_torch.tasks.mri.calibration import compute_virtual_coils
from ddl_torch.tasks.mri.coils import root_sum_of_squares, simulate_sensitivity_maps
from ddl_torch.tasks.mri.g_factor import compute_g_factor
from ddl_torch.tasks.mri.sampling_masks import create_sampling_mask

SIZE = 54, 61
METHOD_NAMES = ["auto_smash", "grappa", "spirit", "nlinv"]
ROWS, COLUMNS = torch.meshgrid(*(torch.arange(n) - n // 2 for n in SIZE), indexing="ij")
ACS_LINES = COLUMNS.abs() <= 7
LINE_MASKS = {
    "regular": ACS_LINES | (COLUMNS % 2 == 0),
    "offset": ACS_LINES | (COLUMNS % 3 == 1),
    "rows": (ROWS.abs() <= 7) | (ROWS % 3 == 0),
    "fractional": create_sampling_mask(SIZE, "equispaced", 1.9, 14, create_generator("a")),
    "random": create_sampling_mask(SIZE, "random", 1.7, 14, create_generator("a")),
    "padded": (ACS_LINES | (COLUMNS % 3 == 0)) & (ROWS.abs() < 23),
    "partial echo": (ACS_LINES | (COLUMNS % 3 == 0)) & (ROWS < 23),
}
ACS_SQUARE = ACS_LINES & (ROWS.abs() <= 7)
GRID_MASKS = {
    "2 x 2": ACS_SQUARE | ((ROWS % 2 == 0) & (COLUMNS % 2 == 0)),
    "sheared": ACS_SQUARE | ((ROWS + COLUMNS) % 3 == 0),
}
SCATTERED_MASK = create_sampling_mask(SIZE, "variable_density_2d", 3, 14, create_generator("a"))


def draw_complex_normal(*shape):
    return torch.randn(shape, dtype=torch.complex64, generator=create_generator(*map(str, shape)))


@pytest.fixture
def full_kspace(create_body_phantom):
    """(1, 6, H, W) k-space with a little noise."""
    return centred_fft(
        create_body_phantom(SIZE) * simulate_sensitivity_maps(SIZE, 6, create_generator("coils"))
    ) + 1e-3 * draw_complex_normal(6, *SIZE)


def reconstruct_kspace(name, kspace, **options):
    return build_method(name)(MriMeasurement.from_kspace(kspace, calibrate=False, **options))


def compute_relative_error(name, full_kspace, mask, **options):
    """Return the method's error as a fraction of the error of zero filling."""
    target = root_sum_of_squares(centred_ifft(full_kspace))
    images = (
        reconstruct_kspace(method, full_kspace * mask, **options)
        for method in (name, "zero_filled")
    )
    method_error, zero_filled_error = ((image.abs() - target).norm() for image in images)
    return method_error / zero_filled_error


@pytest.mark.parametrize("name", METHOD_NAMES)
@pytest.mark.parametrize("pattern", LINE_MASKS)
def test_reconstructs_line_masks(name, pattern, full_kspace):
    assert compute_relative_error(name, full_kspace, LINE_MASKS[pattern]) < 0.7


@pytest.mark.parametrize("name", METHOD_NAMES[1:])
@pytest.mark.parametrize("pattern", GRID_MASKS)
def test_reconstructs_grid_masks(name, pattern, full_kspace):
    assert compute_relative_error(name, full_kspace, GRID_MASKS[pattern]) < 0.5


@pytest.mark.parametrize("name", ["spirit", "nlinv"])
def test_reconstructs_scattered_mask(name, full_kspace):
    assert compute_relative_error(name, full_kspace, SCATTERED_MASK) < 0.7


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("grappa", SCATTERED_MASK),
        ("auto_smash", SCATTERED_MASK),
        ("auto_smash", GRID_MASKS["2 x 2"]),
    ],
)
def test_rejects_unsupported_mask_and_suggests_spirit(name, mask, full_kspace):
    with pytest.raises(InputError, match="spirit"):
        reconstruct_kspace(name, full_kspace * mask)


@pytest.mark.parametrize("name", METHOD_NAMES[:3])
def test_calibrates_from_rescaled_reference_scan(name, full_kspace):
    assert (
        compute_relative_error(
            name, full_kspace, COLUMNS % 2 == 0, reference=1e6j * full_kspace * ACS_LINES
        )
        < 0.2
    )


def test_nlinv_needs_no_acs_region(full_kspace):
    mask = (COLUMNS.abs() <= 1) | (COLUMNS % 2 == 0)
    with pytest.raises(InputError, match="nlinv"):
        reconstruct_kspace("grappa", full_kspace * mask)
    assert compute_relative_error("nlinv", full_kspace, mask) < 0.3


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_fully_sampled_data_pass_through(name, full_kspace):
    torch.testing.assert_close(
        reconstruct_kspace(name, full_kspace).abs(), reconstruct_kspace("zero_filled", full_kspace)
    )


@pytest.mark.parametrize("name", METHOD_NAMES)
def test_coil_maps_change_only_the_phase(name, full_kspace):
    kspace = full_kspace * LINE_MASKS["regular"]
    image = build_method(name)(MriMeasurement.from_kspace(kspace))
    assert (image.abs() - reconstruct_kspace(name, kspace).abs()).norm() < 0.01 * image.norm()


def test_rejects_even_kernel_size():
    with pytest.raises(InputError, match="kernel=4 must be odd"):
        build_method("grappa", settings={"kernel": 4})


def test_grappa_preserves_samples_and_partial_fourier_zeros(full_kspace):
    mask = LINE_MASKS["regular"] & (COLUMNS <= 12)
    kspace, calibration = full_kspace[0] * mask, crop_or_pad(full_kspace[0], (54, 15))
    filled = kernels.interpolate_kspace(kspace, mask, calibration, (5, 5), damping=0.01, balance=0)
    assert torch.equal(filled * mask, kspace)
    assert torch.equal(filled.any(0), COLUMNS <= 14)


@pytest.mark.parametrize("mask", [LINE_MASKS["offset"], LINE_MASKS["random"], GRID_MASKS["2 x 2"]])
@pytest.mark.filterwarnings("ignore:invalid value")  # pygrappa, on a window without samples
def test_grappa_matches_pygrappa(mask, full_kspace):
    pygrappa = pytest.importorskip("pygrappa")
    kspace, calibration = full_kspace[0] * mask, crop_or_pad(full_kspace[0], (15, 15))
    expected = pygrappa.mdgrappa(
        kspace.numpy(), calibration.numpy(), (5, 5), coil_axis=0, lamda=0.01
    )
    # pygrappa zero-pads the ACS region, and fits separate kernels for the ends of full lines.
    padded = functional.pad(calibration, (2, 2, 2, 2))
    actual = kernels.interpolate_kspace(kspace, mask, padded, (5, 5), damping=0.01, balance=0)
    assert (actual - torch.from_numpy(expected))[:, 2:-2].norm() < 1e-3 * (actual - kspace).norm()


def test_uniform_mixture_avoids_phase_cancellation():
    positions = torch.complex(COLUMNS / 40, ROWS / 40)
    coil_directions = torch.exp(2j * torch.pi * torch.arange(8) / 8)[:, None, None]
    coils = 1 / (positions - 1.5 * coil_directions)
    magnitudes = root_sum_of_squares(coils)
    assert (coils.sum(0).abs() / magnitudes).min() < 0.01
    composite = torch.tensordot(fit_uniform_mixture(coils).T, coils, 1)
    assert (composite.abs() / magnitudes).min() > 0.5


def test_spirit_matches_dense_least_squares():
    mask, calibration = (
        create_sampling_mask((7, 8), "random", 2, 2, create_generator("a")),
        draw_complex_normal(2, 9, 9),
    )
    # Expressed in its virtual coils, the ACS region needs no further change of basis.
    calibration = torch.tensordot(compute_virtual_coils(calibration).mH, calibration, 1)
    kspace, filters = (
        draw_complex_normal(2, 7, 8) * mask,
        fit_residual_filters(calibration, 3, damping=0.15),
    )
    impulses = functional.pad(torch.eye(112).view(112, 2, 7, 8), (1, 1, 1, 1), "circular")
    matrix = functional.conv2d(impulses + 0j, filters.transpose(0, 1)).flatten(1).T
    missing = ~mask.expand(2, 7, 8)
    missing_columns = matrix[:, missing.flatten()]
    normal = missing_columns.mH @ missing_columns + 0.01 * torch.eye(missing_columns.shape[1])
    expected = torch.linalg.solve(normal, -missing_columns.mH @ matrix @ kspace.flatten())
    images = Spirit(SpiritSettings(kernel=3), None).reconstruct_coil_images(
        kspace, mask, calibration, 1e-3
    )
    torch.testing.assert_close(centred_fft(images)[missing], expected, atol=1e-4, rtol=0)


def test_gauss_newton_finds_square_roots():
    squares = torch.tensor([[0.25, 2.0, 9.0]])

    def linearise(x):
        return (lambda v: 4 * x**2 * v), 2 * x * (squares - x**2)

    roots = gauss_newton(linearise, torch.ones(1, 3), [0.3**n for n in range(12)], cg_steps=3)
    torch.testing.assert_close(roots, squares.sqrt())


def build_measurement_with_maps(maps, mask):
    kspace = torch.zeros(1, *maps.shape[-3:], dtype=maps.dtype)
    measurement = MriMeasurement.from_kspace(kspace, mask, calibrate=False)
    return replace(measurement, operator=Sense(maps[None], measurement.operator.mask))


@pytest.mark.parametrize("transposed", [False, True])
def test_g_factor_matches_pruessmann_formula(transposed):
    maps, mask = (
        simulate_sensitivity_maps((10, 21), 6, create_generator("coils")),
        (torch.arange(21) % 3 == 2).expand(10, 21),
    )
    aliased = maps.to(torch.complex128).unflatten(2, (3, 7)).permute(1, 3, 0, 2)
    gram = aliased.mH @ aliased
    expected = (gram.inverse() * gram).diagonal(dim1=2, dim2=3).real.sqrt().mT.flatten(1)
    if transposed:
        maps, mask, expected = maps.mT, mask.T, expected.T
    g = compute_g_factor(build_measurement_with_maps(maps, mask))
    torch.testing.assert_close(g[0, 0], expected.float(), atol=0, rtol=1e-4)


@pytest.mark.parametrize("sets", [1, 2])
@pytest.mark.parametrize(("pattern", "tolerance"), [("random", 1e-4), ("variable_density_2d", 0.2)])
def test_g_factor_matches_dense_noise_propagation(pattern, tolerance, sets):
    maps = torch.linalg.qr(draw_complex_normal(8, 10, 6, sets)).Q.permute(3, 2, 0, 1).contiguous()
    maps[..., :2, :3] = 0
    mask = create_sampling_mask((8, 10), pattern, 2, 2, create_generator("a"))
    impulses = torch.eye(sets * 80).view(-1, sets, 1, 8, 10)
    matrix = (centred_fft((maps * impulses).sum(1)) * mask).flatten(1).T
    solver = torch.linalg.solve(matrix.mH @ matrix + 0.05 * torch.eye(sets * 80), matrix.mH)
    expected = (solver.abs().square().sum(1).view(sets, 8, 10).mean(0) / 2).sqrt()
    g = compute_g_factor(build_measurement_with_maps(maps, mask), weight=0.05, cg_steps=10)[0, 0]
    torch.testing.assert_close(g, expected, atol=0, rtol=tolerance)
    assert (g.sum() / expected.sum()).item() == pytest.approx(1, rel=0.02)
