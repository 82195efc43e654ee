"""Read a table that assigns subjects to sets, as a run or a spreadsheet saves it."""

import re
from pathlib import Path

from ddl_torch._utils.settings import require_known
from ddl_torch.errors import InputError, prefix_errors_with_path
from ddl_torch.io.files.tables import Row, find_header, read_table

_REQUIRED_COLUMNS = ("subject", "set")
_SET_ALIASES = {"training": "train", "val": "validation", "valid": "validation", "testing": "test"}


def read_split_file(path: Path) -> dict[str, list[str | int]]:
    """Read the assignment of subjects to sets.

    Args:
        path: A text table with the columns `subject` and `set`.

    Returns:
        The subject names under the keys `train`, `validation` and `test`.

    Raises:
        InputError: The table is malformed or empty, or a subject is in two sets.
    """
    rows = read_table(path, _REQUIRED_COLUMNS)
    with prefix_errors_with_path(path):
        titles, body = _split_header(rows)
    sets: dict[str, list[str | int]] = {"train": [], "validation": [], "test": []}
    first_seen: dict[str, tuple[str, int]] = {}
    for row in body:
        subject, set_name = (row.get_cell(titles.index(title)) for title in _REQUIRED_COLUMNS)
        set_name = _SET_ALIASES.get(set_name.lower(), set_name.lower())
        # The header recurs where files were concatenated.
        if (subject.lower(), set_name) == _REQUIRED_COLUMNS or (
            row.is_comment and set_name not in sets
        ):
            continue
        # `write_csv` escapes a name that begins like a formula with an apostrophe.
        subject = re.sub(r"^'(?=[-=+@])", "", subject)
        try:
            if not (subject and set_name):
                missing = "set" if subject else "subject"
                raise InputError(
                    f"{' | '.join(row.cells)} has no {missing}; add it, or remove the row."
                )
            require_known("set", [set_name], sets)
            first_set_name, first_line = first_seen.setdefault(subject, (set_name, row.line_number))
            if first_set_name != set_name:
                raise InputError(
                    f"subject {subject} is in two sets, {set_name} and {first_set_name} (line "
                    f"{first_line}); remove one row."
                )
        except InputError as error:
            raise InputError(f"{path}, line {row.line_number}: {error}") from None
        sets[set_name].append(subject)
    if not first_seen:
        raise InputError(f"{path} lists no subject; add a row for each under its header.")
    return sets


def _split_header(rows: list[Row]) -> tuple[list[str], list[Row]]:
    """Return the lower-case column titles and the rows below them."""
    index = find_header(rows, _REQUIRED_COLUMNS)
    if index is None:
        for present, missing in (_REQUIRED_COLUMNS, _REQUIRED_COLUMNS[::-1]):
            if (index := find_header(rows, [present])) is not None and rows[index].cells[1:]:
                others = [cell for cell in rows[index].cells if cell.lower() != present]
                raise InputError(
                    f"line {rows[index].line_number} has no column {missing}, but "
                    f"{', '.join(others)}; rename one."
                )
        raise InputError("it needs the columns subject and set; add a header row that names them.")
    titles = [cell.lower() for cell in rows[index].cells]
    if "fold_2" in titles:
        raise InputError(
            "it is of a cross-validated run, which the same seed and folds repeat; "
            "to take its first fold alone, delete its fold columns."
        )
    for title in _REQUIRED_COLUMNS:
        if titles.count(title) > 1:
            raise InputError(f"line {rows[index].line_number} has two columns {title}; rename one.")
    return titles, rows[index + 1 :]
