"""The checkpoint format: one file of tensors and plain values, which loads without running code."""

import hashlib
import zipfile
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ddl_torch import __version__
from ddl_torch._utils.resources import list_shipped_checkpoints
from ddl_torch.errors import InputError, prefix_errors_with_path
from ddl_torch.io import write_atomically
from ddl_torch.io.files import limits
from ddl_torch.io.files.opening import list_zip_members
from ddl_torch.methods.allocation_limit import AllocationLimit
from ddl_torch.methods.base import Method, Provenance
from ddl_torch.methods.migrations import migrate_settings
from ddl_torch.tasks import build_task

FORMAT_VERSION = 1


def save_checkpoint(method: Method, path: Path) -> None:
    """Write a method's name, settings, task, provenance and weights to one file, atomically.

    Args:
        method: The method to store.
        path: The output file.
    """
    task = method.task
    contents = {
        "ddl_torch_format": FORMAT_VERSION,
        "written_by": __version__,
        "method": {"name": method.name, "settings": asdict(method.settings)},
        "task": task and {"name": task.name, "settings": asdict(task)},
        "provenance": asdict(method.provenance),
        "weights": {key: value.cpu().contiguous() for key, value in method.state_dict().items()},
    }
    # Saving to a stream keeps the file's name, which may be a patient's, out of the archive.
    with write_atomically(path) as temporary, temporary.open("wb") as stream:
        torch.save(contents, stream)


def restore_method[M: Method](
    cls: type[M],
    contents: Mapping[str, Any],
    path: Path,
    settings: Mapping[str, Any],
    *,
    limit_allocation: bool,
) -> M:
    """Build the method in a checkpoint, on the CPU and in evaluation mode.

    Args:
        cls: The method's class.
        contents: The result of `read_checkpoint`.
        path: The file that `contents` came from.
        settings: Values that override the stored settings.
        limit_allocation: Whether to refuse settings that allocate far more than the file's size.
    """
    try:
        with prefix_errors_with_path(path):
            task = contents["task"] and build_task(**contents["task"])
            values = migrate_settings(cls.name, contents["method"]["settings"]) | dict(settings)
            with AllocationLimit(path.stat().st_size) if limit_allocation else nullcontext():
                method = cls.from_values(task, values)
            method.task = task
            method.provenance = Provenance(**contents["provenance"])
            method.load_state_dict(contents["weights"])
    except LookupError, TypeError, AttributeError, RuntimeError, MemoryError:
        cause = f"do not fit {', '.join(settings)}" if settings else "or settings are damaged"
        raise InputError(f"{path}: its weights {cause}.") from None
    return method.eval()


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Verify the checksums and the format version of a checkpoint, and return its contents.

    Args:
        path: The checkpoint file.

    Raises:
        InputError: If the file is missing, corrupt, not a checkpoint, or of a newer format.
    """
    try:
        # torch.load checks no checksums, and would return flipped bits as weights.
        with zipfile.ZipFile(path) as archive:
            limits.IN_MEMORY_BYTES.check(
                sum(m.file_size for m in list_zip_members(archive, path)), path
            )
            if archive.testzip() is not None:
                raise zipfile.BadZipFile
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise InputError(f"{path}: no such checkpoint.") from None
    except InputError:
        raise
    except Exception:  # Corrupt input can make the unpickler raise any exception.
        raise InputError(f"{path}: not a ddl checkpoint, or a damaged one.") from None
    version = contents.get("ddl_torch_format") if isinstance(contents, dict) else None
    if version is None:
        raise InputError(f"{path}: not a ddl checkpoint; use the model.ckpt of a training run.")
    if version != FORMAT_VERSION:
        raise InputError(f"{path}: checkpoint format {version} needs a newer ddl-torch.")
    match contents:
        case {"method": {"name": str()}}:
            return contents
    raise InputError(f"{path}: its weights or settings are damaged.")


def compute_file_digest(path: Path) -> str:
    """Return 8 hex digits of SHA-256, to identify a file whose name may be a patient's.

    Args:
        path: The checkpoint file.
    """
    return hashlib.sha256(path.read_bytes()).hexdigest()[:8]


def find_checkpoint_file(model: str | PathLike[str]) -> Path | None:
    """Resolve a model to its checkpoint file, which need not exist.

    Args:
        model: The name of a shipped checkpoint, a file path or a run directory.

    Returns:
        The file's path, or None if `model` is a bare word that is none of these.
    """
    if (shipped := list_shipped_checkpoints().get(str(model))) is not None:
        return shipped
    path = Path(model)
    if not (path.suffix or len(path.parts) > 1 or path.exists()):
        return None
    return path / "model.ckpt" if path.is_dir() else path
