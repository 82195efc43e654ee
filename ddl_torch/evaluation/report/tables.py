"""Tables as CSV, plain text, Markdown and LaTeX, with each format's markup escaped."""

import csv
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ddl_torch._utils.console import escape_unprintable
from ddl_torch.evaluation.report.columns import EMPTY_CELL_TEXT, Cell, Column
from ddl_torch.io import write_atomically

Table = tuple[list[Column], list[list[Cell]]]

_LATEX_ESCAPES = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    EMPTY_CELL_TEXT: "--",
}


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    """Write a CSV file atomically, with floats at 6 significant digits and formulas escaped.

    Args:
        path: The file to write.
        rows: The rows. The columns are the union of their keys.
    """
    columns = list(dict.fromkeys(column for row in rows for column in row))
    with (
        write_atomically(path) as temporary,
        # A file name may contain bytes that are not valid UTF-8.
        temporary.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(
            {column: _format_csv_value(value) for column, value in row.items()} for row in rows
        )


def _format_csv_value(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    # Spreadsheets evaluate text that begins like a formula.
    is_formula = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if is_formula else value


def _escape_rows(table: Table, escape_text: Callable[[str], str]) -> list[list[str]]:
    columns, rows = table
    texts = [[column.title for column in columns], *([cell.text for cell in row] for row in rows)]
    return [[escape_text(escape_unprintable(text)) for text in line] for line in texts]


def format_text_table(table: Table) -> str:
    """Format a table as aligned plain text.

    Args:
        table: The columns and rows.
    """
    lines = _escape_rows(table, str)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    alignments = [">" if column.text else "<" for column in table[0]]
    return "\n".join(
        "  ".join(map("{:{}{}}".format, line, alignments, widths, strict=True)).rstrip()
        for line in lines
    )


def format_markdown_table(table: Table, caption: str) -> str:
    """Format a table as Markdown.

    Args:
        table: The columns and rows.
        caption: Plain text to put above the table.
    """

    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", text)

    header, *rows = _escape_rows(table, escape_text)
    rule = ["--:" if column.text else "---" for column in table[0]]
    body = "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *rows))
    return f"{escape_text(escape_unprintable(caption))}\n\n{body}"


def format_latex_table(table: Table, caption: str) -> str:
    """Format a table as LaTeX, which requires the packages booktabs and graphicx.

    Args:
        table: The columns and rows.
        caption: The caption, as plain text.
    """

    def escape_text(text: str) -> str:
        return re.sub(r"(?<!\w)-(?=\d)", "$-$", text.translate(str.maketrans(_LATEX_ESCAPES)))

    header, *rows = (" & ".join(line) + r" \\" for line in _escape_rows(table, escape_text))
    alignments = "".join("r" if column.text else "l" for column in table[0])
    lines = (
        r"\begin{table*}\centering % needs \usepackage{booktabs,graphicx}",
        rf"\caption{{{escape_text(escape_unprintable(caption))}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{alignments}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        *(r"\end{tabular}}", r"\end{table*}", ""),
    )
    return "\n".join(lines)
