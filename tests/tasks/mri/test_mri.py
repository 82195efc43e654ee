from typing import get_args

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from ddl_torch.data.augmentation import augment_kspace
from ddl_torch.errors import InputError
from ddl_torch.operators import Sense, centred_fft, centred_ifft, crop_or_pad
from ddl_torch.tasks import Mri, MriMeasurement, Seed
from ddl_torch.tasks.base import create_generator
from ddl_torch.tasks.mri.coil_compression import CoilCompression
from ddl_torch.tasks.mri.coils import simulate_sensitivity_maps
from ddl_torch.tasks.mri.espirit import espirit
from ddl_torch.tasks.mri.sampling_masks import (
    SamplingPattern,
    create_sampling_mask,
    infer_sampling_mask,
)
from ddl_torch.tasks.mri.self_supervision import is_undersampled, split_samples

PATTERNS = get_args(SamplingPattern)


def test_acs_lines_lower_true_acceleration_of_regular_mask():
    mask = create_sampling_mask((40, 368), "regular", 4, 29, create_generator(0))
    assert 1 / float(mask.float().mean()) == pytest.approx(3.23, abs=0.005)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_acceleration_one_gives_full_mask(pattern):
    assert create_sampling_mask((31, 45), pattern, 1, 8, create_generator(0)).all()


@pytest.mark.parametrize("pattern", PATTERNS[1:])
def test_random_masks_have_exact_sample_count_and_acs(pattern):
    mask = create_sampling_mask((61, 100), pattern, 4, 11, create_generator(0))
    assert mask.sum() == 61 * 25
    assert mask[25:36, 45:56].all()
    with pytest.raises(InputError, match="lower one"):
        create_sampling_mask((61, 100), pattern, 20, 24, create_generator(0))


def test_inferred_mask_includes_padding_but_not_partial_fourier():
    padded = crop_or_pad(torch.ones(1, 2, 20, 20, dtype=torch.complex64), (20, 40))
    assert infer_sampling_mask(padded).all()
    padded[..., 20:] = 1
    assert infer_sampling_mask(padded)[0, 0, 0].tolist() == [False] * 10 + [True] * 30


def test_espirit_recovers_maps_and_image_phase(create_body_phantom):
    image = create_body_phantom((75, 62))[0, 0]
    maps = simulate_sensitivity_maps((75, 62), 6, create_generator(0))
    phase = torch.exp(1j * torch.linspace(-1, 2, 62))
    calibration = crop_or_pad(centred_fft(maps * image * phase), (24, 24))
    overlap = (espirit(calibration[None], (75, 62))[0, 0].conj() * maps * phase).sum(0)[image > 0]
    assert overlap.abs().min() > 0.995
    assert overlap.angle().abs().mean() < 0.03


def test_map_support_includes_tissue_far_from_surface_coils():
    y, x = torch.meshgrid(torch.linspace(-1, 1, 75), torch.linspace(-1, 1, 62), indexing="ij")
    radius, coils = torch.hypot(x, y), torch.linspace(-0.8, 0.8, 6)[:, None, None]
    maps = torch.exp(3j * coils) * (0.05 + (x - coils) ** 2 + (y - 0.9) ** 2) ** -1.5
    images = maps * torch.sigmoid(40 * (0.7 - radius))
    noise = 1e-3 * torch.randn(images.shape, dtype=images.dtype, generator=create_generator(0))
    measurement = MriMeasurement.from_kspace((centred_fft(images) + noise)[None])
    expected = images.norm(dim=0)
    assert expected[radius < 0.65].min() < 0.02 * expected.max()
    ratios = measurement.combine_channels(measurement.reconstruct_direct())[0, 0].abs() / expected
    assert (ratios[radius < 0.65] - 1).abs().max() < 0.05
    assert not measurement.operator.maps[..., :3, :3].any()


def test_measurement_ignores_values_outside_mask(create_body_phantom):
    kspace, mask, _ = Mri(calibration=12).acquire(create_body_phantom(), [Seed("a")])
    clean = MriMeasurement.from_kspace(kspace, mask)
    corrupted = MriMeasurement.from_kspace(torch.where(mask, kspace, 1e3), mask)
    assert torch.equal(clean.operator.maps, corrupted.operator.maps)
    for name in ("data", "scale", "noise"):
        assert torch.equal(getattr(clean, name), getattr(corrupted, name))


