"""The user-facing error type, and context managers that convert and annotate errors."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TORCH_ALLOCATION_ERRORS = (
    "can't allocate memory",
    "not enough memory",
    "out of memory",
    "bad_alloc",
)


class InputError(ValueError):
    """An error that the user can correct. Its one-line message has the file, cause and remedy."""


@contextmanager
def prefix_errors_with_path(path: Path) -> Iterator[None]:
    """Prefix each `InputError` with a path, for code that receives only arrays.

    Args:
        path: The file that is being processed.
    """
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def is_allocation_error(error: BaseException) -> bool:
    """Return whether Python, NumPy, the system or one of torch's allocators ran out of memory.

    Args:
        error: The exception to classify.
    """
    if isinstance(error, RuntimeError):  # torch has no exception class for host memory
        return any(text in str(error) for text in _TORCH_ALLOCATION_ERRORS)
    return isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM


@contextmanager
def report_allocation_errors(subject: object, advice: str) -> Iterator[None]:
    """Convert a failed allocation to a one-line `InputError`.

    Args:
        subject: The file or operation with which the message starts.
        advice: The remedy with which it ends, without a full stop.
    """
    try:
        yield
    except Exception as error:
        if not is_allocation_error(error):
            raise
        on_gpu = "CUDA" in str(error)
        size = re.search(r"allocate (\d[\d.]* \w+)", str(error))
        raise InputError(
            f"{subject}: out of {'GPU ' * on_gpu}memory"
            f"{f' while allocating {size[1]}' if size else ''}; {advice}."
        ) from error
