"""Messages for the user, with a severity."""

import warnings
from collections.abc import Iterable
from typing import ClassVar, Literal


class Message(str):
    """A string that reports an assumption or a processing step. A plain `str` counts as one."""

    severity: ClassVar[Literal["note", "warning"]] = "note"


class WarningMessage(Message):
    """A message that the result may be wrong, or that measured samples were discarded.

    String operations return a plain `str`, so build the complete text first.
    """

    severity = "warning"


class DataWarning(UserWarning):
    """The category under which Python callers receive each `WarningMessage`."""


def format_message(message: str) -> str:
    """Prefix a message with its severity, as in `warning: 2 views are masked`.

    Args:
        message: A `Message`, or a plain string for a note.
    """
    return f"{getattr(message, 'severity', Message.severity)}: {message}"


def publish_messages(messages: Iterable[str]) -> list[Message]:
    """Issue a `DataWarning` for each warning, on behalf of the calling entry point.

    Args:
        messages: Plain strings and messages, in any order.

    Returns:
        The distinct messages, notes first.
    """
    distinct = dict.fromkeys(
        text if isinstance(text, Message) else Message(text) for text in messages
    )
    ordered = sorted(distinct, key=lambda message: message.severity == "warning")
    for message in ordered:
        if message.severity == "warning":
            warnings.warn(str(message), DataWarning, stacklevel=3)
    return ordered
