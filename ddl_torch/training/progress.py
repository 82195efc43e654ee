"""One progress bar for an entire run, since epochs only set the checkpoint interval."""

from time import monotonic
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from rich.progress import MofNCompleteColumn, Progress

from ddl_torch._utils.console import console, format_remaining_time, print_status
from ddl_torch.training.callbacks import get_validation_score


class StepProgress(ProgressBar):
    """Shows steps, remaining time and loss, and prints one log line for each validation."""

    _is_enabled = True

    def disable(self) -> None:
        """Suppress all output. Lightning calls this on every rank but 0."""
        self._is_enabled = False

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        is_shown = self._is_enabled and console.is_terminal
        self._bar = Progress(*columns, console=console, disable=not is_shown)
        self._task = self._bar.add_task("", total=trainer.max_steps, completed=trainer.global_step)
        self._bar.start()
        self._first_step, self._start_time = trainer.global_step, monotonic()

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        description = f"loss {float(outputs['loss']):8.4g}"
        self._bar.update(self._task, completed=trainer.global_step, description=description)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        step, max_steps = trainer.global_step, trainer.max_steps
        line = f"step {step} of {max_steps}: {get_validation_score(trainer):.2f} dB on validation"
        if hasattr(self, "_start_time") and self._first_step < step < max_steps:
            seconds_per_step = (monotonic() - self._start_time) / (step - self._first_step)
            line += f"; {format_remaining_time(seconds_per_step * (max_steps - step))}"
        if self._is_enabled:
            print_status(line)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._stop_bar()

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._stop_bar()

    def _stop_bar(self) -> None:
        if (bar := getattr(self, "_bar", None)) and not bar.disable:
            bar.stop()
