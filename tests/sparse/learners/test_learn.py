from functools import partial
from typing import get_args

import pytest
import scipy.fft
import torch
from torch.nn.functional import normalize

from ddl_torch.errors import InputError
from ddl_torch.sparse import fista, omp
from ddl_torch.sparse.learners import (
    Coupling,
    Learner,
    dct_dictionary,
    learn_dictionary,
    learn_pair,
)

LEARNERS, ALTERNATING_LEARNERS = get_args(Learner), ["ksvd", "exact_ksvd", "mod"]


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def draw_normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, generator=create_generator(seed))


def compute_cosines(first, second):
    return (normalize(first, eps=1e-30) @ normalize(second, eps=1e-30).mH).abs()


def count_recovered_atoms(planted, atoms):
    return int((compute_cosines(planted, atoms).amax(1) > 0.99).sum())


@pytest.mark.parametrize("learner", ALTERNATING_LEARNERS)
def test_recovers_44_of_50_planted_atoms_on_average(create_planted_problem, learner):
    counts = []
    for seed in range(3):
        planted, _, signals = create_planted_problem(seed, noise_fraction=0.1)
        learned = learn_dictionary(
            signals, 50, 3, learner=learner, rounds=80, generator=create_generator()
        )
        counts.append(count_recovered_atoms(planted, learned.atoms))
    assert sum(counts) / 3 >= 44


@pytest.mark.parametrize("learner", ALTERNATING_LEARNERS)
def test_recovers_complex_atoms_with_dense_l1_coder(create_planted_problem, learner):
    planted, _, signals = create_planted_problem(dtype=torch.complex64)
    coder = partial(fista, weight=0.2, steps=8)
    learned = learn_dictionary(
        signals, 50, 3, learner=learner, coder=coder, rounds=20, generator=create_generator()
    )
    assert count_recovered_atoms(planted, learned.atoms) >= 40


def test_small_batches_recover_atoms_in_three_rounds(create_planted_problem):
    planted, codes, _ = create_planted_problem()
    signals = torch.cat(
        [codes[:, torch.randperm(50, generator=create_generator(i))] for i in range(20)]
    )
    learned = learn_dictionary(signals @ planted, 50, 3, rounds=3, generator=create_generator())
    assert count_recovered_atoms(planted, learned.atoms) >= 44


@pytest.mark.parametrize("learner", ALTERNATING_LEARNERS)
def test_resumed_learning_updates_only_used_atoms(learner):
    start = 3 * torch.eye(16)
    true_atom = normalize(start[:1] + 0.3 * start[1:2])
    signals = 5 * draw_normal(1000, 16, seed=1)
    signals[:50] += 200 * true_atom
    coder = partial(omp, sparsity=1, tolerance=50)
    atoms = learn_dictionary(
        signals,
        16,
        1,
        learner=learner,
        coder=coder,
        start=start,
        rounds=3,
        generator=create_generator(),
    ).atoms
    assert compute_cosines(atoms[:1], true_atom) > 0.999
    assert torch.equal(atoms[1:], torch.eye(16)[1:])


@pytest.mark.parametrize("learner", [*ALTERNATING_LEARNERS, "paddle"])
def test_zero_signals_leave_start_atoms_unchanged(learner):
    start = dct_dictionary((4, 4), 25)
    learned = learn_dictionary(
        torch.zeros(9, 16),
        25,
        2,
        learner=learner,
        start=start,
        rounds=2,
        generator=create_generator(),
    )
    torch.testing.assert_close(learned.atoms, start)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("coupling", get_args(Coupling))
@pytest.mark.parametrize("gain", [1e-4, 1e4])
def test_pair_recovers_high_atoms_at_any_scale(create_planted_problem, dtype, coupling, gain):
    planted, codes, low = create_planted_problem(dtype=dtype)
    high_atoms = gain * draw_normal(50, 12, seed=5, dtype=dtype)
    pair = learn_pair(
        low, codes @ high_atoms, 50, 3, coupling=coupling, rounds=30, generator=create_generator()
    )
    errors = (omp(planted, pair.atoms, 1).synthesise(pair.high) - high_atoms).norm(dim=1)
    assert (errors < 0.1 * high_atoms.norm(dim=1)).sum() >= 42


