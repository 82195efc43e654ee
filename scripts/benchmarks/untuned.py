"""Inputs that nothing was tuned to, for each task, at one and at ten times the pixels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from omp import load_photograph
from torch import Tensor

from ddl_torch.data.phantoms import generate_phantom
from ddl_torch.operators import resize
from ddl_torch.tasks import Example, Seed, Task, build_task

SCALES = 1, 10
SHAPES, GRID_SIZES = {1: (101, 93), 10: (319, 295)}, {1: 97, 10: 307}
CONE_SETTINGS = {1: {"size": 41, "slices": 9}, 10: {"size": 89, "slices": 19}}
KSPACE_SETTINGS = {"coils": 5, "mask": "poisson", "acceleration": 5, "calibration": 20}
# cbct_sr is sr on other data.
TASKS: dict[str, Callable[[int], dict[str, Any]]] = {
    "sr": lambda _: {},
    "denoise": lambda _: {"noise": 0.04},
    "deblur": lambda _: {"blur": 1.3},
    "inpaint": lambda _: {"missing": 0.4, "hole": 2},
    "ct_few_view": lambda scale: {"size": GRID_SIZES[scale], "views": 37, "beam": "parallel"},
    "ct_limited_angle": lambda scale: {"size": GRID_SIZES[scale], "views": 43, "arc": 110},
    "ct_low_dose": lambda scale: CONE_SETTINGS[scale] | {"views": 53},
    "ct_from_mri": lambda scale: {"size": GRID_SIZES[scale], "views": 11},
    "mri": lambda _: KSPACE_SETTINGS,
    "mri_lines": lambda _: {"coils": 11, "acceleration": 3, "calibration": 20},
    "mri_from_ct": lambda scale: KSPACE_SETTINGS | {"size": GRID_SIZES[scale]},
}


def build_scaled_task(name: str, scale: int) -> Task:
    return build_task(name.removesuffix("_lines"), TASKS[name](scale))


def create_clean_images(task: Task, scale: int) -> Tensor:
    """Return a photograph, or for CT and MRI a phantom: (1, 1, [slices,] rows, columns)."""
    size = (side, side) if (side := vars(task).get("size")) else SHAPES[scale]
    if task.family not in ("ct", "mri"):
        return resize(torch.from_numpy(load_photograph())[None, None], size)
    if task.depth > 1:
        return resize(torch.from_numpy(generate_phantom(77))[None, None], (task.depth, *size))
    return resize(torch.from_numpy(generate_phantom(77))[None, :1], size)


@cache
def simulate_example(name: str, scale: int) -> Example:
    task = build_scaled_task(name, scale)
    images = create_clean_images(task, scale)
    images = torch.cat([images, images.sqrt().nan_to_num()], 1) if task.guided else images
    return task.simulate(task.prepare_images(images), torch.tensor([250.0]), [Seed("0")])
