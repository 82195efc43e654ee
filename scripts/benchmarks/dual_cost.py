"""Time the dual-dictionary methods on a 512² slice, against their TV warm start alone."""

from pathlib import Path
from tempfile import TemporaryDirectory

from harness import measure_min_seconds, parse_threads, print_table, run_in_subprocess

# Method, task and views.
CASES = [
    ("dual_dictionary", "ct_few_view", 40),
    ("dual_dictionary", "ct_few_view", 120),
    ("sart_tv_dl", "ct_few_view", 40),
    ("art_tv_tdl", "ct_limited_angle", 60),
]


def benchmark_method(name: str, task_name: str, views: int) -> dict[str, object]:
    import torch

    import ddl_torch
    from ddl_torch.cli.main import main
    from ddl_torch.data.phantoms import generate_phantom
    from ddl_torch.tasks import Seed, build_task

    # The cost of coding does not depend on what the atoms were fitted to.
    quick_overrides = "task.size=64", "data.fit_megapixels=0.1", "data.validation_slices=1"
    with TemporaryDirectory() as directory:
        main(["train", f"task={task_name}", f"method={name}", *quick_overrides, f"out={directory}"])
        method = ddl_torch.load(Path(directory, "model.ckpt"))
    task = build_task(task_name, {"size": 512, "views": views})
    image = task.prepare_images(torch.from_numpy(generate_phantom(0))[2:3, None])
    measurement, _ = task.simulate(image, torch.tensor([280.0]), [Seed("a")])
    warm_start = method.build_warm_start_method("ct")
    assert warm_start is not None
    total_seconds, tv_seconds = (
        measure_min_seconds(lambda m=m: m(measurement), repeats=3) for m in (method, warm_start)
    )
    return {
        "method": name,
        "views": views,
        "whole (s)": total_seconds,
        "TV stage (s)": tv_seconds,
        "ratio": total_seconds / tv_seconds,
        "target": "2 at most",
    }


if __name__ == "__main__":
    thread_count = parse_threads()
    print_table(
        [run_in_subprocess(benchmark_method, *case, threads=thread_count) for case in CASES]
    )