@pytest.mark.parametrize("coupling", get_args(Coupling))
@pytest.mark.parametrize("learner", LEARNERS)
def test_pairs_stay_aligned_through_replacement_and_pruning(learner, coupling):
    low = normalize(draw_normal(30, 16)).repeat(4, 1) * (torch.arange(120) % 7 > 0)[:, None]
    low, start = low + 0.01 * draw_normal(120, 16, seed=1) * low.any(1, keepdim=True), None
    rotation = torch.linalg.qr(draw_normal(16, 16, seed=2)).Q
    if learner == "ksvd":
        start = draw_normal(20, 16, seed=3).repeat(2, 1)
    options = {"learner": learner, "coupling": coupling, "start": start, "rounds": 6}
    pair = learn_pair(low, low @ rotation, 40, 2, generator=create_generator(), **options)
    predicted = omp(low, pair.atoms, 2).synthesise(pair.high)
    coded = omp(low, pair.atoms, 2).synthesise(pair.atoms)
    # A rotation preserves norms, so aligned high atoms fit as well as the low atoms do.
    assert (predicted - low @ rotation).norm() < (coded - low).norm() + 0.1 * low.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_paddle_dual_predicts_high_from_low_signals(dtype):
    low = normalize(draw_normal(1000, 10, dtype=dtype))
    high = 30 * low @ draw_normal(10, 14, seed=1, dtype=dtype)
    options = {"learner": "paddle", "coupling": "stacked", "weight": 0.01, "rounds": 15}
    pair = learn_pair(low, high, 24, 3, generator=create_generator(), **options)
    assert (low @ pair.dual.mH @ pair.high - high).norm() < 0.1 * high.norm()


def test_paddle_recovers_self_dual_orthogonal_basis():
    basis = torch.linalg.qr(draw_normal(12, 12)).Q
    codes = draw_normal(2000, 12, seed=1) * (
        torch.rand(2000, 12, generator=create_generator(2)) < 0.2
    )
    learned = learn_dictionary(
        codes @ basis, 12, 2, learner="paddle", rounds=20, generator=create_generator()
    )
    assert count_recovered_atoms(basis, learned.atoms) == 12
    assert compute_cosines(learned.dual, learned.atoms).diagonal().min() > 0.98


def test_direct_atoms_are_spaced_samples_covering_all_signals():
    signals = draw_normal(2500, 5)
    atoms = learn_dictionary(
        signals, 2500, 1, learner="direct", min_distance=0.4, rounds=0, generator=create_generator()
    ).atoms
    both_signs = torch.cat([atoms, -atoms])
    distances = torch.cdist(normalize(signals), both_signs)
    assert torch.pdist(both_signs).min() > 0.399
    assert distances.amin(1).max() < 0.401
    assert distances[:, : len(atoms)].amin(0).max() < 2e-3


DEGENERATE_SIGNALS = {
    "mostly zero": draw_normal(400, 16) * (torch.arange(400) < 40)[:, None],
    "repeated": draw_normal(6, 16).repeat(20, 1),
    "all equal": torch.ones(50, 16),
    "complex": draw_normal(60, 16, dtype=torch.complex128),
    "integers": (draw_normal(60, 16) * 2).short(),
}


