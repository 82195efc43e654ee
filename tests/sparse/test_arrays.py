import numpy as np
import torch

from ddl_torch.sparse import fista, lasso, learn_dictionary, omp


def test_numpy_input_matches_closed_form_codes():
    signals, atoms = np.random.default_rng(0).normal(size=(30, 6)), np.eye(6)
    mask = signals < 1
    np.testing.assert_allclose(omp(signals, atoms, 6, mask=mask).synthesise(atoms), signals * mask)
    shrunk = signals - signals.clip(-0.5, 0.5)
    np.testing.assert_allclose(lasso(signals, atoms, 0.5).dense(6), shrunk, atol=1e-3)
    np.testing.assert_allclose(fista(signals, atoms, 0.5, steps=3), shrunk)


def test_learns_2d_directions_from_numpy_input():
    rng, directions = np.random.default_rng(0), np.array([[1, 0], [0.6, 0.8]])
    signals = np.repeat(directions, 1000, 0) * rng.normal(size=(2000, 1))
    signals += 0.05 * rng.normal(size=signals.shape)
    atoms = learn_dictionary(signals, 2, 1, rounds=9, generator=torch.Generator().manual_seed(0))
    assert np.abs(atoms.atoms.numpy() @ directions.T).max(0).min() > 0.999
