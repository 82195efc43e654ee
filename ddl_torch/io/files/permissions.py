"""Permissions that keep an output as private as the files that it is made from."""

import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def restrict_permissions(output: Path, sources: Iterable[Path]) -> None:
    """Remove each group and world permission of `output` that one of `sources` does not grant.

    Args:
        output: An existing file or directory. A directory's contents keep their own modes.
        sources: Files and directories. Those that do not exist are ignored.
    """
    status = output.stat()
    allowed_bits = 0o066
    for source in sources:
        with suppress(OSError):
            source_status = source.stat()
            mode = source_status.st_mode
            if source_status.st_gid != status.st_gid:  # the output's group are others to it
                mode = (mode & 0o007) * 0o011
            if stat.S_ISDIR(source_status.st_mode):  # its files are reached by search permission
                mode = mode & 0o022 | (mode & 0o011) << 2
            allowed_bits &= mode
    denied_bits = 0o077 & ~(allowed_bits | (allowed_bits & 0o044) >> 2)
    if status.st_mode & denied_bits:
        with suppress(OSError):  # some network drives keep no permissions
            output.chmod(stat.S_IMODE(status.st_mode) & ~denied_bits)
