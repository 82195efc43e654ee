"""Messages and progress on standard error."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import Progress, track

from ddl_torch.messages import WarningMessage, format_message

# No markup: file names may contain brackets.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_status(message: str) -> None:
    """Print a status line to standard error.

    Args:
        message: The text, printed without a prefix or markup.
    """
    console.print(message)


def print_message(message: str) -> None:
    """Print a note or, in bold yellow, a warning, with its severity as a prefix.

    Args:
        message: A `Message`, or a plain string for a note.
    """
    style = "bold yellow" if isinstance(message, WarningMessage) else None
    console.print(escape_unprintable(format_message(message)), style=style)


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None
) -> Iterable[T]:
    """Iterate over `items` with a transient progress bar, if standard error is a terminal.

    Args:
        items: The items to iterate over.
        description: The label of the bar.
        total: The number of items, if `items` has no length.
    """
    is_hidden = not console.is_terminal
    return track(items, description, total, console=console, transient=True, disable=is_hidden)


@contextmanager
def show_progress_bar(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Show a transient progress bar, if standard error is a terminal.

    Args:
        description: The label of the bar.
        total: The number of steps.

    Yields:
        A function that advances the bar by a number of steps.
    """
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        yield partial(bar.advance, bar.add_task(description, total=total))


def format_duration(seconds: float) -> str:
    """Format a duration as in `<1 s`, `45 s`, `12 min` or `2.5 h`.

    Args:
        seconds: The duration.
    """
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 1 else "<1 s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def format_remaining_time(seconds: float) -> str:
    """Format a time estimate as in `about 12 min left`.

    Args:
        seconds: The remaining time, which is shown as at least 1 s.
    """
    return f"about {format_duration(max(seconds, 1))} left"


def escape_unprintable(text: str) -> str:
    """Replace unprintable characters with their Python escape sequences.

    Args:
        text: A string such as a file name, which may contain control characters and undecodable
            bytes.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
