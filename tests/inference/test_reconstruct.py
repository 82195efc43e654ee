import inspect
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import ddl_torch
from ddl_torch import reconstruct
from ddl_torch.errors import InputError
from ddl_torch.inference.infer import infer
from ddl_torch.inference.mri.options import KspaceOptions
from ddl_torch.io import SinogramOptions
from ddl_torch.messages import DataWarning
from ddl_torch.operators import (
    ConeBeam,
    FanBeam,
    Operator,
    ParallelBeam,
    Projector,
    centred_fft,
)
from ddl_torch.tasks import Measurement, MriMeasurement

GRID = {"size": (36, 40), "detectors": 64, "pixel_mm": 0.9}
FULL_TURN = np.arange(72) * np.pi / 36
SOURCE = {"source_to_axis_mm": 120, "source_to_detector_mm": 180, "detector_mm": 1.4}
GEOMETRIES = {
    "parallel": ParallelBeam(angles=np.arange(60) * np.pi / 60, offset_mm=1.5, **GRID),
    "fan": FanBeam(angles=FULL_TURN, **GRID, **SOURCE),
    "cone": ConeBeam(angles=FULL_TURN, slices=5, detector_rows=9, row_mm=1.4, **GRID, **SOURCE),
}
ignore_training_range = pytest.mark.filterwarnings("ignore:.*but training covered")


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def volume(create_body_phantom):
    """(3, 45, 38) noisy images from 0 to about 1."""
    clean = torch.cat([create_body_phantom(seed=seed) for seed in range(3)])[:, 0].numpy()
    return clean + np.random.default_rng(0).normal(0, 0.02, clean.shape).astype(np.float32)


@pytest.fixture
def mri_scan(create_body_phantom):
    """A complex (48, 40) image, its (6, 48, 40) maps of unit power, and their full k-space."""
    y, x = np.meshgrid(np.linspace(-1, 1, 48), np.linspace(-1, 1, 40), indexing="ij")
    offsets = x + 1j * y - 1.4 * np.exp(2j * np.pi * np.arange(6) / 6)[:, None, None]
    maps = offsets.conj() / abs(offsets) ** 3
    maps /= np.linalg.norm(maps, axis=0)
    image = create_body_phantom((48, 40))[0, 0].numpy() * np.exp(1j * (1 + x))
    return image, maps, centred_fft(torch.from_numpy(maps * image)).numpy().astype(np.complex64)


def undersample(kspace, calibration_count=12):
    columns = np.arange(kspace.shape[-1]) - kspace.shape[-1] // 2
    return kspace * ((columns % 2 == 0) | (abs(columns + 0.5) < calibration_count / 2))


def create_noise(shape, sigma):
    parts = np.random.default_rng(0).normal(0, sigma / np.sqrt(2), (2, *shape))
    return (parts[0] + 1j * parts[1]).astype(np.complex64)


def project_phantom(body, geometry):
    images = 0.04 * body(geometry.size)
    if isinstance(geometry, ConeBeam):
        images = images[:, :, None] * torch.tensor([0, 0.5, 1, 1, 0])[:, None, None]
    sinogram = Projector(geometry)(images)[0, 0].numpy()
    return sinogram + np.random.default_rng(0).normal(0, 0.002, sinogram.shape).astype(np.float32)


def infer_array(method, array, **options):
    np.save("input.npy", array)
    infer(ddl_torch.load(method), "input.npy", "output.npy", **options)
    return np.load("output.npy")


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def test_import_is_lazy_and_signature_is_available():
    code = "import sys, ddl_torch; assert 'reconstruct' in dir(ddl_torch); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "torch" not in modules
    assert list(inspect.signature(reconstruct).parameters)[:3] == ["data", "method", "geometry"]
    assert not hasattr(ddl_torch, "reconstruction")


