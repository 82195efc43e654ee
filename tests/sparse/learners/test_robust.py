import importlib
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch.nn.functional import normalize

from ddl_torch.errors import InputError
from ddl_torch.sparse.learners import RobustPair, learn_robust_pair


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


def test_separation_matches_linear_programme_optimum():
    atoms = normalize(torch.randn(30, 20, generator=create_generator()))
    inputs = torch.randn(4, 20, generator=create_generator(1))
    codes, errors = RobustPair(atoms, atoms, 0.7).separate(inputs)
    torch.testing.assert_close(codes @ atoms + errors, inputs, atol=0.01, rtol=0)
    columns, cost_weights = np.hstack([atoms.T.numpy(), np.eye(20)]), [1] * 30 + [0.7] * 20
    optimal_costs = [
        linprog(2 * cost_weights, A_eq=np.hstack([columns, -columns]), b_eq=x.numpy()).fun
        for x in inputs
    ]
    costs = codes.abs().sum(1) + 0.7 * errors.abs().sum(1)
    assert costs.tolist() == pytest.approx(optimal_costs, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("scale", [1, 1e-6])
def test_prediction_is_robust_to_gross_input_errors(dtype, scale):
    generator = create_generator()
    latents, input_matrix, output_matrix, errors = (
        torch.randn(shape, dtype=dtype, generator=generator)
        for shape in ((500, 5), (5, 60), (5, 9), (500, 60))
    )
    errors *= 10 * (torch.rand(500, 60, generator=generator) < 0.1)
    inputs, outputs = scale * (latents @ input_matrix + errors), 50 * latents @ output_matrix
    pair = learn_robust_pair(inputs[:400], outputs[:400], 20, rounds=60, generator=generator)
    linear_prediction = inputs[400:] @ torch.linalg.lstsq(inputs[:400], outputs[:400]).solution
    robust_error = (pair.predict(inputs[400:]) - outputs[400:]).norm()
    assert robust_error < 0.1 * (linear_prediction - outputs[400:]).norm()
    assert not pair.predict(torch.zeros(1, 60)).any()


@pytest.mark.parametrize(
    ("inputs", "weight", "message"),
    [
        (torch.ones(19, 9), 1, "19 training signals but 20 paired"),
        (torch.eye(20, 3), 1, "too few"),
        (torch.full((20, 9), torch.nan), 1, "NaN"),
        (torch.ones(20, 9), 0, "weight"),
    ],
)
def test_rejects_invalid_training_input(inputs, weight, message):
    with pytest.raises(InputError, match=message):
        learn_robust_pair(
            inputs, torch.ones(20, 2), 8, weight=weight, rounds=1, generator=create_generator()
        )


def test_pose_example_outperforms_mean_pose_and_writes_figure(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "scripts" / "examples")
    figure_path = tmp_path / "pose.png"
    importlib.import_module("pose").run_example(
        figure_path,
        training_count=250,
        atom_count=32,
        held_out_count=30,
        corruption_fractions=[0.2],
    )
    robust, plain, mean_pose = map(float, capsys.readouterr().out.split()[-3:])
    assert max(robust, plain) < mean_pose
    assert figure_path.read_bytes().startswith(b"\x89PNG")
