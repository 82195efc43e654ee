"""Opening files, on disk or in a zip, so that every failure names the file."""

import glob
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import IO

import numpy as np

from ddl_torch.errors import InputError, report_allocation_errors
from ddl_torch.io.files import limits

AnyPath = str | PathLike[str]
Decoder = Callable[[IO[bytes]], Iterator[np.ndarray]]

MM_PER_UNIT = {
    **{"m": 1e3, "cm": 10.0, "mm": 1.0, "nm": 1e-6},
    # ImageJ writes the escape sequence literally.
    **dict.fromkeys(("um", "µm", "μm", "micron", "microns", "\\u00B5m"), 1e-3),
}


class NotAScanError(Exception):
    """A valid file that contains no supported image. The message is the reason for skipping it."""


@dataclass(frozen=True)
class Source:
    """A file on disk, or a member of a zip.

    Attributes:
        file: The file on disk.
        member: The name within `file`, if that is a zip.
    """

    file: Path
    member: str | None = None

    @property
    def path(self) -> Path:
        """The path for messages and sorting, which treats a zip as a directory."""
        return self.file / (self.member or "").lstrip("/")


def require_existing_path(path: AnyPath) -> Path:
    """Return `path` as a `Path`, after checking that it exists.

    Args:
        path: A file or directory.

    Raises:
        InputError: It does not exist. The message suggests a file of that name with a suffix.
    """
    if not (path := Path(path)).exists():
        # BART names its files without their suffix, and Windows hides suffixes.
        candidates = sorted(path.parent.glob(glob.escape(path.name) + ".*"))
        hint = f"did you mean {candidates[0].name}?" if candidates else "check the path."
        raise InputError(f"{path} does not exist; {hint}")
    return path


def get_suffix(path: Path) -> str:
    """Return the lower-case suffix of a path, with `.nii.gz` as one suffix.

    Args:
        path: Any path; it need not exist.
    """
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def join_truncated(items: list[str], max_items: int = 6) -> str:
    """Join the first items with semicolons and count the others, as in `a; b; and 3 more`.

    Args:
        items: The strings to list in a message.
        max_items: The number of items to show.
    """
    overflow = [f"and {len(items) - max_items} more"] if len(items) > max_items else []
    return "; ".join(items[:max_items] + overflow)


def get_natural_sort_key(path: Path) -> tuple[list[str | int], str]:
    """Return a case-insensitive sort key that puts p2 before p10.

    Args:
        path: The path to sort.
    """
    parts = re.split(r"(\d+)", str(path).lower())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], str(path)


@contextmanager
def report_read_errors(path: Path) -> Iterator[None]:
    """Convert any parser exception to a one-line `InputError`, and suppress warnings.

    `InputError` and `NotAScanError` pass through unchanged.

    Args:
        path: The file that the message names.
    """
    try:
        # Scanners deviate from their standards, and parsers warn about each such tag.
        with (
            warnings.catch_warnings(action="ignore"),
            report_allocation_errors(path, "the file is too large for this machine, or damaged"),
        ):
            yield
    except InputError, NotAScanError:
        raise
    except PermissionError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}); check its permissions."
        ) from error
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")[:200] or type(error).__name__
        raise InputError(f"{path} cannot be read ({cause}); replace or remove it.") from error


def read_text(path: Path) -> str:
    """Read a UTF-8 text file, with or without a byte-order mark.

    Args:
        path: The file.

    Raises:
        InputError: It is unreadable or in another encoding.
    """
    with report_read_errors(path):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text; save it in that encoding.") from None


def list_zip_members(archive: zipfile.ZipFile, path: Path) -> list[zipfile.ZipInfo]:
    """List the members of a zip, after checking their count and total size against the limits.

    The declared sizes are reliable, because `zipfile` reads no further than them.

    Args:
        archive: The open zip.
        path: Its path on disk.
    """
    members = archive.infolist()
    limits.FILE_COUNT.check(len(members), path)
    limits.check_expansion(sum(member.file_size for member in members), path.stat().st_size, path)
    return members


def open_sources(sources: Iterable[Source]) -> Generator[tuple[Source, IO[bytes]]]:
    """Open sources one at a time.

    Args:
        sources: Files and zip members. Consecutive members share one open zip, whose index is slow
            to parse.

    Yields:
        Each source and its binary file, which is closed when the next is requested.
    """
    for (file, is_zipped), group in groupby(sources, lambda s: (s.file, s.member is not None)):
        with ExitStack() as stack:
            with report_read_errors(file):
                archive = stack.enter_context(zipfile.ZipFile(file)) if is_zipped else None
            for source in group:
                with report_read_errors(source.path):
                    handle = archive.open(str(source.member)) if archive else file.open("rb")
                with handle:
                    yield source, handle


def stream_slices(
    source_decoders: list[tuple[Source, Decoder]], *, finite: bool
) -> Iterator[np.ndarray]:
    """Run each decoder on its source, and stream the decoded slices.

    Args:
        source_decoders: Each source with the function that decodes its open file.
        finite: Whether to raise `InputError` for NaN and infinite values.

    Yields:
        Writable C-ordered float32 slices, (rows, columns) or (rows, columns, channels).
    """
    with closing(open_sources(source for source, _ in source_decoders)) as open_files:
        for (source, file), (_, decode) in zip(open_files, source_decoders, strict=True):
            planes = decode(file)
            while True:
                with report_read_errors(
                    source.path
                ):  # never held across a yield: it silences warnings
                    if (plane := next(planes, None)) is None:
                        break
                    plane = np.array(plane, dtype=np.float32, order="C")
                if finite:
                    require_finite(plane, source.path)
                yield plane


def require_finite(array: np.ndarray, path: Path) -> None:
    """Raise `InputError` if an array contains NaN or infinite values.

    Args:
        array: Values of any shape.
        path: The file that the message names.
    """
    if not np.isfinite(array).all():
        raise InputError(f"{path} holds NaN or infinite values; replace them with numbers.")


def read_raw_planes(
    file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype
) -> Iterator[np.ndarray]:
    """Read consecutive C-ordered planes from the file's current position.

    Args:
        file: A binary file of uncompressed values.
        shape: (planes, rows, columns, ...).
        dtype: The stored type, with its byte order.

    Yields:
        Read-only arrays of `shape[1:]`.

    Raises:
        EOFError: The file ends before the last plane.
    """
    plane_bytes = math.prod(shape[1:]) * dtype.itemsize
    for index in range(shape[0]):
        data = file.read(plane_bytes)
        if len(data) < plane_bytes:
            raise EOFError(f"it ends in slice {index + 1} of {shape[0]}")
        yield np.frombuffer(data, dtype).reshape(shape[1:])
