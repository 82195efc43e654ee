"""One self-contained HTML page for one or more comparisons, and their tables and figures."""

import io
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from ddl_torch.evaluation import figures
from ddl_torch.evaluation.metrics import PRIMARY_METRICS
from ddl_torch.evaluation.report import charts, columns
from ddl_torch.evaluation.report.gallery import MAX_GALLERY_BYTES, View, build_views
from ddl_torch.evaluation.report.tables import (
    Table,
    format_latex_table,
    format_markdown_table,
    format_text_table,
    write_csv,
)
from ddl_torch.evaluation.results import CONTROL, Result
from ddl_torch.evaluation.significance import SignificanceReport
from ddl_torch.io import write_atomically

_REPORT_FILE = re.compile(
    r"report\.html|summary\.(csv|md|tex)|results\.csv"
    r"|figures/(bytes|gains|quality_against_time|reconstructions|sweep)(-\d+)?\.pdf"
)


@dataclass
class Section:
    """One comparison of methods on the same measurements.

    Attributes:
        title: The heading.
        family: The task family.
        results: One result for each method, in row order.
        remarks: Notes to print below the table.
        setup: Groups of settings to print, by name.
        tags: Extra columns that identify its rows in the CSV files.
        shown: Whether it is in the HTML page, and not only in the table files.
        baseline: The label of the baseline, if the user selected one.
        simulation: A description of the simulated inputs, for the top of the report.
        warnings: Warnings for the top of the report.
    """

    title: str
    family: str
    results: list[Result]
    remarks: list[str] = field(default_factory=list)
    setup: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    shown: bool = True
    baseline: str | None = None
    simulation: str = ""
    warnings: list[str] = field(default_factory=list)

    def list_successful_results(self) -> list[Result]:
        """Return the results of the methods that did not fail."""
        return [result for result in self.results if result.error is None]

    @cached_property
    def significance(self) -> SignificanceReport:
        """The ranking of the successful methods, without controls."""
        candidates = (result for result in self.list_successful_results() if result.kind != CONTROL)
        return SignificanceReport(
            sorted(candidates, key=lambda r: -r.mean(r.primary_metric)), self.baseline
        )

    def build_table(self, *, brief: bool = False) -> Table:
        """Return the columns and rows of the summary table.

        Args:
            brief: Include only the columns that fit a printed page.
        """
        return columns.build_table(self.results, self.significance, brief=brief)

    def format_text(self) -> str:
        """Format the brief table and the verdict for the terminal."""
        return "\n".join(
            [format_text_table(self.build_table(brief=True)), *self.significance.describe_verdict()]
        )

    def build_caption(self) -> str:
        """Return a caption with the scoring conventions, for a table read without the report."""
        sentences = [f"{self.title}.", *self.significance.describe_verdict()]
        if any(result.primary_metric == "psnr" for result in self.list_successful_results()):
            sentences.append(
                "Scores are means over subjects of means over slices, with the range fixed by the "
                "reference" + ", the coils' root-sum-of-squares" * (self.family == "mri") + "."
            )
        return " ".join(filter(None, [*sentences, self.simulation, *self.warnings]))


def list_report_files(directory: Path) -> list[Path]:
    """Return the existing files that `write_report` may replace.

    Args:
        directory: The output directory of a report.
    """
    paths = sorted([*directory.glob("*"), *directory.glob("figures/*")])
    return [p for p in paths if _REPORT_FILE.fullmatch(p.relative_to(directory).as_posix())]


def write_report(
    output_directory: Path,
    title: str,
    sections: Sequence[Section],
    template: str = "report",
    groups: Sequence[object] = (),
    command: str = "",
    **context: Any,
) -> Path:
    """Write `report.html`, the table files and `figures/`.

    Args:
        output_directory: The directory to write to.
        title: The page title.
        sections: The comparisons.
        template: The name of a Jinja template, without `.html.jinja`.
        groups: The `Curves` of a sweep.
        command: The command line to print in the report.
        **context: Further template variables.

    Returns:
        The path of `report.html`.
    """
    logging.getLogger("fontTools").setLevel(logging.WARNING)  # or Hydra prints every glyph
    _write_tables(output_directory, sections)
    shown_sections = [section for section in sections if section.shown]
    figure_counts = Counter[str]()

    def save_figure(figure: Figure, name: str, shown: bool = True) -> str:
        """Save `figure` as a PDF and, if it is `shown`, return the data URL of a PNG."""
        figure_counts[name] += 1
        name += f"-{figure_counts[name]}" * (figure_counts[name] > 1)
        # Journals refuse matplotlib's Type 3 fonts.
        with (
            rc_context({"pdf.fonttype": 42}),
            write_atomically(output_directory / f"figures/{name}.pdf") as path,
        ):
            figure.savefig(path)
        if not shown:
            return ""
        figure.savefig(png := io.BytesIO(), format="png")
        return figures.encode_png_url(png.getvalue())

    def build_section_views(section: Section) -> tuple[list[View], list[View]]:
        return build_views(
            section.list_successful_results(),
            section.family,
            MAX_GALLERY_BYTES // len(shown_sections),
        )

    environment = Environment(
        loader=PackageLoader("ddl_torch.evaluation.report"),
        autoescape=True,
        undefined=StrictUndefined,
    )
    page = environment.get_template(f"{template}.html.jinja").render(
        context,
        title=title,
        sections=shown_sections,
        simulations=dict.fromkeys(filter(None, (section.simulation for section in sections))),
        warnings=dict.fromkeys(warning for section in sections for warning in section.warnings),
        groups=groups,
        command=command,
        primary_metrics=PRIMARY_METRICS,
        charts=charts,
        figures=figures,
        save_figure=save_figure,
        build_section_views=build_section_views,
        machines=sorted({r.machine for section in sections for r in section.results} - {""}),
    )
    _write_text(output_directory / "report.html", page)
    return output_directory / "report.html"


def _write_tables(output_directory: Path, sections: Sequence[Section]) -> None:
    summaries, rows = [], []
    for section in sections:
        tags = {"comparison": section.title} | section.tags
        summaries += [
            columns.build_summary_row(r, section.significance) | tags for r in section.results
        ]
        rows += [row | tags for result in section.results for row in result.rows]
    write_csv(output_directory / "summary.csv", summaries)
    write_csv(output_directory / "results.csv", rows)
    for name, format_table in (
        ("summary.md", format_markdown_table),
        ("summary.tex", format_latex_table),
    ):
        tables = (
            format_table(section.build_table(brief=True), section.build_caption())
            for section in sections
        )
        _write_text(output_directory / name, "\n".join(tables))


def _write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")