@ignore_training_range
@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("sr-vdsr", {"scale": 2}),
        ("bicubic", {"scale": 1.5, "units": "hu"}),
        ("denoise-unet", {}),
        ("tv", {"task": "denoise", "noise": 0.05}),
        ("tv", {"blur": 1.0}),
    ],
)
def test_images_equal_infer(volume, method, options):
    expected = infer_array(method, volume, **options)
    options = {name.replace("noise", "noise_sigma"): value for name, value in options.items()}
    np.testing.assert_array_equal(reconstruct(volume, method, **options), expected, strict=True)


def test_mask_and_psf_arrays_equal_their_files(volume):
    mask, psf = np.zeros(volume.shape[1:], bool), np.ones((1, 3))
    mask[10:16, 12:20] = True
    np.save("mask.npy", mask)
    np.save("psf.npy", psf)
    expected = infer_array("tv", volume, blur="psf.npy")
    np.testing.assert_array_equal(reconstruct(volume, "tv", blur=psf), expected)
    volume[:, mask] = np.nan
    expected = infer_array("tv", volume, mask="mask.npy")
    np.testing.assert_array_equal(reconstruct(volume, "tv", mask=torch.tensor(mask)), expected)


def test_colour_image_equals_infer_on_png(volume):
    photo = (255 * volume.transpose(1, 2, 0).clip(0, 1)).astype(np.uint8)
    Image.fromarray(photo).save("photo.png")
    infer(ddl_torch.load("sr-vdsr"), "photo.png", "large.png", scale=2)
    with Image.open("large.png") as expected:
        result = reconstruct(photo, "sr-vdsr", scale=2)
        np.testing.assert_array_equal(result.clip(0, 255).round(), expected)


def test_warns_of_stuck_pixels_without_modifying_input(volume):
    volume[1, 20, 20] = 1e4
    original = volume.copy()
    with pytest.warns(DataWarning, match="stuck pixels") as record:
        assert reconstruct(volume, "bicubic").max() < 2
    assert record[0].filename == __file__
    np.testing.assert_array_equal(volume, original)
    assert reconstruct(volume, "bicubic", keep_stuck_pixels=True).max() > 1e3


@ignore_training_range
@pytest.mark.parametrize(
    ("beam", "method"),
    [("parallel", "ct-modl"), ("parallel", "fbp"), ("fan", "tv"), ("cone", "fbp"), ("cone", "cg")],
)
def test_sinogram_with_dead_bin_equals_infer(create_body_phantom, beam, method):
    geometry = GEOMETRIES[beam]
    sinogram = project_phantom(create_body_phantom, geometry)
    sinogram[..., 25] = 6
    original = sinogram.copy()
    stored = {name: value for name, value in vars(geometry).items() if name != "angles"}
    rows_first = sinogram.swapaxes(0, 1) if beam == "cone" else sinogram
    np.savez("scan.npz", sinogram=rows_first, angles_deg=np.degrees(geometry.angles), **stored)
    dose = {"water_per_mm": 0.02, "photons": 1e5}
    with pytest.warns(DataWarning, match="faulty rays"):
        infer(ddl_torch.load(method), "scan.npz", "output.npy", sinogram=SinogramOptions(**dose))
    with pytest.warns(DataWarning, match="faulty rays.*keep_bad_rays=True"):
        result = reconstruct(sinogram, method, geometry=geometry, **dose)
    assert result.shape == geometry.image_shape
    np.testing.assert_array_equal(result, np.load("output.npy"), strict=True)
    np.testing.assert_array_equal(sinogram, original)


def test_sinogram_keeps_leading_axes(create_body_phantom):
    geometry = GEOMETRIES["parallel"]
    sinogram = project_phantom(create_body_phantom, geometry)
    image = reconstruct(sinogram, "fbp", geometry=geometry)
    assert (
        compute_relative_error(image, 0.04 * create_body_phantom(geometry.size)[0, 0].numpy()) < 0.2
    )
    for leading_shape in [(1,), (3,), (2, 1), (2, 3)]:
        gains = 1 + np.arange(np.prod(leading_shape)).reshape(*leading_shape, 1, 1) / 10
        result = reconstruct(gains * sinogram, "fbp", geometry=geometry)
        np.testing.assert_allclose(result, (gains * image).astype("f4"), atol=1e-6, strict=True)


