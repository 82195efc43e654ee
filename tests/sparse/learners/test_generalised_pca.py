import pytest
import torch

from ddl_torch.errors import InputError
from ddl_torch.sparse.learners import generalised_pca, gpca


def create_subspace_signals(
    subspace_count, dimension, signal_length, noise=0.0, dtype=torch.float32
):
    generator = torch.Generator().manual_seed(0)
    bases = torch.randn(subspace_count, signal_length, dimension, dtype=dtype, generator=generator)
    weights = torch.randn(subspace_count, 150, dimension, dtype=dtype, generator=generator)
    signals = (weights @ torch.linalg.qr(bases).Q.mT).flatten(0, 1)
    return signals + noise * torch.randn(signals.shape, dtype=dtype, generator=generator)


def compute_clustering_accuracy(signals, subspace_count, dimension, rounds):
    """Return the fraction of signals with their subspace's majority label, penalising repeats."""
    generator = torch.Generator().manual_seed(1)
    labels = gpca(signals, subspace_count, dimension, rounds=rounds, generator=generator).labels
    labels = labels.view(subspace_count, -1)
    majority_labels = labels.mode(1, keepdim=True).values
    return (
        float((labels == majority_labels).float().mean())
        * len(majority_labels.unique())
        / subspace_count
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("sizes", [(3, 2, 3), (2, 5, 12), (4, 3, 64), (10, 2, 30)])
def test_polynomials_alone_separate_planted_subspaces(sizes, dtype):
    assert (
        compute_clustering_accuracy(
            create_subspace_signals(*sizes, dtype=dtype), *sizes[:2], rounds=0
        )
        > 0.99
    )


def test_k_subspaces_fails_without_polynomial_initialisation(monkeypatch):
    def draw_random_bases(points, subspace_count, dimension):
        generator = torch.Generator().manual_seed(0)
        shape = len(points), points.shape[1], dimension
        return torch.linalg.qr(torch.randn(shape, dtype=points.dtype, generator=generator)).Q.mH

    signals = create_subspace_signals(12, 3, 8, noise=0.005)
    assert compute_clustering_accuracy(signals, 12, 3, rounds=0) > 0.97
    monkeypatch.setattr(generalised_pca, "estimate_tangent_spaces", draw_random_bases)
    assert compute_clustering_accuracy(signals, 12, 3, rounds=0) < 0.6
    assert compute_clustering_accuracy(signals, 12, 3, rounds=10) < 0.9


def test_recursive_splitting_separates_24_noisy_subspaces():
    assert (
        compute_clustering_accuracy(create_subspace_signals(24, 2, 30, noise=0.01), 24, 2, rounds=5)
        > 0.9
    )


def test_rejects_dimension_equal_to_signal_length():
    with pytest.raises(InputError, match="dimension below"):
        compute_clustering_accuracy(create_subspace_signals(2, 2, 3), 2, 3, rounds=0)
