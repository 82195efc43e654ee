import pytest
import torch
from torch.nn.functional import normalize


@pytest.fixture
def create_planted_problem():
    """A factory of (atoms, codes, signals): 1,500 3-sparse signals over 50 atoms of length 20."""

    def create_problem(seed=0, dtype=torch.float32, noise_fraction=0.0):
        generator = torch.Generator().manual_seed(seed)
        atoms = normalize(torch.randn(50, 20, dtype=dtype, generator=generator))
        supports = torch.rand(1500, 50, generator=generator).argsort()[:, :3]
        values = torch.randn(1500, 3, dtype=dtype, generator=generator) / 3**0.5
        codes = torch.zeros(1500, 50, dtype=dtype).scatter_(1, supports, values)
        signals = codes @ atoms
        signals += (
            noise_fraction * signals.std() * torch.randn(1500, 20, dtype=dtype, generator=generator)
        )
        return atoms, codes, signals

    return create_problem
