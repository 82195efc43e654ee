"""Parsing of the view angles in a text table: a bare list, a spreadsheet or a scanner log."""

import re
import unicodedata
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.files.tables import Row, read_table

_NUMBER_PATTERN = re.compile(
    r"'?(?P<number>[-+\u2212]?(?:\d{1,3}(?:,\d{3})+\.\d+|\d{1,3}(?:\.\d{3})+,\d+"
    r"|\d{1,3}(?: \d{3})+(?:[.,]\d+)?|\d+\.?|\d*[.,]\d+)(?:e[-+]?\d+)?)"
    r"\s*(?P<unit>°|deg(?:rees?)?|rad(?:ians?)?)?",
    re.IGNORECASE,
)
_MISSING_VALUE_PATTERN = re.compile(
    r"|[-+]?(nan|inf|infinity)|n/?a|null|none|#n/a|#[a-z/0]+[!?]", re.IGNORECASE
)
_ANGLE_UNIT_PATTERN = re.compile(r"°|(?<![a-z])(?:deg(?:rees?)?|rad(?:ians?)?)(?![a-z])")
_ANGLE_TITLE = re.compile(r"ang[lou]|theta|θ|winkel|rotation|tilt|(?<![a-z])(ang|rot|phi|omega)\b")
# Words of a caption, which spaces would otherwise split into column titles.
_CAPTION_WORDS = frozenset(("list", "table", "log", "of", "for", "in"))
_TIME_TITLE = re.compile(r"time|exposure|[(\[]m?s[)\]]")


class AngleColumn(NamedTuple):
    """The angle column of a table.

    Attributes:
        values: One angle per view, (views,), in the unit of the file.
        unit: "deg", "rad", or "" if the table states none.
        notes: Messages about what was inferred.
    """

    values: np.ndarray
    unit: str
    notes: tuple[str, ...]


def read_angle_column(path: Path) -> AngleColumn:
    """Read one angle per view from a text table, by the rules in docs/tables.md.

    Args:
        path: The text file.

    Returns:
        The angles, with their unit if the table states one.

    Raises:
        InputError: If the angle column is missing or ambiguous, or has a non-numeric cell.
    """
    rows = [_strip_comment(_normalise_row(row)) for row in read_table(path)]
    rows = _transpose_list(rows)
    headers, body = _locate_body(path, rows)
    if _has_comma_columns(path, headers, body):
        rows = [row._replace(cells=tuple(" ".join(row.cells).split(","))) for row in rows]
        headers, body = _locate_body(path, rows)
    width = max(len(row.cells) for row in body)
    titles = _get_titles(path, headers, body)
    columns = {
        index: np.array([_parse_number(row.get_cell(index)) for row in body])
        for index in range(width)
    }
    numeric_columns = {
        i: values for i, values in columns.items() if np.isfinite(values).mean() >= 0.5
    }
    index, notes = _select_column(path, numeric_columns, titles, body[0])
    _check_cells(path, body, index, columns[index])
    unit = parse_angle_unit(f"{body[0].get_cell(index)} {titles[index]}")
    return AngleColumn(columns[index], unit, notes)


def parse_angle_unit(text: str) -> str:
    """Extract the first angle unit that a text names.

    Args:
        text: A cell, title or label, in any case.

    Returns:
        "deg", "rad", or an empty string if there is no unit.
    """
    match = _ANGLE_UNIT_PATTERN.search(text.lower())
    return match[0][:3].replace("°", "deg") if match else ""


def _parse_number(cell: str) -> float:
    """Return NaN for text. Of a comma and a point, the later one is the decimal mark."""
    if not (match := _NUMBER_PATTERN.fullmatch(cell)):
        return np.nan
    text = match["number"].replace("\u2212", "-")
    grouping = "," if text.rfind(".") > text.rfind(",") else "."
    return float(text.replace(grouping, "").replace(" ", "").replace(",", "."))