@pytest.mark.parametrize("angles", [np.arange(60) * 1.9416, np.linspace(0, 0.1, 60)])
@pytest.mark.filterwarnings("ignore:the data residual")
def test_radians_are_not_reinterpreted(create_body_phantom, spy, angles):
    geometry, method = replace(GEOMETRIES["parallel"], angles=angles), spy()
    reconstruct(project_phantom(create_body_phantom, geometry), method, geometry=geometry)
    np.testing.assert_allclose(method.measurements[0].operator.geometry.angles, angles)


def test_guide_array_equals_its_file(create_body_phantom, spy):
    geometry, method = GEOMETRIES["parallel"], spy()
    method.guided = True
    sinogram, guide = (
        project_phantom(create_body_phantom, geometry),
        300 * create_body_phantom(geometry.size)[0, 0].numpy(),
    )
    with pytest.raises(InputError, match="needs a guide"):
        reconstruct(sinogram, method, geometry=geometry)
    reconstruct(sinogram, method, geometry=geometry, guide=guide, device="cpu")
    np.save("guide.npy", guide)
    np.savez("scan.npz", sinogram=sinogram, angles_deg=np.arange(60) * 3, detector_mm=1, **GRID)
    options = SinogramOptions(offset_mm=geometry.offset_mm)
    infer(method, "scan.npz", "output.npy", sinogram=options, guide="guide.npy", device="cpu")
    from_array, from_file = (measurement.guide for measurement in method.measurements)
    assert from_array.max() > 0.5
    assert torch.equal(from_array, from_file)


def test_counts_need_flats(create_body_phantom):
    geometry = GEOMETRIES["parallel"]
    sinogram = project_phantom(create_body_phantom, geometry)
    counts = 100 + 5e4 * np.exp(-sinogram)
    with pytest.raises(InputError, match=r"raw counts; give flats=ARRAY .* flats=50\d+.*'none'"):
        reconstruct(counts, "fbp", geometry=geometry)
    expected = reconstruct(sinogram, "fbp", geometry=geometry)
    for flats in (50100, np.full((3, 64), 50100)):
        result = reconstruct(counts, "fbp", geometry=geometry, flats=flats, darks=100)
        np.testing.assert_allclose(result, expected, atol=1e-5)


@ignore_training_range
@pytest.mark.parametrize("method", ["zero_filled", "grappa", "l1_espirit", "mri-modl"])
def test_kspace_with_spike_equals_infer(mri_scan, method):
    kspace = undersample(mri_scan[2] + create_noise((6, 48, 40), 0.003))
    kspace[:, 5, 8] = 4
    original = kspace.copy()
    with pytest.warns(DataWarning, match="spikes"):
        expected = infer_array(method, kspace)
    with pytest.warns(DataWarning, match="spikes"):
        np.testing.assert_array_equal(reconstruct(kspace, method), expected, strict=True)
    np.testing.assert_array_equal(kspace, original)


def test_keep_kspace_disables_spike_replacement_and_padding(mri_scan):
    kspace = mri_scan[2][:, 12:].copy()
    kspace[:, 30, 8] = 4
    with pytest.warns(DataWarning, match="; keep_kspace=True turns this off") as records:
        assert reconstruct(kspace, "zero_filled").shape == (48, 40)
    assert len(records) == 2
    with pytest.warns(DataWarning, match="not padded"):
        result = reconstruct(kspace, "zero_filled", keep_kspace=True)
    coil_images = np.fft.fftshift(np.fft.ifft2(kspace, norm="ortho"), (1, 2))
    assert compute_relative_error(result, np.linalg.norm(coil_images, axis=0)) < 1e-4


def test_kspace_options_equal_infer(mri_scan):
    kspace = undersample(mri_scan[2]).transpose(1, 2, 0)
    options = KspaceOptions(sets=2, complex=True)
    expected = infer_array("sense", kspace, axes="y,x,coil", kspace=options)
    result = reconstruct(kspace, "sense", axes="y,x,coil", sets=2, keep_phase=True)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(
    ("index", "leading_shape"), [(0, ()), (slice(0, 1), ()), (None, (1,)), ([[0, 1]] * 3, (3,))]
)
def test_kspace_keeps_slice_axis(mri_scan, index, leading_shape):
    assert reconstruct(mri_scan[2][index], "zero_filled").shape == (*leading_shape, 48, 40)


