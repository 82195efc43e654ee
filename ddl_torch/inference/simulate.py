"""Simulate a measurement file from a clean image file."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddl_torch._utils.console import track_progress
from ddl_torch.errors import InputError
from ddl_torch.inference.image.inpainting_masks import write_mask_on_success
from ddl_torch.inference.image.simulation import write_degraded
from ddl_torch.io import (
    Scan,
    Sinogram,
    check_output,
    detect_input_kind,
    read_scan,
    stage_output,
    write_kspace,
    write_sinogram,
)
from ddl_torch.io.files.opening import get_suffix
from ddl_torch.io.files.output_guard import Output, guard_outputs, restrict_outputs
from ddl_torch.io.files.output_validation import require_file_suffix
from ddl_torch.io.image.resampling import plan_resampling
from ddl_torch.io.image.writing import is_nifti_output
from ddl_torch.messages import Message, publish_messages
from ddl_torch.preprocessing.cbct_classification import classify_origin, simulate_virtual_cbct
from ddl_torch.preprocessing.intensity_window import (
    Units,
    Window,
    describe_inferred_units,
    find_window,
)
from ddl_torch.tasks import (
    CbctSuperResolution,
    CtFromMri,
    CtTask,
    FewViewCt,
    Inpaint,
    LowDoseCt,
    Mri,
    Seed,
    Task,
)


def simulate(
    task: Task,
    path: str | Path,
    output: str | Path,
    *,
    mask: str | Path | None = None,
    seed: int = 0,
    units: Units = "auto",
    series: int | None = None,
) -> list[Message]:
    """Simulate the measurement of a clean image, and write it to a file.

    Args:
        task: The forward model and its noise.
        path: The clean image file or directory.
        output: Where to write the degraded image, sinogram or k-space. For CT, an input with
            several volumes gives one file for each, with `_1`, `_2`, ... appended to the stem.
        mask: The new file to which `Inpaint` writes its mask. Required for that task only.
        seed: Seed of the noise and of random masks.
        units: Whether the input is in Hounsfield units ("hu") or not ("relative"); "auto"
            detects it.
        series: Number of the DICOM series to read, in a directory with several.

    Returns:
        Messages for the user. Each warning among them is also issued as a `DataWarning`.

    Raises:
        InputError: If `path` is not an image, or an output or `mask` does not suit the task.
    """
    path, output, mask = Path(path), Path(output), None if mask is None else Path(mask)
    if detect_input_kind(path) != "image":
        raise InputError(f"{path} is already a measurement; simulate takes a clean image.")
    if mask is not None and not isinstance(task, Inpaint):
        raise InputError(f"--mask is for inpaint, but the task is {task.name}.")
    scan = read_scan(path, series)
    paths = _list_sinogram_paths(output, scan.volumes) if isinstance(task, CtTask) else [output]
    outputs = [*map(Output, paths), *([Output(mask, "--mask")] if mask else [])]
    guard_outputs(outputs, (path, *scan.files))
    window = find_window(scan, units)
    units_messages = describe_inferred_units(scan, window, units)
    # A sinogram file holds one slice step. Resampling a NIfTI result instead of its source would
    # smooth the simulated noise, and misalign the missing pixels with their mask.
    if is_nifti_output(output) or (isinstance(task, CtTask) and scan.unevenness_mm):
        resampling = plan_resampling(replace(scan, units="HU") if window.hounsfield else scan)
        scan = resampling.resample_scan(scan) if resampling else scan
    if isinstance(task, CtTask):
        notes = [*scan.notes, *_write_sinograms(task, scan, window, paths, seed)]
    elif isinstance(task, Mri):
        notes = [*scan.notes, *_write_simulated_kspace(task, scan, window, output, seed)]
    else:
        notes = _write_images(task, scan, path, window, output, mask, seed)
    restrict_outputs(outputs, (path, *scan.files))
    return publish_messages([*units_messages, *notes])


def _write_images(
    task: Task, scan: Scan, path: Path, window: Window, output: Path, mask: Path | None, seed: int
) -> list[str]:
    if isinstance(task, CbctSuperResolution):
        return _write_downscaled_cbct(task, scan, path, window, output, seed)
    if not isinstance(task, Inpaint):
        return write_degraded(task, scan, window, output, seed)
    if mask is None:
        raise InputError(f"{output}: inpaint needs --mask FILE, to write the missing-pixel mask.")
    with write_mask_on_success(
        mask, scan, task.sample_mask(scan.shape[1:], Seed(str(seed))).numpy()
    ):
        return write_degraded(task, scan, window, output, seed)


def _iterate_prepared_slices(
    task: Task, scan: Scan, window: Window, seed: int
) -> Iterator[tuple[Tensor, Seed]]:
    for index, image in enumerate(track_progress(scan.slices(), task.name, scan.shape[0])):
        prepared = task.prepare_images(torch.from_numpy(window.apply_clamped(image))[None, None])
        yield prepared, Seed(str(seed), index)


def _write_downscaled_cbct(
    task: CbctSuperResolution, scan: Scan, path: Path, window: Window, output: Path, seed: int
) -> list[str]:
    origin, reason = classify_origin(scan, path, window, task.source)
    if origin is None:
        raise InputError(f"{path}: {task.name} takes CT or CBCT, and {reason}; try sr.")
    if origin == "virtual CBCT":
        check_output(output, scan)  # Fail before the slow CBCT simulation.
        scan = simulate_virtual_cbct(scan, window, task, seed)
    note = f"this is {origin}, as {reason}; source=ct or source=cbct says what the input is"
    return [note, *write_degraded(task, scan, window, output, seed)]


def _list_sinogram_paths(output: Path, volume_count: int) -> list[Path]:
    """Return a file for each volume, because a sinogram file holds one scan."""
    require_file_suffix(output, (".npz",), " for a sinogram")
    if volume_count == 1:
        return [output]
    paths = [output.with_stem(f"{output.stem}_{index + 1}") for index in range(volume_count)]
    if existing := next(filter(Path.exists, paths), None):
        raise InputError(
            f"{existing} exists, and each of the {volume_count} volumes needs such a file; "
            "choose another output."
        )
    return paths


def _write_sinograms(
    task: CtTask, scan: Scan, window: Window, paths: list[Path], seed: int
) -> list[str]:
    pixel_mm, field_mm = scan.field_mm / task.size, torch.tensor([scan.field_mm])
    if isinstance(task, CtFromMri):  # It crops for scoring; simulate the full slice instead.
        task = FewViewCt(**vars(task))
    is_cone = False
    if isinstance(task, LowDoseCt) and (is_cone := task.beam == "cone"):
        if scan.slices_per_volume < 2:
            raise InputError(f"{scan.path} is one slice, and a cone needs a volume; add beam=fan.")
        if (task.slices, task.slice_pixels) != (LowDoseCt.slices, LowDoseCt.slice_pixels):
            raise InputError(f"{scan.path} sets slices and slice_pixels itself; leave them out.")
        slice_pixels = scan.spacing_mm[0] / pixel_mm
        task = replace(task, slices=scan.slices_per_volume, slice_pixels=slice_pixels)
    prepared_slices = _iterate_prepared_slices(task, scan, window, seed)
    with stage_output(paths[0]) as staging_path:
        for volume_index, path in enumerate(paths):
            # The last volume exhausts the reader, which verifies its checksum at the end.
            slices = (
                prepared_slices
                if path is paths[-1]
                else islice(prepared_slices, scan.slices_per_volume)
            )
            if is_cone:
                volume = torch.stack([image for image, _ in slices], 2)
                rays = task.simulate_line_integrals(
                    volume, field_mm, [Seed(str(seed), volume_index)]
                )
                rays = rays[0, 0].transpose(0, 1)
            else:
                rays = torch.cat(
                    [
                        task.simulate_line_integrals(x, field_mm, [slice_seed])[0]
                        for x, slice_seed in slices
                    ]
                )
            record = build_sinogram_record(task, rays.squeeze(0), pixel_mm, scan.spacing_mm[0])
            if not window.hounsfield:
                record = replace(record, water_per_mm=None)
            if scan.orientation_known:
                centre_mm = scan.centre_mm if scan.position_known else None
                record = replace(record, directions=scan.directions, centre_mm=centre_mm)
            write_sinogram(staging_path.with_name(path.name), record)
    notes: list[str] = []
    if not window.hounsfield:
        notes.append("the values are not HU; half their range stands for water")
    if scan.shape[1:] != (task.size, task.size):
        notes.append(f"the sinogram asks for a grid of {task.size} x {task.size}; size= changes it")
    if len(paths) > 1:
        notes.append(f"the volumes are written to {paths[0].name} to {paths[-1].name}")
    return notes


def build_sinogram_record(task: CtTask, rays: Tensor, pixel_mm: float, slice_mm: float) -> Sinogram:
    """Combine simulated line integrals with the task's geometry, converted to mm.

    Args:
        task: The task that simulated `rays`. Its geometry has lengths in pixels.
        rays: Line integrals on the CPU, ([slices or detector rows,] views, bins).
        pixel_mm: Pixel size of the reconstruction grid, in mm.
        slice_mm: Slice spacing, in mm.

    Returns:
        The record that `write_sinogram` stores.
    """
    geometry = task.create_geometry()
    length_fields = ("detector_mm", "source_to_axis_mm", "source_to_detector_mm", "row_mm")
    return Sinogram(
        rays.numpy(),
        np.degrees(geometry.angles),
        pixel_mm=pixel_mm,
        size=geometry.size,
        photons=task.photons,
        water_per_mm=task.water_per_mm,
        slice_mm=slice_mm,
        slices=vars(geometry).get("slices"),
        **{
            name: value * pixel_mm
            for name, value in vars(geometry).items()
            if name in length_fields
        },
    )


def _write_simulated_kspace(
    task: Mri, scan: Scan, window: Window, output: Path, seed: int
) -> list[str]:
    task = Mri(**vars(task))  # mri_from_ct crops for scoring; simulate the full slice instead.
    size = task.compute_matrix_size((task.size, task.size) if task.size else scan.shape[1:])
    effective_accelerations = []

    def simulate_slices() -> Iterator[np.ndarray]:
        for image, slice_seed in _iterate_prepared_slices(task, scan, window, seed):
            kspace, mask, _ = task.acquire(image, [slice_seed])
            effective_accelerations.append(1 / float(mask.float().mean()))
            yield kspace[0].numpy() * window.span

    write_kspace(
        output, (scan.shape[0], task.coils, *size), simulate_slices(), volume_count=scan.volumes
    )
    notes = [
        f"the nominal acceleration is {task.acceleration:g}, "
        f"and the effective one {effective_accelerations[0]:.2f}"
    ]
    if scan.volumes > 1 and get_suffix(output) == ".npy":
        notes.append("the array has an outer axis; read it with --axes time,slice,coil,y,x")
    return notes
