"""Single-line errors for a full disk, an exceeded quota or a file size limit during a run."""

import errno
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ddl_torch.errors import InputError

_STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def find_storage_error(error: BaseException | None) -> OSError | None:
    """Search an exception chain for a full disk, an exceeded quota or a file size limit.

    Args:
        error: The exception whose `__context__` chain is followed.

    Returns:
        The first such `OSError`, or None.
    """
    while error is not None:
        if isinstance(error, OSError) and error.errno in _STORAGE_ERRNOS:
            return error
        error = error.__context__
    return None


@contextmanager
def report_storage_errors(directory: Path) -> Iterator[None]:
    """Convert a storage error within the block to an `InputError` that names the path.

    Args:
        directory: The path to name if the error has no file name.
    """
    previous_hook = threading.excepthook

    def handle_thread_error(arguments: threading.ExceptHookArgs) -> None:
        # TensorBoard's writer thread raises the same error again in the main thread.
        if find_storage_error(arguments.exc_value) is None:
            previous_hook(arguments)

    threading.excepthook = handle_thread_error
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or (cause := find_storage_error(error)) is None:
            raise
        raise InputError(
            f"{cause.filename or directory} cannot be written ({cause.strerror}); "
            "free some space, and the same command resumes."
        ) from error
    finally:
        threading.excepthook = previous_hook
