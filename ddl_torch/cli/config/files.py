"""Support for config files that start with a byte order mark or comments."""

import re
from io import StringIO
from itertools import takewhile
from pathlib import Path

from hydra._internal.core_plugins import file_config_source

from ddl_torch.io.files.opening import read_text

_PREAMBLE_LINE = re.compile(r"\s*(#.*|---\s*(#.*)?)?")
_PACKAGE_DIRECTIVE = re.compile(r"\s*#+\s*@package\s+(\S+)")


def accept_byte_order_marks() -> None:
    """Patch Hydra's file reader to find `# @package` after a byte order mark or a comment.

    Otherwise Hydra misses the directive, and ignores the experiment.
    """

    def open_config(path: str, encoding: str) -> StringIO:
        stream = StringIO(_move_package_directive(read_text(Path(path))))
        stream.name = path  # for YAML's errors
        return stream

    vars(file_config_source)["open"] = open_config


def _move_package_directive(text: str) -> str:
    """Put `# @package` on line 1, and blank the other leading comments. Keys keep their lines."""
    lines = re.split(r"\r?\n", text)
    preamble = list(takewhile(_PREAMBLE_LINE.fullmatch, lines))
    directives = filter(None, map(_PACKAGE_DIRECTIVE.match, preamble))
    header = [f"# @package {match[1]}" for match in directives][:1]
    padding = [""] * (len(preamble) - len(header))
    return "\n".join([*header, *padding, *lines[len(preamble) :]])
