"""Exclusive file locks, which the kernel releases when their process ends."""

import sys
from typing import IO, Literal


def try_lock(file: IO[bytes]) -> Literal["acquired", "busy", "unsupported"]:
    """Lock a file until it is closed, without waiting.

    Args:
        file: A file that is open for writing.

    Returns:
        "busy" if the lock is held already, and "unsupported" if the file system has no locks.
    """
    if sys.platform == "win32":
        return "unsupported"
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return "busy"
    except OSError:
        return "unsupported"
    return "acquired"
