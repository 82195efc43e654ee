"""Delimited text tables, as spreadsheets and scanners save them."""

import csv
import re
from collections.abc import Collection
from io import StringIO
from pathlib import Path
from typing import NamedTuple

from ddl_torch.errors import InputError
from ddl_torch.io.files.opening import read_text, report_read_errors

# In order of precedence: a comma may also be a decimal mark, and a space part of a cell.
_DELIMITERS = ("\t", ";", "|", ",", " ")
_DECIMAL_COMMA = re.compile(r"(?<!\S)[-+\u2212]?\d+,\d+(?:[eE][-+]?\d+)?(?:°|deg|rad)?(?!\S)")
_NUMERIC_TEXT_PATTERN = re.compile(r"[-+\d.,eE ]+")
_QUOTED_TEXT_PATTERN = re.compile(r'"[^"]*"')
_COMMENT_WITH_ONE_QUOTE = re.compile(r'^( *(?:#|%|//)[^"\n]*)"(?=[^"\n]*$)', re.MULTILINE)
_ZERO_WIDTH_PATTERN = re.compile("[\u200b\ufeff]")


class Row(NamedTuple):
    """A row that is not empty.

    Attributes:
        line_number: The row's first line in the file, from 1.
        cells: The stripped cells, without trailing empty ones.
    """

    line_number: int
    cells: tuple[str, ...]

    def get_cell(self, index: int) -> str:
        """Return a cell, or an empty string beyond the end of the row.

        Args:
            index: The column, from 0.
        """
        return self.cells[index] if index < len(self.cells) else ""

    @property
    def is_comment(self) -> bool:
        """Whether the row starts with `#`, `%` or `//`."""
        return self.cells[0].startswith(("#", "%", "//"))


def read_table(path: Path, titles: Collection[str] = ()) -> list[Row]:
    """Split a text file into rows and cells, with any preamble and header.

    Args:
        path: A UTF-8 file, delimited by tabs, semicolons, `|`, commas or spaces.
        titles: Lower-case column titles. A delimiter that puts all of them in one row is used.
            Otherwise it is the first that occurs in most lines at the end of the file.
    """
    text = _COMMENT_WITH_ONE_QUOTE.sub(r"\1", _ZERO_WIDTH_PATTERN.sub("", read_text(path)))
    with report_read_errors(path):
        for delimiter in _DELIMITERS if titles else ():
            rows, is_complete = _split_rows(text, delimiter)
            if find_header(rows, titles) is not None:
                break
        else:
            rows, is_complete = _split_rows(text, _detect_delimiter(text))
    if not is_complete:
        line_number = rows[-1].line_number if rows else 1
        raise InputError(
            f'{path}, line {line_number}: a quotation mark (") is not closed; close it.'
        )
    return rows


def find_header(rows: list[Row], titles: Collection[str]) -> int | None:
    """Return the index of the first row that has all `titles`, or None.

    Args:
        rows: The rows of a table.
        titles: Lower-case column titles, which are matched case-insensitively.
    """
    headers = (i for i, row in enumerate(rows) if {*titles} <= {c.lower() for c in row.cells})
    return next(headers, None)


def _detect_delimiter(text: str) -> str:
    lines = [
        _QUOTED_TEXT_PATTERN.sub('""', line.strip())
        for line in text.splitlines()
        if line.strip(" \t;|,")
    ]
    tail = lines[len(lines) // 2 :]  # The first half may be a preamble.
    # One line such as `3,37.5` shows that the comma in `4,60` is a delimiter too.
    if not any(
        "," in _DECIMAL_COMMA.sub("", line)
        for line in lines
        if _NUMERIC_TEXT_PATTERN.fullmatch(line)
    ):
        tail = [_DECIMAL_COMMA.sub("0", line) for line in tail]
    candidates = (
        delimiter
        for delimiter in _DELIMITERS
        if 2 * sum(delimiter in line for line in tail) > len(tail)
    )
    return next(candidates, " ")


def _split_rows(text: str, delimiter: str) -> tuple[list[Row], bool]:
    """Return the rows, and whether the last quoted cell is closed."""
    if delimiter == " ":
        text = re.sub(r"[^\S\n]", " ", text)
    # The added empty line is lost only inside an open quotation.
    reader = csv.reader(StringIO(text + "\n\n"), delimiter=delimiter, skipinitialspace=True)
    rows, line_number, fields = [], 1, []
    for fields in reader:
        cells = [field.strip() for field in fields]
        while cells and not cells[-1]:
            cells.pop()
        if any(cell.strip(";,|") for cell in cells):
            rows.append(Row(line_number, tuple(cells)))
        line_number = reader.line_num + 1
    return rows, not fields
