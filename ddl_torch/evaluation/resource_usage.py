"""Peak memory measurement, and a description of the machine for timings."""

import os
import platform
from collections.abc import Callable
from itertools import accumulate

import torch

from ddl_torch import __version__


def measure_peak_bytes(function: Callable[[], object], device: torch.device) -> int:
    """Measure the peak tensor memory of a call, above what was allocated before it.

    The process's peak is not used, because earlier allocations would mask the result.

    Args:
        function: Called once, without arguments.
        device: The device on which it allocates.

    Returns:
        The peak in bytes.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        function()
        return torch.cuda.max_memory_allocated(device) - initial_bytes
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs its every start
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        function()
    assert profile.kineto_results is not None
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(changes, initial=0))


def describe_machine(device: torch.device) -> str:
    """Return one line with the software versions, the CPU, the thread count and any GPU.

    Args:
        device: The device on which methods run.
    """
    parts = [
        f"ddl-torch {__version__}, torch {torch.__version__}, Python {platform.python_version()}",
        f"{platform.system()} on {platform.machine()} ({torch.backends.cpu.get_cpu_capability()})",
        f"{torch.get_num_threads()} threads on {os.cpu_count()} cores",
    ]
    return "; ".join(
        [*parts, torch.cuda.get_device_name(device)] if device.type == "cuda" else parts
    )
