"""Apply a method to a file."""

from pathlib import Path
from typing import Any

from torch import Tensor

from ddl_torch._utils.console import track_progress
from ddl_torch.errors import InputError, prefix_errors_with_path
from ddl_torch.inference.ct.source import SinogramSource
from ddl_torch.inference.image.source import ImageSource
from ddl_torch.inference.image.task_selection import ImageOptions, resolve_problem
from ddl_torch.inference.mri.options import KspaceOptions
from ddl_torch.inference.mri.source import KspaceSource
from ddl_torch.inference.source import Source, resolve_device, resolve_input_kind
from ddl_torch.io import (
    SinogramOptions,
    check_output,
    open_kspace,
    read_scan,
    supports_colour,
    write_scan,
)
from ddl_torch.io.files.output_guard import Output, guard_outputs, restrict_outputs
from ddl_torch.messages import Message, publish_messages
from ddl_torch.methods import Method
from ddl_torch.preprocessing.intensity_window import Units


def infer(
    method: Method,
    path: str | Path,
    output: str | Path,
    *,
    task: str | None = None,
    scale: float | None = None,
    blur: float | Tensor | str | Path | None = None,
    mask: str | Path | None = None,
    noise: float | None = None,
    keep_stuck_pixels: bool = False,
    units: Units = "auto",
    series: int | None = None,
    sinogram: SinogramOptions | None = None,
    kspace: KspaceOptions | None = None,
    guide: str | Path | None = None,
    axes: str | None = None,
    key: str | None = None,
    device: str | None = None,
) -> list[Message]:
    """Reconstruct a file, a few slices at a time.

    Args:
        method: The method to apply. It is moved to `device` and put in evaluation mode.
        path: An image, a DICOM directory, a CT scan or k-space.
        output: The file or DICOM directory to write. Its suffix selects the format.
        task: For images: "sr", "cbct_sr", "denoise", "deblur" or "inpaint". By default the method's
            own.
        scale: The factor on each side of an image. It implies "sr".
        blur: A Gaussian's sigma in pixels, a 2D point-spread function or its file. It implies
            "deblur".
        mask: A file that is non-zero at missing pixels. It implies "inpaint".
        noise: An image's noise sigma in the file's units. By default it is estimated, or zero for
            "inpaint".
        keep_stuck_pixels: Whether to skip the search for stuck pixels.
        units: "hu" or "relative". "auto" takes an image's stated units, or else guesses them.
        series: The number of the DICOM series to read, in a directory of several.
        sinogram: Values that override or complete a CT scan's geometry. They make a sinogram of a
            TIFF stack or a real .npy file.
        kspace: How to process MRI data, and what to write beside the image.
        guide: The registered scan that a model of ct_from_mri or mri_from_ct reads.
        axes: The order of a raw array's axes, such as "y,x,coil".
        key: The name of the raw array, in a file that holds several.
        device: Where to compute. By default CUDA if it is available, and else the CPU.

    Returns:
        Notes and warnings. Each warning is also issued as a `DataWarning`.

    Raises:
        InputError: If the input, the options or the output path are invalid. Nothing is written.
    """
    path, output = Path(path), Path(output)
    torch_device = resolve_device(device, "--device ")
    options = ImageOptions(task=task, scale=scale, blur=blur, mask=mask, noise=noise)
    sinogram, kspace = sinogram or SinogramOptions(), kspace or KspaceOptions()
    # Check the output before any work. Sidecars that readers find are checked later, by the header.
    named_inputs = (path, guide, mask, blur, sinogram.angles, sinogram.flats, sinogram.darks)
    guard_outputs([Output(output)], (x for x in named_inputs if isinstance(x, str | Path)))
    kind = resolve_input_kind(path, sinogram, kspace, axes, key)
    if guide is not None and not method.guided:
        raise InputError(f"{guide}: this {method.name} model reads no guide; drop --guide.")
    source: Source[Any]
    if kind == "image":
        problem = resolve_problem(method, path, options)
        source = ImageSource(
            read_scan(path, series),
            problem,
            units,
            torch_device,
            in_colour=supports_colour(output),
            keep_stuck_pixels=keep_stuck_pixels,
        )
    else:
        with prefix_errors_with_path(path):
            method.require_family("ct" if kind == "sinogram" else "mri")
        flags = [*options.list_specified(), *["series"] * (series is not None)]
        if flags := flags + ["keep-stuck-pixels"] * keep_stuck_pixels:
            raise InputError(f"{path}: --{flags[0]} is for images, and this is raw data.")
        guide_scan = None if guide is None else read_scan(guide, suggest_series=False)
        if kind == "sinogram":
            source = SinogramSource(
                path, sinogram, axes, key, guide_scan, torch_device, enclose=method.fits_data
            )
        else:
            raw_scan = open_kspace(
                path,
                axes=axes,
                key=key,
                oversampling=kspace.oversampling,
                keep_kspace=kspace.keep_kspace,
            )
            source = KspaceSource(
                raw_scan, kspace, guide_scan, torch_device, calibrate=method.needs_coil_maps
            )
    header = source.header
    check_output(output, header)
    method = method.to(torch_device).eval()
    with source.write_auxiliary_outputs(output):
        images = track_progress(source.apply_method(method), method.name, header.shape[0])
        writer_notes = write_scan(output, header, images, description=f"ddl-torch {method.name}")
    output_paths = filter(None, (output, kspace.maps, kspace.g_factor))
    restrict_outputs((Output(Path(name)) for name in output_paths), (path, *header.files))
    return publish_messages([*source.collect_messages(), *writer_notes])