@pytest.mark.parametrize("name", DEGENERATE_SIGNALS)
@pytest.mark.parametrize("coupling", [None, "stacked"])
@pytest.mark.parametrize("learner", LEARNERS)
def test_degenerate_signals_give_distinct_unit_atoms(learner, coupling, name):
    signals, options = (
        DEGENERATE_SIGNALS[name],
        {"learner": learner, "rounds": 3, "generator": create_generator()},
    )
    if coupling:
        learned = learn_pair(signals, signals.flip(1), 12, 1, coupling=coupling, **options)
    else:
        learned = learn_dictionary(signals, 12, 1, **options)
    atoms, signals = learned.atoms, signals.to(learned.atoms.dtype)
    assert all(part is None or part.isfinite().all() for part in (learned.dual, learned.high))
    assert atoms.norm(dim=1).tolist() == pytest.approx([1] * len(atoms), abs=1e-5)
    assert compute_cosines(atoms, atoms).tril(-1).max() < 0.9999
    assert (compute_cosines(atoms, signals).max() < 0.99991) == (learner != "direct")
    if coupling:
        assert (compute_cosines(learned.high, signals.flip(1)).max() < 0.99991) == (
            learner != "direct"
        )


@pytest.mark.parametrize("learner", LEARNERS)
def test_atoms_depend_on_seed_but_not_scale(learner):
    def learn_atoms(scale, seed):
        signals = draw_normal(200, 9, dtype=torch.float64) * scale
        options = {"learner": learner, "weight": 0.1 * scale, "rounds": 3}
        return learn_dictionary(signals, 12, 2, generator=create_generator(seed), **options).atoms

    assert torch.equal(learn_atoms(1, 1), learn_atoms(1, 1))
    assert compute_cosines(learn_atoms(1, 1), learn_atoms(1e-6, 1)).amax(1).min() > 1 - 1e-6
    assert not torch.equal(learn_atoms(1, 1), learn_atoms(1, 2))


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize(
    ("low", "high_count", "sparsity", "message"),
    [
        (draw_normal(1, 9), 1, 2, "too few"),
        (torch.zeros(40, 9), 40, 2, "too few"),
        (draw_normal(40, 9) / (torch.arange(40) > 0)[:, None], 40, 2, "NaN or infinite"),
        (torch.full((40, 9), torch.nan), 40, 2, "NaN"),
        (draw_normal(40, 9), 40, 9, "sparsity is 9"),
        (draw_normal(40, 9), 39, 2, "40 training signals but 39 paired"),
    ],
)
def test_rejects_invalid_pairs(learner, low, high_count, sparsity, message):
    with pytest.raises(InputError, match=message):
        learn_pair(
            low,
            draw_normal(high_count, 4),
            8,
            sparsity,
            learner=learner,
            rounds=1,
            generator=create_generator(),
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learner": "svd"}, "choose one of ksvd"),
        ({"learner": "paddle", "weight": 1e4}, "every code zero"),
        ({"learner": "direct", "min_distance": 2}, "min_distance"),
        ({"start": torch.ones(8, 5)}, "do not match"),
        ({"start": torch.zeros(8, 9)}, "zero atom"),
        ({"start": draw_normal(1, 9)}, "sparsity is 2"),
    ],
)
def test_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        learn_dictionary(
            draw_normal(40, 9), 8, 2, rounds=1, generator=create_generator(), **options
        )


def test_complete_dct_dictionary_matches_orthonormal_dct():
    block = draw_normal(2, 3, 5)
    expected = torch.from_numpy(scipy.fft.dctn(block.numpy(), norm="ortho")).flatten()
    torch.testing.assert_close(dct_dictionary((2, 3, 5), 1) @ block.flatten(), expected)


@pytest.mark.parametrize(
    ("shape", "requested_count", "expected_count"),
    [((8, 8), 256, 256), ((8, 8), 128, 132), ((4, 4, 4), 512, 512), ((1, 6, 6), 100, 100)],
)
def test_overcomplete_dct_atoms_are_distinct_and_full_rank(shape, requested_count, expected_count):
    atoms = dct_dictionary(shape, requested_count)
    assert len(atoms) == expected_count
    assert torch.linalg.matrix_rank(atoms) == atoms.shape[1]
    assert compute_cosines(atoms, atoms).tril(-1).max() < 0.99
