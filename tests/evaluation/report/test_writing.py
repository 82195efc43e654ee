import csv
import html
import json
import os
import re
import shutil
import subprocess

import pytest
import torch

from ddl_torch.evaluation.report.writing import Section, write_report
from ddl_torch.evaluation.results import Result

LABEL_WITH_MARKUP = "=1+1<b> & 50%_|$\\broken{$"


def create_result(label, psnr, seconds=1.0, slice_count=6, image_size=24):
    common_columns = {"method": label, "scan": 0, "ssim": 0.9, "nrmse": 0.1, "seconds": seconds}
    rows = [
        common_columns | {"subject": f"S{n % 50}", "slice": n, "psnr": psnr + n % 3}
        for n in range(slice_count)
    ]
    generator = torch.Generator().manual_seed(0)
    target, image = torch.rand(2, image_size, image_size, generator=generator)
    previews = [row | {"target": target, "image": target + 0.1 * image} for row in rows[:4]]
    return Result(label, "classical", rows=rows, pictures=previews, worst=previews[:1])


def find_program_or_skip(program):
    return shutil.which(program) or pytest.skip(f"needs {program}")


@pytest.fixture(scope="module")
def report_path(tmp_path_factory):
    results = [
        create_result(LABEL_WITH_MARKUP, 30.0, 10.0),
        Result("broken", error="RuntimeError"),
        create_result("tv", 33.0, 2.0),
        create_result("fbp", 9.0, 0.5),
    ]
    return write_report(tmp_path_factory.mktemp("run"), "t", [Section("sr", "sr", results)])


def test_tables_escape_labels_and_list_failed_methods(report_path):
    page, markdown, latex = (
        report_path.with_name(name).read_text(encoding="utf-8")
        for name in ("report.html", "summary.md", "summary.tex")
    )
    assert "<b>" not in page + markdown + latex
    assert html.escape(LABEL_WITH_MARKUP) in page
    assert all("failed: RuntimeError" in text for text in (page, markdown, latex))
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines()[2:]}) == 1
    rows = list(csv.DictReader(report_path.with_name("summary.csv").read_text().splitlines()))
    assert [(row["method"], row["status"]) for row in rows[:2]] == [
        ("'" + LABEL_WITH_MARKUP, "ok"),
        ("broken", "failed"),
    ]
    assert "http" not in re.sub(r'src="data:[^"]*"', "", page)


def test_tables_state_scoring_conventions(tmp_path):
    write_report(tmp_path, "t", [Section("mri", "mri", [create_result("tv", 33.0, slice_count=1)])])
    for name in ("report.html", "summary.md", "summary.tex"):
        text = (tmp_path / name).read_text(encoding="utf-8")
        assert all(w in text for w in ("over subjects", "fixed by the reference", "sum-of-squares"))


def test_latex_compiles_the_table_and_the_figures(report_path):
    names = ("quality_against_time", "gains", "reconstructions")
    figures = "".join(rf"\includegraphics[width=3cm]{{figures/{name}.pdf}}" for name in names)
    report_path.with_name("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        rf"\input{{summary}}{figures}\end{{document}}"
    )
    command = [
        find_program_or_skip("pdflatex"),
        "-interaction=nonstopmode",
        "-halt-on-error",
        "paper",
    ]
    process = subprocess.run(
        command, cwd=report_path.parent, capture_output=True, text=True, check=False
    )
    assert process.returncode == 0, process.stdout


INTERACTION_SCRIPT = """<script>
const seen = {}, all = query => [...document.querySelectorAll(query)];
const order = () => all(".sortable tbody tr").map(row => row.cells[0].textContent.slice(0, 3));
const sortBy = title => all(".sortable button").find(b => b.textContent === title).click();
const slide = (name, value) => {
  const input = all(`[name=${name}]`)[0];
  input.value = value;
  input.dispatchEvent(new Event("input", { bubbles: true }));
};
const visible = () => all(".viewer")[0].querySelector(".view:not([hidden])");
addEventListener("load", () => {
  sortBy("PSNR (dB)"); seen.best = order();
  sortBy("PSNR (dB)"); seen.worst = order();
  sortBy("seconds a slice"); seen.slowest = order();
  slide("slice", 2); seen.caption = visible().querySelector("figcaption").textContent;
  const images = [...visible().querySelectorAll("img")];
  const widths = () => images.map(image => image.getBoundingClientRect().width);
  const before = widths();
  slide("zoom", 4); seen.zooms = [...new Set(widths().map((w, n) => Math.round(w / before[n])))];
  const frame = visible().querySelector(".result");
  frame.scrollIntoView({ block: "center" });
  const box = frame.getBoundingClientRect();
  const at = share => document.elementFromPoint(box.left + share * box.width, box.top + 50).alt;
  slide("wipe", 50); seen.wiped = [at(0.25), at(0.75)];
  seen.broken = all("img").filter(image => !image.naturalWidth).length;
  document.body.textContent = JSON.stringify(seen);
});
</script>"""


def test_sort_slice_zoom_and_wipe_controls_in_browser(report_path, tmp_path):
    page = tmp_path / "page.html"
    page.write_text(report_path.read_text(encoding="utf-8") + INTERACTION_SCRIPT, encoding="utf-8")
    disabled_features = ("gpu", "quic", "background-networking", "component-update", "sync")
    command = [
        find_program_or_skip("chromium"),
        "--headless",
        "--no-first-run",
        "--dump-dom",
        page.as_uri(),
    ]
    command += [f"--disable-{feature}" for feature in disabled_features] + [
        f"--user-data-dir={tmp_path}/profile"
    ]
    command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    rendered_dom = subprocess.run(
        command, capture_output=True, text=True, timeout=60, check=True
    ).stdout
    assert json.loads(html.unescape(re.search(r"<body>(.*)</body>", rendered_dom)[1])) == {
        "best": ["tv", "=1+", "fbp", "bro"],
        "worst": ["fbp", "=1+", "tv", "bro"],
        "slowest": ["=1+", "tv", "fbp", "bro"],
        "caption": "reference: S2, slice 2",
        "zooms": [4],
        "wiped": ["reference", LABEL_WITH_MARKUP],
        "broken": 0,
    }


def test_report_of_1000_noise_slices_is_under_20_mb(tmp_path):
    results = [create_result(f"m{n}", 30.0 + n, slice_count=1000, image_size=512) for n in range(8)]
    page = write_report(tmp_path, "t", [Section("sr", "sr", results)])
    assert 'alt="error of m7"' in page.read_text(encoding="utf-8")
    assert page.stat().st_size < 20e6
