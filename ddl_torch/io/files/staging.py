"""Hidden directories in which outputs are prepared, and the removal of those that a kill leaves.

A process holds a lock in each of its staging directories. The kernel releases it when the process
ends, however it ends, so a directory whose lock is free is stale.
"""

import os
import platform
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ddl_torch.io.files.locking import try_lock

# Some cluster file systems lock only within a node, so each host removes only its own directories.
_HOST_PREFIX = f".partial-{zlib.crc32(os.fsencode(platform.node())):08x}-"


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty directory below `parent` that only the user can reach, and then remove it.

    Args:
        parent: A resolved path. It is created if it is missing, and then removed on an error.
    """
    created_directories = [
        directory for directory in (parent, *parent.parents) if not directory.exists()
    ]
    try:
        parent.mkdir(parents=True, exist_ok=True)
        remove_stale_partials(parent)
        root = Path(tempfile.mkdtemp(prefix=_HOST_PREFIX, dir=parent))
        try:
            with (root / "new-lock").open("wb") as lock:
                if try_lock(lock) == "acquired":  # other processes see it only once it is held
                    (root / "new-lock").rename(root / "lock")
                (root / "content").mkdir()
                yield root / "content"
        finally:
            shutil.rmtree(root, ignore_errors=True)
    except BaseException:
        for directory in created_directories:
            with suppress(OSError):
                directory.rmdir()
        raise


def remove_stale_partials(directory: Path) -> None:
    """Remove the staging directories of this host's killed processes, and keep those in use.

    Args:
        directory: The parent of the staging directories.
    """
    for root in directory.glob(f"{_HOST_PREFIX}*"):
        with suppress(OSError), (root / "lock").open("r+b") as lock:
            if try_lock(lock) == "acquired":
                shutil.rmtree(root)
