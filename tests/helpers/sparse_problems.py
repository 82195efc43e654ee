import pytest
import torch


def parametrize_backends(test):
    parametrize = pytest.mark.parametrize(
        "coder_backend", ["gram", "residual", "torch"], indirect=True
    )
    return parametrize(pytest.mark.usefixtures("coder_backend")(test))


def create_random_problem(count=61, atom_count=45, signal_length=19, dtype=torch.float64):
    """Create random signals and unit atoms."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(count + atom_count, signal_length, dtype=dtype, generator=generator)
    return rows[:count], rows[count:] / rows[count:].norm(dim=1, keepdim=True)
