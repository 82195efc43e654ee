"""A run's `private/` directory: its ownership, its permissions and its writer lock."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ddl_torch.errors import InputError
from ddl_torch.io.files.atomic import report_write_errors
from ddl_torch.io.files.locking import try_lock

IDENTITY_FILE = "identity.json"
_LOCK_FILE, _PARTIAL_PATTERN = ".ddl-lock", ".partial-*"


def require_no_foreign_files(private: Path) -> None:
    """Check that a path holds nothing but the state of a run or of a Hydra sweep.

    Args:
        private: The run's `private/` directory, which need not exist.

    Raises:
        InputError: If it has no identity file and holds a file of another origin.
    """
    if not private.exists() or (private / IDENTITY_FILE).is_file():
        return
    entries = sorted(private.iterdir()) if private.is_dir() else [private]
    for path in entries:
        if not _is_startup_file(path):
            raise InputError(
                f"{path} exists, so {private.parent} is not this run's folder; choose another out=."
            )


def _is_startup_file(path: Path) -> bool:
    """Return whether a run or Hydra writes `path` before the run's identity is recorded."""
    if path.name == "multirun.yaml" and path.is_file():
        return path.read_bytes().startswith(b"hydra:")
    return path.name in (_LOCK_FILE, ".submitit") or path.match(_PARTIAL_PATTERN)


def create_private_directory(private: Path) -> None:
    """Create a directory with mode 0700, or restrict an existing one to that mode.

    Args:
        private: The run's `private/` directory.
    """
    with report_write_errors(private):
        private.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # some network drives keep no permissions
        private.chmod(private.stat().st_mode & 0o7700)


@contextmanager
def lock_run(private: Path) -> Iterator[None]:
    """Hold the run's exclusive writer lock, which the kernel releases when the process ends.

    Args:
        private: The run's existing `private/` directory, which holds the lock file.

    Raises:
        InputError: If another process holds the lock.
    """
    with (private / _LOCK_FILE).open("ab") as lock:
        if try_lock(lock) == "busy":
            raise InputError(
                f"another process is writing to {private.parent}; wait until it ends, or "
                "choose another out=."
            )
        yield


def remove_partials(directory: Path) -> None:
    """Remove every partially written output. The caller must hold the run's lock.

    A requeued job may run on another host, where `remove_stale_partials` keeps them.

    Args:
        directory: The directory to search recursively.
    """
    for path in list(directory.rglob(_PARTIAL_PATTERN)):
        with suppress(OSError):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
