"""The outputs of every method and shipped checkpoint, as release 0.1.0 computed them.

`stored/outputs.npz` holds synthetic inputs and half-precision outputs. The inputs are stored too,
so that the outputs depend on no simulation or estimator. Never regenerate it to make a test pass.
"""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import ddl_torch
from ddl_torch._utils.resources import list_shipped_checkpoints
from ddl_torch.methods import build_method, get_method_class, list_method_names
from ddl_torch.operators import Sense
from ddl_torch.tasks import Example, MriMeasurement, Seed, build_task

SIZE = 32
TASKS = {
    "sr": ("sr", {"scale": 2}),
    "denoise": ("denoise", {}),
    "deblur": ("deblur", {}),
    "inpaint": ("inpaint", {}),
    "ct": ("ct_few_view", {"size": SIZE, "views": 12, "beam": "parallel"}),
    "mri": ("mri", {"coils": 3, "calibration": 12, "acceleration": 2}),
}
PAIR_SETTINGS = {
    "atoms": 16,
    "patch": 4,
    "ksvd_rounds": 1,
    "training_patches": 200,
    "start_steps": 5,
}
# Sizes and step counts only, so that the outputs also depend on the default weights and levels.
SETTINGS = {
    **{name: {"steps": 10} for name in ("tv", "map", "tgv", "l1_espirit", "sart_tv", "art_tv")},
    **{name: {"steps": 20} for name in ("landweber", "gradient_descent")},
    **dict.fromkeys(("dual_dictionary", "ista", "lista"), PAIR_SETTINGS),
    "newton": {"steps": 3, "cg_steps": 5},
    "dictionary": {"atoms": 25, "patch": 4, "sparsity": 6, "ksvd_rounds": 1},
    "base_ct": {"atoms": 8},
    "vdsr": {"depth": 3, "width": 6},
    "unet": {"widths": [6, 8]},
    "resnet": {"width": 6, "blocks": 2},
    "varnet": {"cascades": 2, "widths": [6, 8], "map_widths": [4]},
    "modl": {"widths": [6, 8], "start_steps": 5},
}
# A pursuit's choice of atom can flip with the rounding of another instruction set.
PURSUIT_METHODS = ("dictionary", "dual_dictionary", "ista", "lista", "base_ct")
TOLERANCE, PURSUIT_TOLERANCE = 1e-3, 1e-2
CASES = [(n, f) for n in list_method_names() for f in get_method_class(n).families if f in TASKS]


@cache
def load_arrays():
    with np.load(Path(__file__).with_name("stored") / "outputs.npz") as file:
        return {name: torch.from_numpy(array) for name, array in file.items()}


@cache
def load_example(family):
    arrays = load_arrays()
    fields = {name: arrays[f"input/{family}/{name}"] for name in ("data", "scale", "noise")}
    if family == "mri":
        operator = Sense(arrays["input/mri/maps"], (fields["data"] != 0).any(1, keepdim=True))
        measurement = MriMeasurement(operator=operator, **fields)
    else:  # The simulation supplies only the operator.
        task, image = build_task(*TASKS[family]), arrays["input/image"]
        simulated = task.simulate(task.prepare_images(image), torch.tensor([200.0]), [Seed("0")])
        measurement = replace(simulated.measurement, **fields)
    return Example(measurement, arrays[f"input/{family}/target"])


def compute_output(name, family, build=build_method):
    task, example = build_task(*TASKS[family]), load_example(family)
    if name == "base_ct":
        task, guide = build_task("ct_from_mri"), (1 - example.normalise_intensity().target).abs()
        example = Example(replace(example.measurement, guide=guide), example.target)
    method = build(name, task, SETTINGS.get(name, {}))
    # The fit of base_ct registers images, which amplifies rounding errors to several percent.
    if name == "base_ct" or (method.kind == "learned" and method.recipe):
        generator = np.random.RandomState(0)  # Its stream is frozen across NumPy versions.
        for _, weights in sorted(method.state_dict().items()):
            weights.copy_(torch.tensor(generator.normal(0, 0.08, weights.shape)))
    else:
        method.fit([example.normalise_intensity()], seed=0)
    return apply_method(method.eval(), example.measurement)


@torch.no_grad()
def apply_method(method, measurement):
    image = method(measurement) / measurement.scale
    return torch.view_as_real(image) if image.is_complex() else image


def assert_matches_stored(output, key, tolerance):
    expected = load_arrays()[key].float()
    assert output.shape == expected.shape
    assert (output - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize(("name", "family"), CASES)
def test_method_reproduces_stored_output(name, family):
    tolerance = PURSUIT_TOLERANCE if name in PURSUIT_METHODS else TOLERANCE
    assert_matches_stored(compute_output(name, family), f"{name}/{family}", tolerance)


@pytest.mark.parametrize("name", list_shipped_checkpoints())
def test_shipped_checkpoint_reproduces_stored_output(name):
    method = ddl_torch.load(name)
    output = apply_method(method, load_example(method.task.family).measurement)
    assert_matches_stored(output, f"shipped/{name}", TOLERANCE)
