"""The results of a sweep, as a curve for each method."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ddl_torch.evaluation.report.charts import Line, Panel
from ddl_torch.evaluation.report.columns import EMPTY_CELL_TEXT, Cell, Column
from ddl_torch.evaluation.report.tables import format_text_table
from ddl_torch.evaluation.report.writing import Section
from ddl_torch.evaluation.results import Result

# Each column's title, and its format in tables.
METRIC_COLUMNS = {
    "psnr": ("PSNR (dB)", "%.2f"),
    "held_out_db": ("held-out fit (dB)", "%.2f"),
    "ssim": ("SSIM", "%.4f"),
    "lesion_kept": ("share of the lesion kept", "%.2f"),
    "niqe": ("NIQE", "%.2f"),
    "seconds": ("seconds a slice", "%.3f"),
}


@dataclass(frozen=True)
class Curves:
    """The results of a sweep on the slices of one origin.

    Attributes:
        origin: The `cbct_sr` origin, or "" for other tasks.
        setting: The name of the swept setting.
        sections: The comparison at each value of the setting.
    """

    origin: str
    setting: str
    sections: dict[Any, Section]

    def list_labels(self) -> list[str]:
        """Return the method labels, in order of first occurrence."""
        return list(dict.fromkeys(r.label for s in self.sections.values() for r in s.results))

    def get_results(self, label: str) -> dict[Any, Result]:
        """Return a method's result at each value of the setting where it did not fail.

        Args:
            label: The method's label.
        """
        pairs = (
            (value, r)
            for value, section in self.sections.items()
            for r in section.list_successful_results()
        )
        return {value: result for value, result in pairs if result.label == label}

    def compute_means(self, label: str, column: str) -> dict[Any, float]:
        """Return a method's mean at each value of the setting where it has the metric.

        Args:
            label: The method's label.
            column: The name of the metric.
        """
        return {
            value: r.mean(column)
            for value, r in self.get_results(label).items()
            if r.has_column(column)
        }

    def list_columns(self) -> dict[str, tuple[str, str]]:
        """Return the entries of `METRIC_COLUMNS` that any method has."""
        labels = self.list_labels()
        return {
            c: METRIC_COLUMNS[c]
            for c in METRIC_COLUMNS
            if any(self.compute_means(label, c) for label in labels)
        }

    def format_text(self) -> str:
        """Format `lesion_kept`, or else the first metric, as a table of methods and values."""
        column = (
            "lesion_kept"
            if "lesion_kept" in self.list_columns()
            else next(iter(self.list_columns()))
        )
        title, number_format = METRIC_COLUMNS[column]
        header_columns = [
            Column("", self.setting),
            *(Column("", str(v), str) for v in self.sections),
        ]
        rows = []
        for label in self.list_labels():
            means = self.compute_means(label, column)
            texts = (
                number_format % means[value] if value in means else EMPTY_CELL_TEXT
                for value in self.sections
            )
            rows.append([Cell(label), *map(Cell, texts)])
        return (
            f"{', '.join(filter(None, (self.origin, title)))}\n"
            f"{format_text_table((header_columns, rows))}"
        )

    def collect_remarks(self) -> list[str]:
        """Return the remarks and failures of hidden sections, and all convergence warnings."""
        hidden_results = [r for s in self.sections.values() if not s.shown for r in s.results]
        lines = [f"{r.label}: {remark}" for r in hidden_results for remark in r.remarks]
        unconverged_results = [
            r for s in self.sections.values() for r in s.results if r.still_improving
        ]
        lines += [
            f"{r.label} was still improving when its training ended." for r in unconverged_results
        ]
        return list(
            dict.fromkeys(
                lines + [f"{r.label} failed: {r.error}" for r in hidden_results if r.error]
            )
        )

    @property
    def spans_decades(self) -> bool:
        """Whether the values are positive and span a factor of 16, which suits a log axis."""
        values = [value for value in self.sections if isinstance(value, int | float) and value > 0]
        return len(values) == len(self.sections) and max(values) >= 16 * min(values)

    def build_panels(self) -> dict[str, Panel]:
        """Return a panel for each metric, with a line for each method."""

        def build_line(label: str, column: str) -> Line:
            means = self.compute_means(label, column).items()
            return Line(label, [(v if is_numeric else str(v), mean) for v, mean in means])

        is_numeric = all(isinstance(value, int | float) for value in self.sections)
        return {
            column: Panel(
                self.setting, title, [build_line(label, column) for label in self.list_labels()]
            )
            for column, (title, _) in self.list_columns().items()
        }


def group_sweep_curves(sections: Sequence[Section], setting: str) -> list[Curves]:
    """Group the sections of a sweep by origin, omitting origins on which all methods failed.

    Args:
        sections: The comparisons, each tagged with its value of `setting`.
        setting: The name of the swept setting.
    """
    groups: dict[str, dict[Any, Section]] = defaultdict(dict)
    for section in sections:
        groups[section.tags.get("origin", "")][section.tags[setting]] = section
    all_curves = (Curves(origin, setting, group) for origin, group in groups.items())
    return [curves for curves in all_curves if curves.list_columns()]
