"""The dictionary family: every learner with every coder, single and coupled."""

from functools import cache, partialmethod
from itertools import product
from typing import get_args

import pytest
import torch
from torch.nn import functional

from ddl_torch.data.phantoms import generate_phantom
from ddl_torch.errors import InputError
from ddl_torch.evaluation.metrics import Scoring
from ddl_torch.io import read_scan
from ddl_torch.methods import build_method, load_checkpoint, load_model, save_checkpoint
from ddl_torch.methods.dictionary.patch_coder import CoderName
from ddl_torch.methods.dictionary.patch_grid import PaddedPatchGrid, map_patches_linearly
from ddl_torch.networks import Lista
from ddl_torch.operators import Patches, resize
from ddl_torch.sparse import Learner
from ddl_torch.tasks import Denoise, DenoiseMeasurement, Inpaint, Seed, SuperResolution

SR_TASK, DENOISE_TASK = SuperResolution(scale=2), Denoise(noise=0.06)
PAIR_SETTINGS = {"atoms": 32, "patch": 4, "sparsity": 3, "ksvd_rounds": 3, "training_patches": 4000}
SINGLE_SETTINGS = PAIR_SETTINGS | {"atoms": 25, "training_patches": 1500}
LEARNER_CODER_CASES = list(product(get_args(Learner), get_args(CoderName)))


@pytest.fixture(autouse=True)
def _shorten_lista_training(monkeypatch):
    monkeypatch.setattr(Lista, "fit", partialmethod(Lista.fit, updates=30))


@cache
def get_phantom_example(task, seed, slices=1):
    images = resize(torch.from_numpy(generate_phantom(seed))[:slices, None], (91, 77))
    return simulate_example({"sr": SR_TASK, "denoise": DENOISE_TASK}[task], images)


def simulate_example(task, images):
    seeds = [Seed("a", index) for index in range(len(images))]
    return task.simulate(task.prepare_images(images), torch.ones(len(images)), seeds)


def fit_method(name, task, **settings):
    method = build_method(name, task, settings)
    method.fit([get_phantom_example(task.name, 1, slices=4)], seed=0)
    return method.requires_grad_(False)


def compute_gain_db(method, held_out):
    measurement, target = held_out
    psnr = Scoring().psnr
    return float(
        (psnr(method(measurement), target) - psnr(measurement.reconstruct_direct(), target)).mean()
    )


@pytest.mark.parametrize("coupling", ["regression", "stacked"])
@pytest.mark.parametrize(("learner", "coder"), LEARNER_CODER_CASES)
def test_pair_codes_improve_psnr_for_each_learner_and_coder(learner, coder, coupling):
    settings_overrides = {"learner": learner, "coder": coder, "coupling": coupling, "ista_steps": 8}
    method = fit_method(
        "dual_dictionary",
        SR_TASK,
        **PAIR_SETTINGS,
        **settings_overrides,
        threshold=0.05,
        cg_steps=0,
    )
    gain = compute_gain_db(method, get_phantom_example("sr", 2))
    method.pairs[0].high.zero_()
    assert gain > max(0, compute_gain_db(method, get_phantom_example("sr", 2))) + 0.1


@pytest.mark.parametrize(("learner", "coder"), LEARNER_CODER_CASES)
def test_denoises_with_each_learner_and_coder(learner, coder):
    settings_overrides = {"learner": learner, "coder": coder, "ista_steps": 8}
    method = load_model("dictionary", **SINGLE_SETTINGS, **settings_overrides)
    # Only the codes can preserve fine stripes; subtracting all detail up to the bound removes them.
    striped = simulate_example(
        DENOISE_TASK, get_phantom_example("denoise", 2).target + 0.15 * torch.arange(77.0).sin()
    )
    assert compute_gain_db(method, striped) > 2


@pytest.mark.parametrize("coder", ["linear", "lista"])
def test_checkpoint_stores_fitted_coder(coder, tmp_path):
    method = fit_method("dual_dictionary", SR_TASK, **PAIR_SETTINGS, coder=coder, ista_steps=3)
    save_checkpoint(method, tmp_path / "model.ckpt")
    measurement = get_phantom_example("sr", 2).measurement
    assert torch.equal(load_model(tmp_path / "model.ckpt")(measurement), method(measurement))


@pytest.mark.parametrize(("patch", "stride"), [(4, 1), (6, 2), (5, 2), (7, 3), (3, 3)])
def test_map_patches_linearly_matches_patchwise_product(patch, stride):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(2, 2, 17, 22, generator=generator, dtype=torch.float64)
    matrix = torch.randn(2 * patch**2, 2 * patch**2, generator=generator, dtype=torch.float64)
    patch_grid = PaddedPatchGrid(images.shape, (patch, patch), (stride, stride))
    expected = patch_grid.average(patch_grid(images) @ matrix)
    torch.testing.assert_close(map_patches_linearly(images, matrix, patch, stride), expected)


