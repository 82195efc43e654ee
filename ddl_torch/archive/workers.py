"""A thread pool that preserves the order of jobs and bounds their memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

# A thread that encodes a slab holds several hundred megabytes.
_MAX_THREAD_COUNT = 8


def get_thread_count() -> int:
    """Return the number of worker threads: one per available CPU, and at most 8."""
    return min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT)


def run_jobs[T](jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Run jobs on a thread pool.

    Args:
        jobs: Functions without arguments. The iterable is consumed on the caller's thread, at most
            `get_thread_count()` jobs ahead of the current result.

    Yields:
        The results, in the order of `jobs`.
    """
    pending: deque[Future[T]] = deque()
    pool = ThreadPoolExecutor(worker_count := get_thread_count())
    try:
        for job in jobs:
            pending.append(pool.submit(job))
            if len(pending) > worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