def test_infers_mask_and_noise_from_kspace(create_body_phantom):
    kspace, mask, _ = Mri(noise=0.1).acquire(create_body_phantom((90, 75)), [Seed("a")])
    measurement = MriMeasurement.from_kspace(kspace)
    assert torch.equal(measurement.operator.mask.bool().expand_as(mask), mask)
    assert float(measurement.noise) == pytest.approx(0.1, rel=0.15)


def test_mask_depends_on_scan_seed_only(create_body_phantom):
    task = Mri(mask="random", acceleration=2, calibration=8)
    _, masks, _ = task.acquire(
        create_body_phantom().expand(3, -1, -1, -1), [Seed("a"), Seed("a", 1), Seed("b")]
    )
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[0], masks[2])


def test_rejects_kspace_without_acs(create_body_phantom):
    kspace = centred_fft(create_body_phantom().expand(1, 2, -1, -1))
    kspace[..., ::2] = 0
    with pytest.raises(InputError, match="centre of k-space"):
        MriMeasurement.from_kspace(kspace)


@pytest.mark.parametrize(("acceleration", "acs_size"), [(4, 26), (8, 13)])
def test_equispaced_mask_matches_fastmri_acs_and_spacing(acceleration, acs_size):
    lines = create_sampling_mask((320, 320), "equispaced", acceleration, None, create_generator(0))[
        0
    ]
    assert lines.sum() == 320 // acceleration
    assert lines[160 - acs_size // 2 : 160 - acs_size // 2 + acs_size].all()
    gaps = lines[: 160 - acs_size // 2].nonzero()[:, 0].diff()
    assert gaps.max() - gaps.min() <= 1


def test_poisson_disc_mask_has_no_adjacent_outer_samples():
    def count_adjacent_pairs(pattern):
        mask = create_sampling_mask((120, 120), pattern, 8, 12, create_generator(0))
        points = mask[:40].nonzero().numpy()
        return len(KDTree(points).query_pairs(1.5))

    assert count_adjacent_pairs("poisson") == 0 < count_adjacent_pairs("variable_density_2d")


@pytest.mark.parametrize("size", [(64, 48), (65, 97)])
def test_maps_are_aligned_with_image_grid(create_body_phantom, size):
    """A phase ramp of one cycle across the field of view exposes any shift of the maps."""
    y, x = ((torch.arange(n) - n // 2) / n for n in size)
    phase_cycles = torch.broadcast_tensors(0 * x, x, y[:, None])
    maps, image = (
        torch.exp(2j * torch.pi * torch.stack(phase_cycles)) / 3**0.5,
        create_body_phantom(size)[0, 0],
    )
    estimated_maps = espirit(crop_or_pad(centred_fft(maps * image), (24, 24))[None], size)[0, 0]
    phase_error = (estimated_maps[1:] * estimated_maps[0].conj() * maps[1:].conj()).angle()[
        :, image > 0
    ]
    assert phase_error.mean(1).abs().max() < 0.1 * torch.pi / max(size)


def test_separate_calibration_maps_absorb_image_phase(create_body_phantom):
    maps, image = (
        simulate_sensitivity_maps((64, 60), 6, create_generator(0)),
        create_body_phantom((64, 60))[0, 0],
    )
    reference = crop_or_pad(crop_or_pad(centred_fft(maps * image.sqrt()), (24, 24)), (64, 60))
    kspace = centred_fft(maps * image * torch.exp(1j * torch.linspace(0, 3, 60)))
    kspace[..., 1::2] = 0
    measurement = MriMeasurement.from_kspace(kspace[None], reference=reference[None])
    solution = measurement.data_term.apply_prox(
        0 * measurement.reconstruct_direct(), 1e-4, steps=30
    )
    assert (solution - image).norm() < 0.03 * image.norm()


def test_whitening_decorrelates_noise_and_ignores_dead_coil():
    mixing = torch.randn(4, 4, dtype=torch.complex64, generator=create_generator(0))
    mixing[2] = 0
    noise = mixing @ torch.randn(4, 40_000, dtype=torch.complex64, generator=create_generator(1))
    noise = noise.view(4, 200, 200)
    whiten = CoilCompression.from_kspace(noise, (mixing @ mixing.mH).numpy(), 16)
    powers = np.linalg.eigvalsh(np.cov(whiten(noise).flatten(1).numpy()))
    np.testing.assert_allclose(powers / powers[-1], [0, 1, 1, 1], atol=0.04)
    torch.testing.assert_close(whiten.apply_inverse(whiten(noise)), noise, atol=1e-4, rtol=0)


@pytest.mark.parametrize("pattern", ["regular", "poisson"])
def test_held_out_samples_are_disjoint_and_outside_acs(create_body_phantom, pattern):
    kspace, mask, _ = Mri(mask=pattern, acceleration=3, calibration=10).acquire(
        create_body_phantom(), [Seed("a")]
    )
    retained, held_out = split_samples(MriMeasurement.from_kspace(kspace), 0.3, create_generator(0))
    assert torch.equal(retained.operator.mask ^ held_out.operator.mask, mask)
    assert torch.equal(retained.data + held_out.data, kspace)
    assert not crop_or_pad(held_out.operator.mask, (10, 10)).any()
    assert 0.1 < held_out.operator.mask.sum() / mask.sum() < 0.3
    assert (held_out.operator.mask.all(2) == held_out.operator.mask.any(2)).all() == (
        pattern == "regular"
    )


def test_is_undersampled_requires_interior_gaps():
    y, x = torch.meshgrid(torch.arange(64) - 32, torch.arange(64) - 32, indexing="ij")
    for full in (x > -9, torch.hypot(1.0 * y, 1.0 * x) < 32, (x > -9) & (y > -12)):
        assert not is_undersampled(full[None, None])
    assert is_undersampled(create_sampling_mask((64, 64), "regular", 2, 24, None)[None, None])


@pytest.mark.parametrize("size", [(8, 6), (7, 9)])
def test_kspace_augmentation_flips_coil_images(size):
    images = torch.randn(2, *size, dtype=torch.complex64, generator=create_generator(0))
    # Flip about pixel n // 2, which for an even side wraps the first pixel around.
    flipped_rows, flipped_columns = ((2 * (n // 2) - torch.arange(n)) % n for n in size)
    variants = [
        images,
        images[:, flipped_rows],
        images[..., flipped_columns],
        images[:, flipped_rows][..., flipped_columns],
    ]
    observed_variants = set()
    for seed in range(20):
        kspace = augment_kspace(
            centred_fft(images).numpy(), create_generator(seed), flips=True, transposes=False
        )
        result = centred_ifft(kspace[0])
        (variant,) = (
            n for n, variant in enumerate(variants) if torch.allclose(result, variant, atol=1e-5)
        )
        observed_variants.add(variant)
    assert observed_variants == {0, 1, 2, 3}


def test_padded_map_sets_have_unit_norm():
    generator = torch.Generator().manual_seed(0)
    random_matrices = torch.randn(20, 24, 4, 2, dtype=torch.complex64, generator=generator)
    maps = torch.linalg.qr(random_matrices).Q.permute(3, 2, 0, 1)[None]
    ones = torch.ones(1, 1, 1, 1)
    operator = Sense(maps, torch.ones(1, 1, 20, 24, dtype=torch.bool))
    padded = MriMeasurement(maps[:, 0], operator, scale=ones, noise=ones).pad_kspace(6)
    norms = torch.linalg.matrix_norm(padded.operator.maps[0].permute(2, 3, 0, 1), 2)
    assert float(norms.max()) == pytest.approx(1, abs=1e-4)


def test_kspace_padding_round_trip_preserves_image(create_body_phantom):
    kspace, _, clean = Mri(acceleration=1, noise=0, resolution=0.5).acquire(
        create_body_phantom((96, 90)), [Seed("a")]
    )
    measurement = MriMeasurement.from_kspace(kspace)
    padded = measurement.pad_kspace(6)
    assert padded.data.shape[2:] == (48 + 12, 45 + 12)
    image = measurement.crop_solution(padded.reconstruct_direct(), padded)
    assert (measurement.operator.expand_coils(image) - clean).norm() < 0.03 * clean.norm()


def test_half_field_of_view_equals_every_second_line(create_body_phantom):
    image, seeds = create_body_phantom((40, 48)), [Seed("a")]
    full, _, _ = Mri(acceleration=1, noise=0).acquire(image, seeds)
    aliased, _, _ = Mri(acceleration=1, noise=0, field=0.5).acquire(image, seeds)
    torch.testing.assert_close(aliased, 2**0.5 * full[..., ::2], atol=1e-5, rtol=0)