@pytest.mark.parametrize("map_scale", [1, 1e-60, 1e4j])
@pytest.mark.parametrize("noise_covariance", [None, np.diag([1, 1, 9, 4, 2, 1]) + 0.5])
def test_sensitivity_maps_replace_calibration_lines(mri_scan, map_scale, noise_covariance):
    image, maps, kspace = mri_scan
    kspace = undersample(kspace, 0)
    with pytest.raises(InputError, match=r"^data: .*calibration needs[^-]*\(axes\)"):
        reconstruct(kspace, "sense")
    result = reconstruct(
        kspace,
        "sense",
        sensitivity_maps=map_scale * maps,
        noise_covariance=noise_covariance,
        noise_sigma=0,
        keep_phase=True,
    )
    assert compute_relative_error(result * np.sign(map_scale), image) < 0.01


def test_spike_search_with_sensitivity_maps_needs_calibration_lines():
    image = torch.zeros(64, 64)
    image[20:50, 15:40] = 1
    maps = torch.exp(0.05j * torch.arange(4)[:, None, None] * torch.arange(64)).expand(4, 64, 64)
    kspace = centred_fft(maps * image / 2).numpy()
    result = reconstruct(undersample(kspace, 0), "sense", sensitivity_maps=maps, noise_sigma=0)
    assert compute_relative_error(result, image.numpy()) < 0.01
    kspace[:, 5, 8] = 4
    with pytest.warns(DataWarning, match="spikes"):
        reconstruct(undersample(kspace), "sense", sensitivity_maps=maps)


def test_each_slice_uses_its_sensitivity_maps(mri_scan):
    image, maps, kspace = mri_scan
    kspace = undersample(np.stack([kspace, kspace[::-1]]), 0)
    result = reconstruct(kspace, "sense", sensitivity_maps=np.stack([maps, maps[::-1]]))
    assert compute_relative_error(result, np.stack([abs(image)] * 2)) < 0.02


def test_intensity_scale_does_not_depend_on_calibration_lines(mri_scan):
    _, maps, kspace = mri_scan
    full, sparse = (
        MriMeasurement.from_kspace(torch.from_numpy(samples)[None], sensitivity_maps=maps)
        for samples in (kspace, undersample(kspace, 0))
    )
    assert float(sparse.scale) == pytest.approx(float(full.scale), rel=0.1)


def test_noise_sigma_and_covariance_describe_the_whitened_coils(mri_scan, spy):
    gains = np.array([1, 1, 1, 1, 2, 8], np.float32)
    noise = gains[:, None, None] * create_noise((6, 48, 40), 2)
    kspace, method = 1000 * mri_scan[2] + noise, spy()
    reconstruct(kspace, method, noise_sigma=noise.std(), noise_covariance=np.diag(gains**2))
    (measurement,) = method.measurements
    peak = abs(kspace.view(np.float32)).max()
    sigmas = measurement.coil_compression(torch.from_numpy(noise / peak)).flatten(1).std(1)
    np.testing.assert_allclose(sigmas, float(measurement.noise), rtol=0.05)


def test_from_kspace_compresses_and_restores_coils(mri_scan):
    image, maps, kspace = mri_scan
    repeated = torch.from_numpy(np.tile(kspace, (1, 3, 1, 1)))
    assert MriMeasurement.from_kspace(repeated).data.shape[1] == 18
    maps = np.tile(maps, (3, 1, 1))
    measurement = MriMeasurement.from_kspace(repeated, sensitivity_maps=maps, max_coil_count=6)
    assert measurement.data.shape[1] == 6
    coil_images = measurement.compute_coil_images(measurement.reconstruct_direct())
    assert compute_relative_error(coil_images[0].numpy(), maps * image) < 1e-3


