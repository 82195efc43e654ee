"""Signals that request termination, as exceptions, so that temporary files are removed."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Raise `SystemExit(128 + number)` on SIGTERM and SIGHUP.

    A signal that is ignored, as under `nohup`, or that has a handler already is left as it is.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [
        number
        for number in _TERMINATION_SIGNALS
        if is_main_thread and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in numbers:
        signal.signal(number, _raise_system_exit)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _raise_system_exit(number: int, frame: FrameType | None) -> None:
    # Schedulers and shells often signal twice, which would interrupt the clean-up.
    signal.signal(number, signal.SIG_IGN)
    raise SystemExit(128 + number)