def _is_angle_title(title: str) -> bool:
    return bool(_ANGLE_TITLE.search(title.lower().replace("_", " ")) or parse_angle_unit(title))


def _normalise_row(row: Row) -> Row:
    """Convert full-width digits and non-breaking spaces to ASCII."""
    return row._replace(cells=tuple(unicodedata.normalize("NFKC", cell) for cell in row.cells))


def _is_comment(row: Row) -> bool:
    return row.is_comment and not _MISSING_VALUE_PATTERN.fullmatch(row.cells[0])


def _strip_comment(row: Row) -> Row:
    """Remove a comment that follows a number."""
    for index, cell in enumerate(row.cells):
        value, mark, _ = cell.partition("#")
        if _MISSING_VALUE_PATTERN.fullmatch(cell):
            continue
        if mark and _NUMBER_PATTERN.fullmatch(
            value.strip() or (row.cells[index - 1] if index else "")
        ):
            return row._replace(cells=(*row.cells[:index], *value.split()))
    return row


def _transpose_list(rows: list[Row]) -> list[Row]:
    """Turn angles that fill one row, with or without a title or brackets, into a column."""
    numeric_rows = [
        row._replace(cells=(row.cells[0].lstrip("["), *row.cells[1:-1], row.cells[-1].rstrip("]")))
        for row in rows
        if len(row.cells) > 1
        and not row.is_comment
        and _NUMBER_PATTERN.fullmatch(row.cells[-1].rstrip("]"))
    ]
    longest_row = max(numeric_rows, key=lambda row: len(row.cells), default=None)
    if longest_row is None:
        return rows
    titled_rows = [row for row in numeric_rows if _is_angle_title(row.cells[0])]
    if len(titled_rows) == 1 and len(titled_rows[0].cells) == len(longest_row.cells) > len(rows):
        longest_row = titled_rows[0]
    elif any(row.line_number > longest_row.line_number for row in rows) or any(
        2 * len(row.cells) > len(longest_row.cells)
        for row in numeric_rows
        if row is not longest_row
    ):
        return rows
    titles = [row for row in rows if row.line_number < longest_row.line_number][-1:]
    # A header of the same width belongs to a table of one view.
    if titles and len(titles[0].cells) == len(longest_row.cells) and not titled_rows:
        return rows
    titles = [row for row in titles if not _NUMBER_PATTERN.fullmatch(row.cells[-1])]
    return titles + [Row(longest_row.line_number, (cell,)) for cell in longest_row.cells if cell]


