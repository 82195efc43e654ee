import pytest
import torch
from torch.nn.functional import normalize

from ddl_torch.errors import InputError
from ddl_torch.sparse import ksvd


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def compute_cosines(first, second):
    return (normalize(first) @ normalize(second).mH).abs()


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_recovers_planted_dictionary(dtype):
    generator = create_generator()
    planted = normalize(torch.randn(50, 20, dtype=dtype, generator=generator))
    supports = torch.rand(1500, 50, generator=generator).argsort()[:, :3]
    values = torch.randn(1500, 3, 1, dtype=dtype, generator=generator)
    signals = (values * planted[supports]).sum(1)
    signals += 0.1 * signals.std() * torch.randn(1500, 20, dtype=dtype, generator=generator)
    atoms = ksvd(signals, 50, 3, rounds=60, generator=generator)
    assert (compute_cosines(planted, atoms).amax(1) > 0.99).sum() >= 45


def create_degenerate_signals():
    signals = torch.randn(400, 32, generator=create_generator())
    return {
        "mostly zero": signals * (torch.arange(400) < 40)[:, None],
        "one per atom": signals[:24],
        "outliers": signals * torch.where(torch.arange(400) < 5, 1000, 1)[:, None],
        "repeated": signals[:6].repeat(20, 1),
        "all equal": torch.ones(50, 32),
    }


@pytest.mark.parametrize("name", create_degenerate_signals())
@pytest.mark.parametrize(("sparsity", "rounds"), [(1, 0), (1, 8), (3, 8)])
def test_atoms_are_normalised_and_copy_no_atom_or_signal(name, sparsity, rounds):
    signals = create_degenerate_signals()[name]
    atoms = ksvd(signals, 24, sparsity, rounds=rounds, generator=create_generator())
    torch.testing.assert_close(atoms.norm(dim=1), torch.ones(24))
    assert compute_cosines(atoms, atoms).tril(-1).max() < 0.995
    assert compute_cosines(atoms, signals).max() < (
        0.9999 if name in ("repeated", "all equal") else 0.98
    )


def test_atoms_depend_on_seed_but_not_scale():
    signals = torch.randn(200, 9, generator=create_generator())
    original = signals.clone()
    first, scaled, reseeded = (
        ksvd(data, 12, 2, rounds=3, generator=create_generator(seed))
        for data, seed in ((signals, 1), (signals * 2.0**-80, 1), (signals, 2))
    )
    assert torch.equal(first, scaled)
    assert not torch.equal(first, reseeded)
    assert torch.equal(signals, original)


@pytest.mark.parametrize(
    ("signals", "sparsity", "message"),
    [
        (torch.eye(40, 5), 2, "5 non-zero training signals are too few for 8 atoms"),
        (torch.ones(0, 5), 2, "too few"),
        (torch.ones(40, 5), 9, "sparsity is 9"),
        (torch.full((40, 5), torch.nan), 2, "NaN"),
        (torch.ones(40, 1), 1, "too short for"),
    ],
)
def test_rejects_invalid_training_input(signals, sparsity, message):
    with pytest.raises(InputError, match=message):
        ksvd(signals, 8, sparsity, rounds=1, generator=create_generator())
