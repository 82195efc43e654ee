"""Every method on every task, from Python and by `ddl infer`, on a small and a large input.

    python scripts/benchmarks/everything.py [--tasks sr mri] [--methods tv] [--only python]

Methods have the settings of their configs; those that learn get minimal training, which leaves
their cost as it is. Times are CPU seconds on one thread. From Python, a method is timed on a
prepared measurement, and its memory is that of its tensors. A command's are of the whole process.
`peers.py` compares methods with other libraries on the same inputs.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import THREAD_VARIABLES, measure_ddl_usage, measure_min_seconds, print_table

os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))

import nibabel
import numpy as np
import torch
from untuned import SCALES, TASKS, build_scaled_task, create_clean_images, simulate_example

import ddl_torch
from ddl_torch._utils.console import console
from ddl_torch.cli.main import main as ddl
from ddl_torch.evaluation.resource_usage import measure_peak_bytes
from ddl_torch.inference.simulate import simulate
from ddl_torch.methods import get_method_class, list_method_names

Row = dict[str, object]
# Other methods ignore a guide, and so cost what they do without one.
GUIDED_METHODS = {"ct_from_mri": ["base_ct", "guided_pairs"], "mri_from_ct": ["guided_pairs"]}
REQUIRED_TASK = {"base_ct": "ct_from_mri", "fourier": "ct_few_view"}
REQUIRED_TASK |= {"auto_smash": "mri_lines", "grappa": "mri_lines"}
MINIMAL_TRAINING_OVERRIDES = [
    *("trainer.max_steps=1", "trainer.enable_progress_bar=false", "tuning_trials=1"),
    *("data.validation_slices=1", "data.fit_megapixels=0.1"),
]


def list_methods(task: str) -> list[str]:
    family = build_scaled_task(task, 1).family
    compatible = [name for name in list_method_names() if family in get_method_class(name).families]
    return GUIDED_METHODS.get(task) or [
        name for name in compatible if REQUIRED_TASK.get(name, task) == task
    ]


def prepare_model(name: str, task: str, scratch: Path) -> str:
    if name in list_method_names() and not get_method_class(name).needs_data():
        return name
    out = scratch / f"{task}-{name}"
    settings = [f"task.{key}={value}" for key, value in TASKS[task](1).items()]
    with redirect_stdout(None):
        assert not ddl(
            [
                "train",
                f"task={build_scaled_task(task, 1).name}",
                f"method={name}",
                f"out={out}",
                *settings,
                *MINIMAL_TRAINING_OVERRIDES,
            ]
        )
    return str(out / "model.ckpt")


def prepare_infer_arguments(task: str, scale: int, scratch: Path) -> list[str]:
    """Write the measurement to a file, and return the arguments of `ddl infer` for it."""
    task_instance, stem = build_scaled_task(task, scale), scratch / f"{task}-{scale}"
    images = create_clean_images(task_instance, scale)[0, 0].numpy()
    clean, mask = f"{stem}-clean.nii", f"{stem}-mask.nii"
    nibabel.save(nibabel.Nifti1Image(2000 * np.atleast_3d(images.T) - 1000, np.eye(4)), clean)
    file = str(stem) + {"ct": ".npz", "mri": ".npy"}.get(task_instance.family, ".nii")
    if task_instance.depth > 1:
        task_instance = replace(
            task_instance, slices=type(task_instance).slices
        )  # The input file sets the slice count.
    simulate(task_instance, clean, file, mask=mask if task == "inpaint" else None)
    task_flags = {"sr": ["--scale", "2"], "denoise": ["--task", "denoise"]}
    task_flags |= {
        "deblur": ["--blur", str(vars(task_instance).get("blur"))],
        "inpaint": ["--mask", mask],
    }
    if task == "ct_from_mri":
        nibabel.save(nibabel.Nifti1Image(np.atleast_3d(images.T), np.eye(4)), clean)
    return [file, *task_flags.get(task, []), *["--guide", clean] * task_instance.guided]


def benchmark_python_call(model: str, task: str, scale: int) -> tuple[float, float]:
    call = partial(ddl_torch.load(model), simulate_example(task, scale).measurement)
    with torch.no_grad():
        if scale == 1:
            return measure_min_seconds(call, 1), 0
        peak = measure_peak_bytes(call, torch.device("cpu"))
        return measure_min_seconds(call, 1, skip_warm_up=True), peak / 1e6


def benchmark_command(model: str, arguments: list[str], scratch: Path) -> tuple[float, float]:
    (out := scratch / "out.nii").unlink(missing_ok=True)
    usage = measure_ddl_usage("infer", model, *arguments, "-o", out)
    return usage.cpu_seconds, usage.peak_kilobytes / 1e3


def benchmark_task(task: str, options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    arguments = {scale: prepare_infer_arguments(task, scale, scratch) for scale in SCALES}
    for name in list_methods(task):
        if options.methods and name not in options.methods:
            continue
        model, row = prepare_model(name, task, scratch), {"task": task, "method": name}
        if options.only != "command":
            (small, _), (large, peak) = (
                benchmark_python_call(model, task, scale) for scale in SCALES
            )
            row |= {"small (s)": small, "large (s)": large, "growth": large / small, "MB": peak}
        if options.only != "python":
            (small, _), (large, peak) = (
                benchmark_command(model, arguments[s], scratch) for s in SCALES
            )
            row |= {"command, small (s)": small, "command, large (s)": large, "command's MB": peak}
        print(row, file=sys.stderr)
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--methods", nargs="+")
    parser.add_argument("--only", choices=("python", "command"))
    options, console.quiet = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        print_table(
            [row for task in options.tasks for row in benchmark_task(task, options, Path(scratch))]
        )


if __name__ == "__main__":
    main()
