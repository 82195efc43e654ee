"""The table of a comparison, for every format that shows it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ddl_torch._utils.console import format_duration
from ddl_torch.evaluation.results import Result, Row
from ddl_torch.evaluation.significance import SignificanceReport
from ddl_torch.evaluation.statistics import CONFIDENCE

EMPTY_CELL_TEXT = "–"


class Cell(NamedTuple):
    """One table cell.

    Attributes:
        text: The displayed text.
        value: The sort key.
    """

    text: str
    value: Any = None


class Column(NamedTuple):
    """One table column.

    Attributes:
        key: The key of its value in a summary row.
        title: The header text.
        text: The formatter of a numeric, right-aligned column. None for a text column.
        brief: Whether it is included in the terminal, Markdown and LaTeX tables.
    """

    key: str
    title: str
    text: Callable[[Any], str] | None = None
    brief: bool = False


def _format_seconds(value: float) -> str:
    return f"{value:.3f}" if value < 0.1 else f"{value:.2f}"


_COLUMNS = (
    Column("method", "method", brief=True),
    Column("kind", "kind"),
    Column("psnr", "PSNR (dB)", "{:.2f}".format, brief=True),
    Column("held_out_db", "held-out fit (dB)", "{:.2f}".format, brief=True),
    Column("gain", "gain (dB)", "{:+.2f}".format, brief=True),
    Column("interval", f"{CONFIDENCE:.0%} interval", "{0[0]:+.2f} to {0[1]:+.2f}".format, True),
    Column("verdict", "verdict", brief=True),
    Column("seed_deviation", "SD over seeds", "{:.2f}".format),
    Column("ssim", "SSIM", "{:.4f}".format, brief=True),
    Column("nrmse", "NRMSE", "{:.4f}".format),
    Column("niqe", "NIQE", "{:.2f}".format, brief=True),
    Column("body_psnr", "body PSNR", "{:.2f}".format),
    Column("body_ssim", "body SSIM", "{:.4f}".format),
    Column("lesion_kept", "lesion kept", "{:.2f}".format, brief=True),
    Column("residual", "held-out residual", "{:.4f}".format, brief=True),
    Column("data_residual", "data residual", "{:.4f}".format),
    Column("seconds", "seconds a slice", _format_seconds, brief=True),
    Column("fit_seconds", "fitting and tuning", format_duration, brief=True),
    Column("peak_megabytes", "peak MB", "{:,.1f}".format),
    Column("parameters", "parameters", "{:,}".format),
    Column("steps", "training steps", "{:,}".format),
    Column("tuning_trials", "settings tried", str),
    Column("start", "warm start: time, gain", brief=True),
    Column("pretraining", "pre-training"),
)
_NONE_IF_ZERO = ("fit_seconds", "parameters", "steps", "tuning_trials")


def build_summary_row(result: Result, significance: SignificanceReport) -> Row:
    """Return a result's summary row, with its gain, interval and verdict.

    Args:
        result: The method's result.
        significance: The comparison that supplies the baseline.
    """
    row = result.build_summary()
    if result.error is not None or len(significance.ranked) < 2:
        return row
    if result is significance.baseline:
        verdict = "baseline" + ", still improving" * result.still_improving
        return row | {"verdict": verdict + ", search cut short" * result.search_cut_short}
    if gain := significance.gains.get(result.label):
        low, high = gain.interval or (None, None)
        row |= {"gain": gain.mean, "gain_low": low, "gain_high": high, "verdict": gain.verdict}
    return row


def build_table(
    results: Sequence[Result], significance: SignificanceReport, *, brief: bool = False
) -> tuple[list[Column], list[list[Cell]]]:
    """Build the summary table of a comparison.

    Args:
        results: The results, in row order.
        significance: The comparison that supplies the baseline.
        brief: Include only the columns that fit a printed page.

    Returns:
        The non-empty columns, and the cells of each row.
    """
    rows = [
        _prepare_display_row(result, build_summary_row(result, significance)) for result in results
    ]
    columns = [
        column
        for column in _COLUMNS
        if (column.brief or not brief) and any(row.get(column.key) is not None for row in rows)
    ]

    def format_cell(column: Column, value: Any) -> Cell:
        return Cell(EMPTY_CELL_TEXT) if value is None else Cell((column.text or str)(value), value)

    return columns, [
        [format_cell(column, row.get(column.key)) for column in columns] for row in rows
    ]


def _prepare_display_row(result: Result, row: Row) -> Row:
    row = {k: v for k, v in row.items() if v != "" and (v or k not in _NONE_IF_ZERO)}
    if result.error is not None:
        return row | {"verdict": f"failed: {result.error}"}
    if result.still_improving:
        row.setdefault("verdict", "none: still improving")
    if row.get("gain_low") is not None:
        row["interval"] = row["gain_low"], row["gain_high"]
    if result.warm_start:
        seconds, gain = _format_seconds(row["warm_start_seconds"]), row["gain_over_warm_start"]
        row["start"] = f"{result.warm_start}: {seconds} s, {gain:+.2f} dB"
    return row