def test_from_kspace_rejects_maps_on_another_device(mri_scan):
    maps = torch.ones(6, 48, 40, device="meta")
    with pytest.raises(InputError, match=r"sensitivity_maps must be on cpu.*got meta"):
        MriMeasurement.from_kspace(torch.from_numpy(mri_scan[2])[None], sensitivity_maps=maps)


@pytest.mark.filterwarnings("ignore:the data residual")
def test_3d_volumes_solved_along_y_stay_apart(mri_scan, spy):
    image, maps, _ = mri_scan
    coil_images = maps[:2, None] * image * np.hanning(16)[:, None, None]
    axes = (-3, -2, -1)
    kspace = np.fft.fftshift(np.fft.fftn(np.fft.ifftshift(coil_images, axes), axes=axes), axes)
    kspace[:, [1, 3, 13]] = 0  # Gaps along z make y the slice axis.
    echoes, method = np.stack([kspace, 1e3 * kspace]), spy(depth=2)
    result = reconstruct(echoes, method, axes="echo,coil,z,y,x")
    assert result.shape == (2, 16, 48, 40)
    single = spy(depth=2)
    reconstruct(kspace, single, axes="coil,z,y,x")
    assert [len(m.data) for m in method.measurements] == 2 * [
        len(m.data) for m in single.measurements
    ]


@pytest.mark.parametrize("leading_shape", [(), (1,), (2, 1)])
def test_operator_keeps_rank_and_equals_measurement(create_body_phantom, leading_shape):
    operator = Operator.from_functions(lambda x: x + x.roll(1, -1), domain_shape=(1, 45, 38))
    batch = operator(create_body_phantom())
    expected = ddl_torch.load("tv")(Measurement.from_operator(batch, operator, 0.01))[0, 0]
    data = batch[0, 0].expand(*leading_shape, -1, -1).numpy()
    result = reconstruct(data, "tv", operator=operator, noise_sigma=0.01)
    assert isinstance(result, np.ndarray)
    np.testing.assert_allclose(result, expected.expand(data.shape), atol=1e-3, strict=True)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_tensor_gives_tensor_on_its_device(volume, device, dtype):
    tensor = torch.tensor(volume, device=device, dtype=dtype)[:, None].mT.requires_grad_()
    result = reconstruct(tensor, "bicubic")
    expected = reconstruct(tensor.float().numpy(force=True), "bicubic")
    assert result.shape == (3, 1, 76, 90)
    torch.testing.assert_close(result, torch.tensor(expected, device=device))


def test_method_is_not_modified(volume, spy):
    modes = []
    method = spy(lambda images: modes.append(method.training) or images)
    method.frozen = torch.nn.Dropout().eval()
    reconstruct(volume, method, device="cpu")
    assert modes == [False]
    assert (method.training, method.frozen.training) == (True, False)


def test_rejects_non_finite_result(volume, spy):
    with pytest.raises(InputError, match="method gave NaN"):
        reconstruct(volume, spy(lambda images: images * torch.nan))


def test_warns_outside_training_range(volume):
    with pytest.warns(DataWarning, match="scale is 6"):
        reconstruct(volume[0, :16, :16], "sr-vdsr", scale=6)


IMAGE, KSPACE = np.ones((20, 24)), np.pad(np.ones((4, 2, 2), complex), [(0, 0), (9, 9), (11, 11)])
CT = {"geometry": GEOMETRIES["parallel"]}
IDENTITY = Operator.from_functions(lambda x: x, domain_shape=(1, 20, 24))


