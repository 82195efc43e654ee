"""Charts of a comparison's results."""

from collections.abc import Sequence
from itertools import cycle
from string import ascii_uppercase
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from ddl_torch.evaluation import figures
from ddl_torch.evaluation.metrics import PRIMARY_METRICS
from ddl_torch.evaluation.results import Result
from ddl_torch.evaluation.significance import SignificanceReport, compute_subject_gains

_STYLE_BY_KIND = {
    "classical": ("s", "#555555"),
    "dictionary": ("o", "#0b63b0"),
    "learned": ("D", "#b8480b"),
}
_DEFAULT_STYLE = "^", "#2d7d46"


class Line(NamedTuple):
    """One curve of a panel.

    Attributes:
        method_label: The legend label, which also selects the colour.
        points: The (x, y) values.
        style: A Matplotlib format string.
        variant: A suffix of the legend label.
    """

    method_label: str
    points: list[tuple[Any, float]]
    style: str = "o-"
    variant: str = ""


class Panel(NamedTuple):
    """One subplot of a line chart.

    Attributes:
        x: The label of the horizontal axis.
        y: The label of the vertical axis.
        lines: The curves.
        level: The height of a horizontal reference line, in dB.
    """

    x: str
    y: str
    lines: list[Line]
    level: float | None = None


def plot_quality_against_time(results: Sequence[Result]) -> Figure:
    """Plot the primary metric against seconds per slice, with the Pareto front.

    Args:
        results: Successful results. Those without timings are omitted.
    """
    figure = Figure(figsize=(8, 4.2), dpi=130, layout="constrained")
    metric_name = results[0].primary_metric
    label = f"{PRIMARY_METRICS[metric_name]} (dB)"
    axes = figure.add_subplot(xscale="log", xlabel="seconds a slice", ylabel=label)
    results = [result for result in results if result.has_column("seconds")]
    points = [(result.mean("seconds"), result.mean(metric_name)) for result in results]
    pareto_front = sorted(p for p in points if not any(t < p[0] and q > p[1] for t, q in points))
    axes.step(
        *zip(*pareto_front, strict=True), where="post", color="#bbbbbb", linewidth=1, zorder=1
    )

    # Points are labelled with letters and a legend, because nearby names would overlap.
    handles, names = [], []
    ranked = sorted(zip(points, results, strict=True), key=lambda item: -item[0][1])
    for rank, (point, result) in enumerate(ranked):
        marker, colour = _STYLE_BY_KIND.get(result.kind, _DEFAULT_STYLE)
        letter = ascii_uppercase[rank] if rank < len(ascii_uppercase) else str(rank + 1)
        handles += axes.plot(*point, marker, color=colour, markersize=10)
        axes.text(*point, letter, color="white", size=7, weight="bold", ha="center", va="center")
        names.append(f"{letter}  {result.label}")
    _add_legend(figure, handles, names)

    axes.margins(0.08)
    axes.grid(color="#eeeeee")
    has_wide_range = max(t for t, _ in points) / min(t for t, _ in points) > 300
    _set_decimal_ticks(axes, (1,) if has_wide_range else (1, 2, 5))
    return figure


def plot_gains(significance: SignificanceReport) -> Figure:
    """Plot each subject's gain over the baseline, with the mean and its interval.

    Args:
        significance: The comparison of at least two methods.
    """
    baseline, metric_name = significance.baseline, significance.baseline.primary_metric
    others = [result for result in significance.ranked if result is not baseline]
    figure = Figure(figsize=(7, 1 + 0.4 * len(others)), dpi=130, layout="constrained")
    axes = figure.add_subplot(ylim=(len(others) - 0.5, -0.5))
    for row_index, result in enumerate(others):
        gain, (marker, colour) = (
            significance.gains[result.label],
            _STYLE_BY_KIND.get(result.kind, _DEFAULT_STYLE),
        )
        subject_gains = compute_subject_gains(result, baseline)
        axes.plot(
            subject_gains,
            [row_index] * len(subject_gains),
            "|",
            color=colour,
            alpha=0.45,
            markersize=12,
        )
        fill = "white" if gain.undertrained else colour
        axes.errorbar(gain.mean, row_index, xerr=gain.margin, fmt=marker, color=colour, mfc=fill)
    axes.axvline(0, color="#888888", linewidth=1)
    axes.set_yticks(range(len(others)), [result.label for result in others], parse_math=False)
    axes.set_xlabel(f"{PRIMARY_METRICS[metric_name]} over {baseline.label} (dB)", parse_math=False)
    axes.grid(axis="x", color="#eeeeee")
    return figure


def plot_reconstructions(results: Sequence[Result], family: str) -> Figure:
    """Plot each method's first displayed slice above its error map.

    Args:
        results: Successful results with previews of the same slices.
        family: The task family, which selects the display window.
    """
    figure = Figure(figsize=(2 * len(results) + 2, 4.3), layout="constrained")
    grid = figure.subplots(2, len(results) + 1)
    target = results[0].pictures[0]["target"]
    grid[0, 0].set_title(
        "reference" if results[0].primary_metric == "psnr" else "zero filled", size=9
    )
    images_by_axes = {grid[0, 0]: figures.render_greyscale(target, family)}
    for (image_axes, error_axes), result in zip(grid.T[1:], results, strict=True):
        row = result.pictures[0]
        image_axes.set_title(
            f"{result.label}, {row[result.primary_metric]:.2f} dB", size=9, parse_math=False
        )
        images_by_axes[image_axes] = figures.render_greyscale(row["image"], family)
        images_by_axes[error_axes] = figures.render_error_map(row["image"], target, family)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, image in images_by_axes.items():
        axes.imshow(image.permute(1, 2, 0).numpy(), interpolation="none")
    return figure


def plot_curves(panels: Sequence[Panel], labels: Sequence[str], *, log_x: bool = False) -> Figure:
    """Plot panels side by side, with one legend.

    Args:
        panels: The subplots.
        labels: The methods, in the order in which colours are assigned. Other lines are black.
        log_x: Use logarithmic horizontal axes.
    """
    figure = Figure(figsize=(max(9, 3.3 * len(panels) + 2), 4.2), dpi=120, layout="constrained")
    colours = dict(zip(labels, cycle(TABLEAU_COLORS)))
    handles = {}
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for line in (line for line in panel.lines if line.points):
            colour = colours.get(line.method_label, "#222222")
            (handles[line.method_label + line.variant],) = axes.plot(
                *zip(*line.points, strict=True), line.style, color=colour, markersize=3.5, lw=1.3
            )
        if panel.level is not None:
            handles[f"{panel.level:g} dB"] = axes.axhline(panel.level, color="#bbbbbb", zorder=1)
        axes.set(xlabel=panel.x, ylabel=panel.y)
        axes.grid(color="#eeeeee")
        if log_x:
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            _set_decimal_ticks(axes, (1,) if high > 30 * low and len(panels) > 1 else (1, 2, 5))
    _add_legend(figure, list(handles.values()), list(handles))
    return figure


def _add_legend(figure: Figure, handles: list[Line2D], names: list[str]) -> None:
    for text in figure.legend(handles, names, loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)


def _set_decimal_ticks(axes: Axes, multiples: tuple[int, ...]) -> None:
    axes.xaxis.set_major_locator(LogLocator(subs=multiples))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