def test_patch_grid_replicates_borders():
    images = torch.full((1, 1, 7, 12, 9), 3.0)
    assert (PaddedPatchGrid(images.shape, (2, 5, 5), (1, 2, 3))(images) == 3).all()


def test_second_round_improves_psnr():
    one_round, two_rounds = (
        fit_method("dual_dictionary", SR_TASK, **PAIR_SETTINGS, rounds=rounds) for rounds in (1, 2)
    )
    assert (
        compute_gain_db(two_rounds, get_phantom_example("sr", 2))
        > compute_gain_db(one_round, get_phantom_example("sr", 2)) + 0.1
    )


def test_convolutional_lista_matches_filter_bank_ista():
    generator = torch.Generator().manual_seed(0)
    image = torch.randn(1, 1, 14, 10, generator=generator)
    filters = functional.normalize(torch.randn(6, 16, generator=generator), dim=1).view(6, 1, 4, 4)
    overlaps = functional.conv_transpose2d(torch.ones(1, 1, 6, 4), torch.ones(1, 1, 4, 4), stride=2)
    step, maps = torch.linalg.matrix_norm(filters.flatten(1), 2) ** -2, torch.zeros(1, 6, 6, 4)
    for _ in range(5):
        residual = image - functional.conv_transpose2d(maps, filters, stride=2) / overlaps
        maps = functional.softshrink(
            maps + step * functional.conv2d(residual, filters, stride=2), float(0.3 * step)
        )
    grid, lista = Patches((1, 14, 10), 4, 2), Lista(6, 16, 5)
    lista.initialise_as_ista(filters.flatten(1), 0.3)
    codes = lista(
        grid(image)[0], filters.flatten(1), lambda rows: grid(grid.average(rows[None]))[0]
    )
    torch.testing.assert_close(codes, maps[0].flatten(1).T)


def test_tiled_convolutional_prior_matches_single_tile():
    method = fit_method("lista", SR_TASK, **PAIR_SETTINGS, convolutional=True, ista_steps=4)
    image, sigma = torch.rand(1, 1, 331, 40), torch.full((1, 1, 1, 1), 0.01)
    tiled = method.prior(image, sigma, 0)[..., 240:280, :]
    single_tile = method.prior(image[..., 200:320, :], sigma, 0)[..., 40:80, :]
    torch.testing.assert_close(tiled, single_tile)
    patchwise = fit_method("lista", SR_TASK, **PAIR_SETTINGS, ista_steps=4).prior(image, sigma, 0)[
        ..., 240:280, :
    ]
    assert (patchwise - tiled).abs().max() > 1e-3


def test_unrolled_ista_trains_only_thresholds_and_step_sizes():
    lista_settings = {"learn_steps": False, "learn_atoms": False, "tied": True, "ista_steps": 5}
    method = build_method("lista", SR_TASK, PAIR_SETTINGS | lista_settings | {"rounds": 1})
    trained = {name: p.shape for name, p in method.named_parameters() if p.requires_grad}
    assert trained.pop("coders.0.log_thresholds") == (1, 32)
    assert all(shape == (1,) for shape in trained.values())


def test_only_direct_learner_stores_patches_and_warns():
    measurement = get_phantom_example("sr", 1, slices=4).measurement
    for learner, stores_patches in (("direct", True), ("ksvd", False)):
        method = fit_method(
            "dual_dictionary", SR_TASK, **PAIR_SETTINGS, learner=learner, coupling="stacked"
        )
        pair, image = method.pairs[0], measurement.reconstruct_direct()
        patches = PaddedPatchGrid(image.shape, (4, 4), (2, 2))(image).flatten(0, 1)
        cosines = pair.low @ functional.normalize(patches @ pair.whitening).T
        assert (cosines.abs().amax(1).median() > 0.99999) == stores_patches
        assert bool(method.get_privacy_warnings()) == stores_patches


def test_rejects_too_many_atoms_for_regression():
    with pytest.raises(InputError, match="coupling=stacked"):
        build_method("dual_dictionary", SR_TASK, {"atoms": 50_000, "learner": "direct"})


