"""The training state that a run resumes from, and the signals that interrupt a training."""

import signal
import threading
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.io import TorchCheckpointIO

from ddl_torch.io import write_atomically


def save_atomically(contents: object, path: Path) -> None:
    """Write an object with `torch.save`, and rename the complete file to `path`.

    `torch.save` is given a stream, because only then do its errors keep their errno.

    Args:
        contents: The object to serialise.
        path: The destination file.
    """
    with write_atomically(path) as temporary, temporary.open("wb") as stream:
        torch.save(contents, stream)


class ResumeCheckpointIO(TorchCheckpointIO):
    """Checkpoint plugin that writes only the resume checkpoint, staged beside it and not in TMPDIR.

    On Slurm's requeue signal, Lightning also saves `hpc_ckpt_N.ckpt` from within a step, and loads
    it automatically in the next job. That state would not reproduce an uninterrupted run.

    Args:
        resume_path: The checkpoint file to write. Requests for other file names are ignored.
    """

    def __init__(self, resume_path: Path) -> None:
        super().__init__()
        self.path = resume_path

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        if Path(path).name == self.path.name:
            save_atomically(checkpoint, self.path)


class KeepSigtermHandler(Callback):
    """Callback that restores the existing SIGTERM handler after Lightning has replaced it.

    Lightning's handler starts a collective operation, which aborts or blocks the other ranks.
    """

    def __init__(self) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if callable(self.handler) and is_main_thread:
            signal.signal(signal.SIGTERM, self.handler)
