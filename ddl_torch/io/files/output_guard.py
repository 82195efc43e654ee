"""The check that no output of a command replaces one of its inputs or another of its outputs."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ddl_torch.errors import InputError
from ddl_torch.io.files.opening import AnyPath, get_suffix
from ddl_torch.io.files.permissions import restrict_permissions


@dataclass(frozen=True)
class Output:
    """A file or directory that a command writes.

    Attributes:
        path: The path as the user gave it.
        flag: The option that names an additional output, such as `--maps`. Such a flag can be
            mistaken for one that reads a file, so it never replaces an existing one.
    """

    path: Path
    flag: str | None = None

    def list_paths(self) -> list[Path]:
        """Return `path` and the sidecar files that its format writes beside it."""
        is_bart = get_suffix(self.path) == ".cfl"
        return [self.path, self.path.with_suffix(".hdr")] if is_bart else [self.path]


def guard_outputs(outputs: Iterable[Output], inputs: Iterable[AnyPath]) -> None:
    """Refuse outputs that would destroy data. Symbolic links, hard links and `..` are resolved.

    Args:
        outputs: Everything that the command writes.
        inputs: Every file and directory that the command reads. Each existing file below an
            input directory counts as an input.

    Raises:
        InputError: An output is an input, overlaps another output, or replaces a file that the
            user did not name as the main output.
    """
    input_ids = {_get_file_id(Path(path).resolve()) for path in inputs} - {None}
    reserved_paths: list[Path] = []
    for output in outputs:
        for path in output.list_paths():
            target = path.resolve()
            _require_not_input(path, target, input_ids)
            if any(
                target.is_relative_to(other) or other.is_relative_to(target)
                for other in reserved_paths
            ):
                raise InputError(f"{path} would overwrite or lie in another output; rename it.")
            if parent := next(filter(Path.is_file, target.parents), None):
                raise InputError(
                    f"{path} cannot be written: {parent} is a file; choose another path."
                )
            if output.flag and target.is_file():
                raise InputError(
                    f"{path} exists, and {output.flag} writes a file and does not read one; "
                    "choose a new name or remove the file."
                )
            if path != output.path and target.exists() and not _is_bart_header(target):
                raise InputError(
                    f"{output.path} would replace {path}, which is not a BART header; "
                    "choose another output."
                )
            reserved_paths.append(target)


def restrict_outputs(outputs: Iterable[Output], inputs: Collection[Path]) -> None:
    """Make written outputs and their sidecars as private as the inputs.

    Args:
        outputs: The existing outputs of a command.
        inputs: The files and directories that it read.
    """
    for output in outputs:
        for path in output.list_paths():
            restrict_permissions(path, inputs)


def _require_not_input(path: Path, target: Path, input_ids: set[tuple[int, int] | None]) -> None:
    if _get_file_id(target) in input_ids:
        raise InputError(f"{path} is the input; choose another output.")
    if target.is_file():
        for parent in (*target.parents, *path.parent.resolve().joinpath(path.name).parents):
            if _get_file_id(parent) in input_ids:
                raise InputError(
                    f"{path} is a file in the input directory {parent}; choose another output."
                )


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Return the device and inode numbers, or None if `path` does not exist."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino
    return None


def _is_bart_header(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b"# Dimensions" in file.read(4096)
