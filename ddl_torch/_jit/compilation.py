"""Compile Numba kernels and spread them over torch's thread count.

Kernels are serial and release the GIL. Numba's own `parallel=True` kills forked data-loader
workers and resets torch's thread count.
"""

import os
import tempfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from stat import filemode
from typing import Any

import numba

# The modules whose functions other modules' kernels inline.
_KERNEL_SOURCES = "_jit/simd*.py", "*/_kernels/*.py"


def kernel(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Create a `numba.njit` decorator that releases the GIL and caches the code on disk.

    Args:
        **options: Further options of `numba.njit`, such as `fastmath`.

    Returns:
        The decorator. Its kernels also run if no cache can be written.
    """

    def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
        try:
            compiled = numba.njit(nogil=True, cache=True, **options)(function)
        except RuntimeError:  # Neither the package directory nor the user cache is writable.
            can_cache = _enable_temporary_cache()
            compiled = numba.njit(nogil=True, cache=can_cache, **options)(function)
        _configure_disk_cache(compiled)
        return compiled

    return compile_function


def _configure_disk_cache(dispatcher: Any) -> None:
    """Make two changes to a kernel's cache for which Numba has no options.

    The kernel runs although the disk of its cache is full. It is also compiled again after a change
    to any kernel module, since it may inline helpers from other files than its own.
    """
    disk_cache: Any = getattr(dispatcher, "_cache", None)
    if (index_file := getattr(disk_cache, "_cache_file", None)) is not None:
        disk_cache._guard_against_spurious_io_errors = partial(suppress, OSError)
        index_file._source_stamp = index_file._source_stamp, _hash_kernel_sources()


@cache
def _hash_kernel_sources() -> int:
    package = Path(__file__).parents[1]
    paths = sorted(path for pattern in _KERNEL_SOURCES for path in package.glob(pattern))
    return zlib.crc32(b"".join(path.read_bytes() for path in paths))


def _enable_temporary_cache() -> bool:
    """Point Numba's cache at a temporary directory, and return whether that succeeded.

    The directory must be private to this user, because cached files are executed.
    """
    try:
        directory = Path(tempfile.gettempdir(), f"ddl-kernels-{os.getuid()}")
        directory.mkdir(0o700, exist_ok=True)
    except OSError, AttributeError:  # Windows has no os.getuid.
        return False
    status = directory.lstat()
    if is_private := status.st_uid == os.getuid() and filemode(status.st_mode) == "drwx------":
        vars(numba.config)["CACHE_DIR"] = os.environ["NUMBA_CACHE_DIR"] = str(directory)
    return is_private


@cache
def _get_thread_pool(process_id: int, thread_count: int) -> ThreadPoolExecutor:
    # Keyed by process, because a fork inherits the pool but not its threads.
    return ThreadPoolExecutor(thread_count)


def run_in_parallel(process_range: Callable[[int, int], object], item_count: int) -> None:
    """Split `range(item_count)` into one contiguous range for each thread, and process them all.

    Args:
        process_range: Called as `process_range(start, stop)`. It must release the GIL to run
            concurrently.
        item_count: Number of independent items.
    """
    import torch  # Deferred, so that archives compile kernels without torch.

    thread_count = max(1, min(torch.get_num_threads(), item_count))
    if thread_count == 1:
        process_range(0, item_count)
        return
    first_range, *other_ranges = pairwise(
        item_count * part // thread_count for part in range(thread_count + 1)
    )
    futures = [
        _get_thread_pool(os.getpid(), thread_count - 1).submit(process_range, *part)
        for part in other_ranges
    ]
    process_range(*first_range)
    for future in futures:
        future.result()
