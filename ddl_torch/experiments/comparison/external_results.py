"""Export of measurements for another program, and scoring of its reconstructions."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddl_torch._utils.console import track_progress
from ddl_torch.data import Batch, Slice, Subject
from ddl_torch.errors import InputError
from ddl_torch.evaluation.evaluate import Case, record_case
from ddl_torch.evaluation.metrics import Scoring
from ddl_torch.evaluation.results import Result
from ddl_torch.inference.simulate import build_sinogram_record
from ddl_torch.io import read_scan, write_atomically, write_sinogram
from ddl_torch.io.files.opening import get_suffix, report_read_errors, require_existing_path
from ddl_torch.methods.layout import compute_magnitude
from ddl_torch.preprocessing.intensity_window import Window, create_hounsfield_window
from ddl_torch.tasks import CtTask, Task
from ddl_torch.tasks.image.inpaint import InpaintMeasurement
from ddl_torch.tasks.mri.self_supervision import SelfSupervisedExample
from ddl_torch.training import ScanDataModule
from ddl_torch.training.data_module import EvaluationSlices

_SUFFIXES = (".npy", ".nii", ".nii.gz", ".tif", ".tiff")
_EXPECTED_UNITS = "HU for CT, and otherwise those of the exported data"


def export_measurements(folds: list[ScanDataModule], directory: Path) -> None:
    """Write the measurements of the test slices to `test/`.

    For a single split, also write `validation/`, with reference images to tune on.

    Args:
        folds: The data of each cross-validation fold, or of the single split.
        directory: The output directory, which must be empty or absent.

    Raises:
        InputError: If `directory` is in use, or the data have no reference images.
    """
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} exists; export into a new directory.")
    subsets = [("test", data.select_test_slices()) for data in folds]
    subsets += [
        ("validation", data.select_validation_slices()) for data in folds if len(folds) == 1
    ]
    with write_atomically(directory, folds[0].split.list_source_paths()) as staging_directory:
        for subset, slices in subsets:
            (staging_directory / subset).mkdir(parents=True, exist_ok=True)
            for index, item in enumerate(track_progress(slices.items, "exporting")):
                stem = staging_directory / subset / _build_file_stem(*item, slices)
                _write_measurement(slices[index], stem, with_reference=subset == "validation")


def _build_file_stem(subject: Subject, slice_record: Slice, slices: EvaluationSlices) -> str:
    """Return a file stem that ends in a hash of the slice, task and seed, so other runs' differ."""
    identity = subject.slices[0].digest, slice_record.digest, slices.task, slices.seed
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:6]
    return f"{subject.pseudonym}_{slice_record.scan}_{slice_record.index:04d}_{digest}"


def _get_window(task: Task) -> Window:
    return create_hounsfield_window() if task.family == "ct" else Window(0.0, 1.0)


def _write_measurement(batch: Batch, stem: Path, *, with_reference: bool) -> None:
    task, example = batch.task, batch.measure()
    measurement, target = example
    if isinstance(example, SelfSupervisedExample):
        raise InputError("undersampled files have no reference to score other programs against.")
    arrays: dict[str, Tensor | None] = {"_guide": measurement.guide}
    if isinstance(task, CtTask):
        sinogram = task.simulate_line_integrals(batch.images[:, :1], batch.field_mm, batch.seeds)[
            0, 0
        ]
        pixel_mm = float(batch.field_mm) / task.size
        slice_mm = pixel_mm * getattr(task, "slice_pixels", 1)
        sinogram = sinogram.transpose(0, 1) if sinogram.ndim == 3 else sinogram
        write_sinogram(
            stem.with_suffix(".npz"), build_sinogram_record(task, sinogram, pixel_mm, slice_mm)
        )
    else:
        arrays[""] = measurement.data
    if isinstance(measurement, InpaintMeasurement):
        arrays["_mask"] = (~measurement.known).to(torch.uint8)
    if with_reference:
        arrays["_reference"] = torch.from_numpy(
            _get_window(task).denormalise(compute_magnitude(target).numpy())
        )
    for suffix, array in arrays.items():
        if array is not None:
            values = array if array.is_complex() else array.squeeze(1)
            np.save(f"{stem}{suffix}.npy", values.squeeze(0).numpy())


def find_reconstructions(directory: Path, slices: EvaluationSlices) -> list[Path]:
    """Find the external reconstruction of each slice by its exported file name.

    Args:
        directory: The directory to search recursively for .npy, NIfTI and TIFF files.
        slices: The test slices.

    Returns:
        One path for each slice, in the order of `slices`.

    Raises:
        InputError: If a slice has no file.
    """
    paths_by_stem = {
        path.name[: -len(get_suffix(path))]: path
        for path in sorted(require_existing_path(directory).rglob("*"))
        if get_suffix(path) in _SUFFIXES
    }
    stems = [_build_file_stem(*item, slices) for item in slices.items]
    for stem in stems:
        if stem not in paths_by_stem:
            raise InputError(
                f"{directory} lacks {stem}.npy (or NIfTI or TIFF). Reconstruct every test file "
                "that this same command writes with export=DIR, and keep its name."
            )
    return [paths_by_stem[stem] for stem in stems]


def evaluate_files(
    label: str, files: list[Path], cases: Iterable[Case], task: Task, scoring: Scoring
) -> Result:
    """Score external reconstructions against the references.

    Args:
        label: The result's name in the report.
        files: One reconstruction for each case, in HU for CT and otherwise in the exported units.
        cases: The test cases, in the order of `files`.
        task: The task, whose family determines the units.
        scoring: The settings of the metrics.

    Returns:
        The scores of every case, without timings.

    Raises:
        InputError: If the shape, orientation or intensity scale differs from the references'.
    """
    result, gains = Result(label, "external"), list[float]()
    for path, case in zip(files, cases, strict=True):
        target = compute_magnitude(case.example.target)
        image = torch.from_numpy(_get_window(task).apply(_read_reconstruction(path))).to(target)
        if image.squeeze().shape != target.squeeze().shape:
            sizes = (" x ".join(map(str, tensor.squeeze().shape)) for tensor in (image, target))
            raise InputError("{} is {}, and must be {}.".format(path, *sizes))
        image = image.reshape(target.shape)
        if not gains:
            _require_same_orientation(path, image, target)
        gains.append(float(image.norm() / target.norm()))
        record_case(result, case, image, scoring, None, {})
    if not 0.7 < (gain := float(np.median(gains))) < 1.3:
        raise InputError(
            f"{files[0].parent}: its values are {gain:.3g} times the references'; "
            f"the units must be {_EXPECTED_UNITS}."
        )
    if abs(gain - 1) > 0.1:
        result.remarks.append(f"its values are {gain:.2f} times the references'; check its units.")
    return result


def _require_same_orientation(path: Path, image: Tensor, target: Tensor) -> None:
    transposed = [image.mT] if image.shape[-1] == image.shape[-2] else []
    flipped = [
        variant.flip(axes) for variant in (image, *transposed) for axes in ((-1,), (-2,), (-2, -1))
    ]
    if (
        min((variant - target).norm() for variant in flipped + transposed)
        < 0.7 * (image - target).norm()
    ):
        raise InputError(
            f"{path} is flipped or transposed; save it as .npy, with the axes of the exported data."
        )


def _read_reconstruction(path: Path) -> np.ndarray:
    if get_suffix(path) != ".npy":
        return np.stack(list(read_scan(path, suggest_series=False).slices()))
    with report_read_errors(path):
        values = np.load(path, allow_pickle=False)
        return (np.abs(values) if np.iscomplexobj(values) else values).astype(np.float32)