def _locate_body(path: Path, rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """Return the text rows above the table's body, and the body without a footer."""
    patterns = [
        ()
        if row.is_comment
        else tuple(i for i, c in enumerate(row.cells) if _NUMBER_PATTERN.fullmatch(c))
        for row in rows
    ]
    if not any(patterns):
        raise InputError(f"{path} holds no numbers; list one angle a line.")
    # The last of equally frequent patterns is the table's, and the others the preamble's.
    ((numeric_columns, _),) = Counter(filter(None, reversed(patterns))).most_common(1)
    width = len(rows[len(rows) - 1 - patterns[::-1].index(numeric_columns)].cells)

    def is_data_row(row: Row, pattern: tuple[int, ...]) -> bool:
        """Include a row with a faulty cell, which must be reported and not taken for a title."""
        if re.fullmatch(r"(total|sum|mean|average)?:?", row.cells[0].lower()) and (
            row.cells[0] or numeric_columns[0] == 0
        ):
            return False  # A footer, or the header `,0` of an unnamed pandas column.
        if numeric_columns[0] in pattern and len(row.cells) == width:
            return True
        non_numeric_cells = [
            row.get_cell(index) for index in numeric_columns if index not in pattern
        ]
        return bool(pattern or any(non_numeric_cells)) and all(
            map(_MISSING_VALUE_PATTERN.fullmatch, non_numeric_cells)
        )

    is_data = list(map(is_data_row, rows, patterns, strict=True))
    runs = [list(run) for data, run in groupby(range(len(rows)), is_data.__getitem__) if data]
    max_run_length = max(map(len, runs))

    def get_headers(run_index: int) -> list[Row]:
        return rows[runs[run_index - 1][-1] + 1 if run_index else 0 : runs[run_index][0]]

    # A preamble may hold numbers too. The body is the first long run under a header of angles.
    titled_runs = (
        index
        for index, run in enumerate(runs)
        if 2 * len(run) > max_run_length
        and any(_is_angle_title(" ".join(r.cells)) for r in get_headers(index)[-2:])
        and (index == 0 or not get_headers(index)[-1].is_comment or len(runs[index - 1]) < 3)
    )
    first_run = next(titled_runs, 0)
    headers = get_headers(first_run)
    header_cells = {row.cells for row in headers}
    while first_run and {row.cells for row in get_headers(first_run - 1)} & header_cells:
        first_run -= 1
    body = rows[runs[first_run][0] : runs[-1][-1] + 1]
    return headers, [row for row in body if not _is_comment(row) and row.cells not in header_cells]


def _has_comma_columns(path: Path, headers: list[Row], body: list[Row]) -> bool:
    """Return whether lines such as `1,5` are two columns of integers, and not decimal numbers."""
    if not all(re.fullmatch(r"-?\d+,\d+", " ".join(row.cells)) for row in body):
        return False
    if headers:
        titles = " ".join(headers[-1].cells).split(",")
        is_unit = [
            bool(_ANGLE_UNIT_PATTERN.fullmatch(title.strip(" ()[]").lower())) for title in titles
        ]
        if len(titles) == 2 and any(map(_is_angle_title, titles)) and not any(is_unit):
            return True
    if any(re.search(r",0\d", row.cells[0]) for row in body):  # An integer has no leading zero.
        return False
    decimals = np.array([_parse_number(row.cells[0]) for row in body])
    pairs = np.array([row.cells[0].split(",") for row in body], float).T
    angle_candidates = [
        pairs[1 - i] for i in (0, 1) if _is_index(pairs[i]) and np.ptp(pairs[1 - i])
    ]
    if not angle_candidates:
        return False
    if _is_evenly_spaced(angle_candidates[0]) == _is_evenly_spaced(decimals):
        raise InputError(
            f"{path}, line {body[-1].line_number}: {body[-1].cells[0]} is one number with a "
            "decimal comma, or an index and an angle; use a decimal point, or add the header "
            "index,angle."
        )
    return _is_evenly_spaced(angle_candidates[0])


def _is_index(values: np.ndarray) -> bool:
    return bool(values[0] in (0, 1) and (np.diff(values) == 1).all())


def _is_evenly_spaced(values: np.ndarray) -> bool:
    steps = np.diff(values)
    return bool(np.ptp(steps) <= 0.02 * abs(steps.mean()))


def _get_titles(path: Path, headers: list[Row], body: list[Row]) -> list[str]:
    """Join the one or two header rows (titles, units) that are as wide as the body."""
    widths = Counter(len(row.cells) for row in body)
    width, titles = widths.most_common(1)[0][0], [""] * max(widths)
    has_unit_row = bool(headers) and not _ANGLE_TITLE.search(" ".join(headers[-1].cells).lower())
    for header in headers[-2 if has_unit_row else -1 :]:
        cells = list(header.cells)
        if width == 1:
            cells = [" ".join(cells)]
        elif _CAPTION_WORDS.intersection(map(str.lower, cells)):
            continue
        if len(cells) > width:  # In a table delimited by spaces, `#` and `(deg)` are cells.
            cells = [cell for cell in cells if cell not in ("#", "%", "//")]
            cells = re.sub(r"\t(?=[(\[])", " ", "\t".join(cells)).split("\t")
        if len(cells) == width or (width < len(cells) <= len(titles)):
            for index, cell in enumerate(cells):
                titles[index] = f"{cell} {titles[index]}".strip()
    # An unquoted decimal comma in a comma-separated table shifts the cells that follow it.
    integer_headers = [
        header
        for header in headers[-1:]
        for index, title in enumerate(header.cells)
        if len(header.cells) > 1
        and _is_angle_title(title)
        and all(re.fullmatch(r"-?\d+", row.get_cell(index)) for row in body)
    ]
    shortest_row = min(integer_headers + body, key=lambda row: len(row.cells))
    for row in body:
        extra_indices = range(len(shortest_row.cells), len(row.cells))
        if any(
            _NUMBER_PATTERN.fullmatch(row.cells[index]) and not titles[index]
            for index in extra_indices
        ):
            raise InputError(
                f"{path}, line {row.line_number}: {' | '.join(row.cells)} has {len(row.cells)} "
                f"cells, but line {shortest_row.line_number} has {len(shortest_row.cells)} "
                f"({' | '.join(shortest_row.cells)}); give every row the same columns."
            )
    return titles


def _select_column(
    path: Path, columns: dict[int, np.ndarray], titles: list[str], first_row: Row
) -> tuple[int, tuple[str, ...]]:
    """Return the index of the angles among the numeric `columns`, and a note if it is inferred."""
    titled_columns = [index for index in columns if _is_angle_title(titles[index])]
    if not titled_columns and any(map(_is_angle_title, titles)):
        # That column holds no numbers, which the caller reports.
        return list(map(_is_angle_title, titles)).index(True), ()
    if len(titled_columns) == 1 or len(columns) == 1:
        return (titled_columns or list(columns))[0], ()
    candidates = [
        index
        for index in titled_columns or columns
        if np.nanmax(columns[index]) > np.nanmin(columns[index])
        and not _TIME_TITLE.search(titles[index].lower())
    ]
    index_columns = [index for index in candidates if _is_index(columns[index])]
    if index_columns and (not titled_columns or len(candidates) > 1):
        candidates.remove(index_columns[0])
    # The same angles may be listed in degrees and in radians.
    candidates = [
        index
        for index in candidates
        if not any(np.allclose(columns[index], np.radians(columns[i]), 0, 1e-3) for i in candidates)
    ]
    if len(candidates) != 1:
        raise InputError(
            f"{path}, line {first_row.line_number}: it is not clear which of "
            f"{' | '.join(first_row.cells)} is the angle; title that column `angle`, and no other."
        )
    return candidates[0], (f"the angles are taken from column {candidates[0] + 1} of {path.name}",)


def _check_cells(path: Path, body: list[Row], index: int, values: np.ndarray) -> None:
    """Reject non-numeric angles, and a decimal mark that may be a thousands separator."""
    cells = [row.get_cell(index) for row in body]
    for row, cell, value in zip(body, cells, values, strict=True):
        if not np.isfinite(value):
            raise InputError(
                f"{path}, line {row.line_number}: {cell or 'an empty cell'} is not an angle; "
                "give a number, or remove the line."
            )
    for mark, other_mark in (",.", ".,"):
        has_mark = np.array([mark in cell for cell in cells])
        is_grouped = np.array([bool(re.fullmatch(rf"-?[1-9]\d?[{mark}]\d{{3}}", c)) for c in cells])
        has_mixed_marks = any(cell.rfind(other_mark) > cell.rfind(mark) for cell in cells)
        if is_grouped.any() and (
            (has_mixed_marks and is_grouped[has_mark].all())
            or (is_grouped[has_mark].all() and np.abs(values[~has_mark]).max(initial=0) > 500)
        ):
            row = body[is_grouped.argmax()]
            raise InputError(
                f"{path}, line {row.line_number}: in {row.cells[index]}, `{mark}` may mark "
                "decimals or thousands; write all angles with a decimal point and no grouping."
            )