def test_learned_atoms_outperform_dct_on_texture():
    y, x = torch.meshgrid(torch.arange(97.0), torch.arange(83.0), indexing="ij")
    stripes = 0.5 + 0.2 * torch.sin(0.9 * x + 0.7 * y).sign()
    held_out = simulate_example(DENOISE_TASK, stripes[None, None])
    learned, fixed = (load_model("dictionary", source=s, atoms=64) for s in ("image", "dct"))
    assert compute_gain_db(learned, held_out) > compute_gain_db(fixed, held_out) + 2


def test_adaptive_dictionary_is_stateless():
    method, measurement = (
        load_model("dictionary", **SINGLE_SETTINGS),
        get_phantom_example("denoise", 2).measurement,
    )
    first_output = method(measurement)
    method(get_phantom_example("denoise", 3).measurement)
    assert torch.equal(method(measurement), first_output)
    assert method.count_parameters() == 0


def test_training_source_requires_fit_and_stores_atoms(tmp_path):
    with pytest.raises(InputError, match="must be trained"):
        load_model("dictionary", source="training")
    method = fit_method("dictionary", DENOISE_TASK, **SINGLE_SETTINGS, source="training")
    save_checkpoint(method, tmp_path / "model.ckpt")
    stored, dct_method = (
        load_checkpoint(tmp_path / "model.ckpt"),
        load_model("dictionary", **SINGLE_SETTINGS),
    )
    assert torch.equal(stored.atoms, method.atoms)
    assert (stored.atoms - dct_method.atoms).abs().max() > 0.1
    assert compute_gain_db(stored, get_phantom_example("denoise", 2)) > 3


def test_3d_blocks_outperform_patches_on_identical_slices():
    volume = simulate_example(
        DENOISE_TASK, get_phantom_example("denoise", 2).target.expand(6, -1, -1, -1)
    )
    patch_method, block_method = (
        load_model("dictionary", patch=4, atoms=100, depth=depth) for depth in (1, 4)
    )
    assert compute_gain_db(block_method, volume) > compute_gain_db(patch_method, volume) + 1


@pytest.mark.parametrize("size", [(1, 1), (3, 50), (9, 7)])
def test_preserves_mean_of_image_smaller_than_block(size):
    measurement, _ = simulate_example(DENOISE_TASK, torch.full((1, 1, *size), 0.4))
    image = load_model("dictionary", depth=2)(measurement)
    assert image.shape[2:] == size
    assert abs(image.mean() - measurement.data.mean()) < 0.03


def test_blocks_use_per_slice_sigma_regardless_of_chunking():
    clean = get_phantom_example("denoise", 2).target[..., 20:60, 10:45].repeat(21, 1, 1, 1)
    sigmas = torch.tensor([0.0] * 12 + [0.02, 0.05, 0.1] * 3).reshape(-1, 1, 1, 1)
    noisy = clean + sigmas * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    method = load_model("dictionary", source="dct", patch=4, atoms=100, depth=3)
    full_volume = method(DenoiseMeasurement.from_images(noisy, noise=sigmas))
    errors = (full_volume - clean).std((1, 2, 3), keepdim=True)
    assert (errors < 0.8 * sigmas + 2e-4).all()
    sub_volume = method(DenoiseMeasurement.from_images(noisy[11:], noise=sigmas[11:]))
    torch.testing.assert_close(sub_volume[2:], full_volume[13:], atol=1e-3, rtol=0)


def test_noisy_inpainting_outperforms_tv():
    held_out = simulate_example(Inpaint(noise=0.05), get_phantom_example("denoise", 2).target)
    assert (
        compute_gain_db(load_model("dictionary"), held_out)
        > compute_gain_db(load_model("tv"), held_out) + 1
    )


def test_rejects_too_few_training_patches():
    with pytest.raises(InputError, match="cannot come from training_patches"):
        load_model("dictionary", learner="direct", atoms=50_000)
    with pytest.raises(InputError, match="too few training patches exceed the noise bound"):
        fit_method("dictionary", DENOISE_TASK, source="training", training_patches=260)


def test_rejects_undercomplete_dictionary():
    with pytest.raises(InputError, match="cannot span blocks of 512 pixels"):
        load_model("dictionary", depth=8)


def test_ksvd_denoising_outperforms_dct_and_tv_on_photograph(real_data):
    image = torch.from_numpy(next(read_scan(real_data / "sr/Set14/barbara.png").slices()))
    held_out = simulate_example(Denoise(noise=25 / 255), image[None, None, 200:456, 300:556] / 255)
    learned, fixed = (load_model("dictionary", source=source) for source in ("image", "dct"))
    assert compute_gain_db(learned, held_out) > compute_gain_db(fixed, held_out) + 0.3
    assert compute_gain_db(learned, held_out) > compute_gain_db(load_model("tv"), held_out) + 1
