"""Atomic writing: an output appears complete or not at all."""

import errno
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from ddl_torch.errors import InputError
from ddl_torch.io.files.opening import AnyPath, get_suffix
from ddl_torch.io.files.permissions import restrict_permissions
from ddl_torch.io.files.staging import create_staging_directory

_USER_CORRECTABLE_ERRNOS = {
    errno.EACCES,
    errno.EDQUOT,
    errno.EEXIST,
    errno.EFBIG,
    errno.EISDIR,
    errno.ENAMETOOLONG,
    errno.ENOSPC,
    errno.ENOTDIR,
    errno.ENOTEMPTY,
    errno.EPERM,
    errno.EROFS,
}


@contextmanager
def write_atomically(path: AnyPath, sources: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield an unused path with the suffix of `path`, to be made a file or a directory.

    On success it is renamed to `path`, replacing a file or an empty directory. On any error it is
    removed, along with the parent directories that were created for it.

    Args:
        path: The destination. Symbolic links are followed.
        sources: The files that the output is derived from. Its permissions are no wider than
            theirs, nor than those of the file that it replaces.
    """
    target = Path(path).resolve()
    with report_write_errors(path), create_staging_directory(target.parent) as directory:
        temporary = directory / f"output{get_suffix(Path(path))}"
        yield temporary
        restrict_permissions(temporary, (target, *sources))
        temporary.replace(target)


@contextmanager
def create_scratch_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory for temporary files, and remove it on exit.

    Args:
        parent: The directory in which to create it, itself created if it is missing.
    """
    with report_write_errors(parent), create_staging_directory(parent.resolve()) as directory:
        yield directory


@contextmanager
def report_write_errors(path: AnyPath) -> Iterator[None]:
    """Convert a full disk, a missing permission and similar errors to a one-line `InputError`.

    Args:
        path: The output that the message names.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # torch.save raises a RuntimeError while it handles the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno in _USER_CORRECTABLE_ERRNOS:
            reason = cause.strerror
        elif isinstance(cause, OSError) and str(cause).endswith(" written"):
            reason = "the write was incomplete; the disk may be full"  # NumPy gives no errno
        else:
            raise
        raise InputError(f"{path} cannot be written ({reason}); choose another path.") from error


@contextmanager
def stage_output(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the name of `path`, and move it into place on success.

    Unlike `write_atomically`, it also moves sidecar files, such as BART's header.

    Args:
        path: The destination of the main file.
    """
    with create_scratch_directory(path.parent) as directory:
        yield directory / path.name
        for staged_file in list(directory.iterdir()):
            with write_atomically(path.with_name(staged_file.name)) as temporary:
                shutil.move(staged_file, temporary)