@pytest.mark.parametrize(
    ("data", "method", "arguments", "message"),
    [
        (np.ones(9), "tv", {}, r"data must be \(y, x\).*got shape \(9,\)"),
        (np.ones((0, 9)), "tv", {}, r"data must not be empty"),
        ("scan.npy", "tv", {}, r"data must be an array or tensor.*got str"),
        (torch.ones(9, 9, device="meta"), "tv", {}, r"data must be a dense tensor.*meta"),
        (IMAGE * np.nan, "tv", {}, r"^data .*NaN"),
        (IMAGE, 3, {}, r"method must be a name.*got 3"),
        (IMAGE, "fbp", {}, r"method fbp takes sinograms.*got images"),
        (IMAGE, "mri-modl", {}, r"takes k-space \(complex data\), got images"),
        (IMAGE, "tv", {"device": "cuda:99"}, r"device=cuda:99 is not available"),
        (IMAGE, "tv", {"scale": "2"}, r"scale must be a number, got '2'"),
        (IMAGE, "tv", {"scale": 2, "blur": 1}, r"scale asks for sr and blur asks for deblur"),
        (IMAGE, "tv", {"scale": 2, "noise_sigma": 1}, r"sr takes no noise_sigma"),
        (IMAGE, "tv", {"noise_sigma": -1}, r"noise_sigma must be .* got -1"),
        (IMAGE, "tv", {"task": "inpaint"}, r"inpaint needs mask=ARRAY"),
        (IMAGE, "tv", {"task": "deblur"}, r"deblur needs blur.* an array of"),
        (IMAGE, "tv", {"units": "HU"}, r"units must be one of .* got 'HU'"),
        (IMAGE, "tv", {"blur": np.ones(3)}, r"blur must be .* got shape \(3,\)"),
        (IMAGE, "tv", {"mask": IMAGE.T}, r"mask must have .*\(20, 24\).* got \(24, 20\)"),
        (IMAGE, "tv", {"mask": IMAGE}, r"mask must be zero at the known pixels"),
        (IMAGE, "tv", {"sensitivity_maps": IMAGE}, r"sensitivity_maps applies to k-.*got images"),
        (IMAGE, "tv", {"geometry": {}}, r"geometry must be a ParallelBeam.*got dict"),
        (IMAGE, "tv", CT, r"\(views, bins\) of geometry, \(60, 64\), got shape \(20, 24\)"),
        (IMAGE, "tv", CT | {"scale": 2}, r"scale applies to images.*got sinograms"),
        (IMAGE, "tv", CT | {"guide": IMAGE}, r"method tv takes no guide"),
        (IMAGE, "tv", CT | {"operator": IDENTITY}, r"geometry applies to .*got data with an op"),
        (IMAGE, "tv", {"operator": abs}, r"operator must be an Operator"),
        (IMAGE.T, "tv", {"operator": IDENTITY}, r"data must have .*\(1, 20, 24\).*got \(24, 20\)"),
        (KSPACE, "tv", CT, r"data must be .* real numbers, got ndarray of dtype complex128"),
        (KSPACE[None, None], "tv", {}, r"data must be .*\(coils, y, x\).*\(1, 1, 4, 20, 24\)"),
        (KSPACE, "tv", {"sets": 9}, r"sets=9 must be from 1 to 4"),
        (KSPACE, "tv", {"sensitivity_maps": KSPACE[:3]}, r"\(4, 20, 24\), got \(3, 20, 24\)"),
        (KSPACE, "tv", {"sensitivity_maps": KSPACE[..., 1:]}, r"\(4, 20, 24\), got \(4, 20, 23\)"),
        (KSPACE, "tv", {"sensitivity_maps": 0 * KSPACE}, r"sensitivity_maps must be non-zero"),
        (KSPACE, "tv", {"sensitivity_maps": KSPACE * np.nan}, r"sensitivity_maps must be finite"),
        (KSPACE, "tv", {"sensitivity_maps": KSPACE, "sets": 2}, r"sets must be 1 or None"),
        (KSPACE, "grappa", {"sensitivity_maps": KSPACE}, r"grappa uses no sensitivity_maps"),
        (KSPACE, "tv", {"noise_covariance": np.eye(3)}, r"shape \(4, 4\) .* got \(3, 3\)"),
        (KSPACE, "tv", {"noise_covariance": np.tri(4)}, r"noise_covariance must be Hermitian"),
        (KSPACE, "tv", {"noise_covariance": -np.eye(4)}, r"must be positive semi-definite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejects_invalid_argument(data, method, arguments, message):
    with pytest.raises(InputError, match=message) as error:
        reconstruct(data, method, **arguments)
    assert "--" not in str(error.value)
