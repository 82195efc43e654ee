"""Recover 3D poses from corrupted outline features, by robust and by plain dual dictionaries.

    python scripts/examples/pose.py pose.png

Both methods get the same atoms and the same number of fits and of coding settings. Each may learn
from clean features or from features as corrupted as the test's; validation poses decide.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from skeleton import (
    HALF_WIDTH_CM,
    PARENTS,
    compute_outline_features,
    corrupt_features,
    render_silhouettes,
    sample_poses,
)
from torch import Tensor

from ddl_torch.sparse import lasso
from ddl_torch.sparse.learners import Dictionary, learn_pair, learn_robust_pair

Predictor = Callable[[Tensor], Tensor]
# Each fit is also tried with its weight times these factors at prediction.
WEIGHT_FACTORS = (0.5, 1, 2)
COLOURS = {"robust": "tab:blue", "plain": "tab:orange", "mean pose": "grey"}


def fit_robust_predictors(features: Tensor, poses: Tensor, atom_count: int) -> list[Predictor]:
    learn = partial(learn_robust_pair, features, poses, atom_count, rounds=40)
    pairs = [learn(weight=weight, generator=create_generator()) for weight in (0.5, 1, 2)]
    return [replace(pair, weight=pair.weight * f).predict for pair in pairs for f in WEIGHT_FACTORS]


def fit_plain_predictors(features: Tensor, poses: Tensor, atom_count: int) -> list[Predictor]:
    """Fit K-SVD and a regression on l1 codes, which beats stacked learning on these data."""

    def predict(pair: Dictionary, weight: float, inputs: Tensor) -> Tensor:
        assert pair.high is not None
        return lasso(inputs, pair.atoms, weight).synthesise(pair.high)

    learn = partial(learn_pair, features, poses, atom_count, 1, rounds=10)
    weights = [fraction * float(features.norm(dim=1).mean()) for fraction in (0.02, 0.06, 0.18)]
    pairs = {
        w: learn(coder=partial(lasso, weight=w), generator=create_generator()) for w in weights
    }
    return [partial(predict, pair, w * f) for w, pair in pairs.items() for f in WEIGHT_FACTORS]


def create_generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def compute_joint_error(estimates: Tensor, poses: Tensor) -> float:
    """Return the mean distance in cm, over all joints but the pelvis, which is the origin."""
    return float((estimates - poses).unflatten(1, (-1, 3))[:, 1:].norm(dim=2).mean())


def compare_methods(
    poses: Tensor, corruption_fractions: list[float], atom_count: int, held_out_count: int
) -> dict[float, dict[str, Tensor]]:
    """Estimate the last `held_out_count` of `poses` (N, 45), by corruption fraction and method."""
    training, validation = slice(-2 * held_out_count), slice(-2 * held_out_count, -held_out_count)
    features, generator = (
        compute_outline_features(render_silhouettes(poses.unflatten(1, (-1, 3)))),
        create_generator(),
    )
    centre, mean_pose = features[training].mean(0), poses[training].mean(0)
    methods = {"robust": fit_robust_predictors, "plain": fit_plain_predictors}

    def learn(inputs: Tensor) -> dict[str, list[Predictor]]:
        data = inputs[training], poses[training] - mean_pose
        return {name: method(*data, atom_count) for name, method in methods.items()}

    clean_predictors, estimates = learn(features - centre), {}
    for fraction in corruption_fractions:
        inputs = corrupt_features(features, fraction, generator) - centre
        matched_predictors = learn(inputs) if fraction else {name: [] for name in methods}
        estimates[fraction] = {"mean pose": mean_pose.expand(held_out_count, -1)}
        for name in methods:
            candidates, true_poses = (
                clean_predictors[name] + matched_predictors[name],
                poses[validation] - mean_pose,
            )
            errors = [
                compute_joint_error(predict(inputs[validation]), true_poses)
                for predict in candidates
            ]
            best = candidates[errors.index(min(errors))]
            estimates[fraction][name] = best(inputs[-held_out_count:]) + mean_pose
    return estimates


def plot_results(true_poses: Tensor, estimates: dict[float, dict[str, Tensor]]) -> Figure:
    """Plot the errors, and the first test poses from the camera and from the side."""
    figure = Figure(figsize=(13, 5), layout="constrained")
    curve, examples = figure.subfigures(1, 2, width_ratios=(1, 2))
    axes = curve.subplots()
    for name, colour in COLOURS.items():
        errors = [
            compute_joint_error(method_estimates[name], true_poses)
            for method_estimates in estimates.values()
        ]
        axes.plot(
            [100 * fraction for fraction in estimates], errors, "o-", color=colour, label=name
        )
    axes.set(xlabel="corrupted features (%)", ylabel="mean joint error (cm)", ylim=(0, None))
    axes.legend()

    fraction = sorted(estimates)[len(estimates) // 2]
    examples.suptitle(f"{fraction:.0%} corrupted; the true pose is black")
    lines = {"black": true_poses} | {
        COLOURS[n]: estimates[fraction][n] for n in ("plain", "robust")
    }
    extent = (-HALF_WIDTH_CM, HALF_WIDTH_CM) * 2
    for index, (front, side) in enumerate(examples.subplots(2, 4).T):
        silhouette = render_silhouettes(true_poses[index].view(1, -1, 3))[0].numpy()
        front.imshow(silhouette, cmap="Greys", vmax=5, origin="lower", extent=extent)
        for view, horizontal_axis, title in ((front, 0, "camera"), (side, 2, "side")):
            for colour, poses in lines.items():
                joints = poses[index].view(-1, 3)
                bones = torch.stack([joints[PARENTS], joints[1:]]).numpy()
                view.plot(bones[..., horizontal_axis], bones[..., 1], color=colour, linewidth=1.3)
            view.set(xlim=extent[:2], ylim=extent[2:], aspect=1, xticks=[], yticks=[], title=title)
    return figure


def run_example(
    figure: Path,
    *,
    training_count: int,
    atom_count: int,
    held_out_count: int,
    corruption_fractions: list[float],
) -> None:
    poses = sample_poses(training_count + 2 * held_out_count, create_generator()).flatten(1)
    estimates, true_poses = (
        compare_methods(poses, corruption_fractions, atom_count, held_out_count),
        poses[-held_out_count:],
    )
    print(
        f"Mean joint error in cm on {held_out_count} held-out poses\ncorrupted", *COLOURS, sep="\t"
    )
    for fraction, method_estimates in estimates.items():
        errors = (
            f"{compute_joint_error(method_estimates[name], true_poses):.2f}" for name in COLOURS
        )
        print(f"{fraction:9.0%}", *errors, sep="\t")
    plot_results(true_poses, estimates).savefig(figure)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figure", type=Path, help="the image file to write")
    figure = parser.parse_args().figure
    if not figure.parent.is_dir():
        parser.error(f"{figure.parent} is not a directory")
    run_example(
        figure,
        training_count=1500,
        atom_count=160,
        held_out_count=200,
        corruption_fractions=[0, 0.05, 0.15, 0.3],
    )
