"""A comparison that needs no data and no network."""

import gzip
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from matplotlib.cbook import get_sample_data
from pydicom.data import get_testdata_file

from ddl_torch._utils.console import print_message, print_status
from ddl_torch.errors import InputError
from ddl_torch.evaluation.evaluate import Case, evaluate_method
from ddl_torch.evaluation.metrics import Scoring
from ddl_torch.evaluation.report.writing import Section, list_report_files, write_report
from ddl_torch.io import read_scan
from ddl_torch.io.files.output_guard import Output, guard_outputs
from ddl_torch.methods import load_model
from ddl_torch.preprocessing.intensity_window import Window, find_window
from ddl_torch.tasks import FewViewCt, Mri, Seed, SuperResolution, Task

_MR_IMAGE_SIZE = 256
_FIRST_TITLE = "Head CT from 40 views"
_SIMULATION_NOTE = "Inputs are simulated from one real CT slice and one real MR slice."
_BASELINE_NOTE = (
    "No method has seen this slice. Classical methods use their default settings, and the best of "
    "them is the baseline. For a fair table on your own scans, run ddl compare."
)


def run_demo(output_directory: Path) -> Path:
    """Compare classical, dictionary and learned methods on one CT slice and one MR slice.

    Args:
        output_directory: The directory for the report, its tables and its figures.

    Returns:
        The path of the HTML report.

    Raises:
        InputError: If a report file exists that no earlier demo wrote.
    """
    _require_no_foreign_report(output_directory)
    print_message(_SIMULATION_NOTE)
    sections = []
    for title, task, image, field_mm, model_names in _generate_comparisons():
        framed = task.prepare_images(torch.from_numpy(image)[None, None])
        example = task.simulate(framed, torch.tensor([field_mm]), [Seed("demo")])
        case = Case("sample", 0, 0, example, shown=True)
        results = [
            evaluate_method(name, load_model(name), [case], Scoring())
            for name in model_names.split()
        ]
        setup = {"task": asdict(task)}
        sections.append(
            Section(
                title, task.family, results, [_BASELINE_NOTE], setup, simulation=_SIMULATION_NOTE
            )
        )
        print_status(f"{title}\n{sections[-1].format_text()}\n")
    return write_report(output_directory, "ddl-torch demo", sections, command="ddl demo")


def _require_no_foreign_report(directory: Path) -> None:
    """Refuse to replace any file in `directory` that an earlier demo did not write."""
    guard_outputs([Output(directory / "report.html")], [])
    for path in list_report_files(directory):
        # Each table names the first comparison, and summary.csv is written before the figures.
        table = directory / "summary.csv" if path.suffix == ".pdf" else path
        if not (table.is_file() and _FIRST_TITLE.encode() in table.read_bytes()):
            raise InputError(f"{path} exists and is not from ddl demo; choose another -o.")


def _generate_comparisons() -> Iterator[tuple[str, Task, np.ndarray, float, str]]:
    """Yield each comparison's title, task, image, field of view in mm and model names."""
    scan = read_scan(str(get_testdata_file("J2K_pixelrep_mismatch.dcm", download=False)))
    ct_image, ct_field_mm = find_window(scan).apply_clamped(next(scan.slices())), scan.field_mm
    compressed = Path(str(get_sample_data("s1045.ima.gz", asfileobj=False))).read_bytes()
    pixels = np.frombuffer(gzip.decompress(compressed), ">u2")
    mr_image = Window(0, np.percentile(pixels, 99.9)).apply_clamped(
        pixels.astype(np.float32).reshape(_MR_IMAGE_SIZE, -1)
    )

    sr_models = "bicubic sr-lista sr-vdsr"
    yield _FIRST_TITLE, FewViewCt(), ct_image, ct_field_mm, "fbp tv ct-lista ct-modl"
    yield (
        "Head MRI at acceleration 4",
        Mri(),
        mr_image,
        0,
        "zero_filled sense tv mri-lista mri-modl",
    )
    yield "Head CT enlarged 2 times", SuperResolution(), ct_image, 0, sr_models
    yield "Head MRI enlarged 2 times", SuperResolution(), mr_image, 0, sr_models
