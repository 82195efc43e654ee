"""Selection of the restoration task for an image, from the options and the method."""

import math
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ddl_torch._utils.settings import require_known
from ddl_torch.errors import InputError, prefix_errors_with_path
from ddl_torch.io import read_scan
from ddl_torch.io.files.opening import AnyPath
from ddl_torch.methods import Method
from ddl_torch.tasks import IMAGE_FAMILIES, TASKS, CbctSuperResolution, Deblur, SuperResolution
from ddl_torch.tasks.image.deblur import build_psf

_TASK_OF_OPTION = {"scale": "sr", "blur": "deblur", "mask": "inpaint"}


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """The image options of `infer`. None leaves one unspecified.

    Attributes:
        task: The name of an image task.
        scale: The factor on each side of the image.
        blur: A Gaussian's sigma in pixels, a 2D point-spread function or its file.
        mask: A file, or a bool (slices, rows, columns) array, that is non-zero at missing pixels.
        noise: The noise sigma, in the image's units.
    """

    task: str | None
    scale: float | None
    blur: float | Tensor | AnyPath | None
    mask: AnyPath | np.ndarray | None
    noise: float | None

    def list_specified(self) -> list[str]:
        """Return the names of the options that are not None."""
        return [name for name, value in vars(self).items() if value is not None]


@dataclass(frozen=True, kw_only=True)
class ImageProblem:
    """A restoration task with its parameters.

    Attributes:
        family: One of `IMAGE_FAMILIES`.
        scale: The factor on each side, for "sr".
        min_max: Whether the model was trained on volumes scaled from their minimum to their
            maximum.
        blur: A Gaussian's sigma in pixels or a 2D point-spread function, for "deblur".
        mask: As `ImageOptions.mask`, for "inpaint".
        noise: The noise sigma in the image's units, or None to estimate it.
        files: Other files that were read, such as the point-spread function.
        notes: Messages about the defaults that were taken.
    """

    family: str
    scale: float = 1.0
    min_max: bool = False
    blur: float | Tensor = 0.0
    mask: Path | np.ndarray | None = None
    noise: float | None = 0.0
    files: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()


def resolve_problem(method: Method, path: Path, options: ImageOptions) -> ImageProblem:
    """Select the task that the options imply, or else the method's default.

    Args:
        method: The method to apply.
        path: The image's name in error messages.
        options: The user's options.

    Raises:
        InputError: If the options conflict or are incomplete, or `method` does not solve the task.
    """
    with prefix_errors_with_path(path):
        if _get_families(method) == ("mri",) and path.is_dir():
            raise InputError(
                f"the input is a directory, and {method.name} takes one file of k-space."
            )
        if _get_families(method) == ("ct",):
            raise InputError(
                f"{method.name} takes CT sinograms, and this is read as an image; if it holds "
                "projections, give their geometry, starting with --angles 0:180."
            )
        family = _select_family(method, options)
        method.require_family(family)
        if options.noise is not None:
            if family == "sr":
                raise InputError("sr takes no --noise; denoise the image first.")
            if not 0 <= options.noise < math.inf:
                raise InputError(f"--noise {options.noise:g} must be zero or a positive number.")
    if family == "sr":
        sr_task = method.task if isinstance(method.task, SuperResolution) else SuperResolution()
        scale = sr_task.scale if options.scale is None else options.scale
        min_max = isinstance(sr_task, CbctSuperResolution) and sr_task.min_max
        return ImageProblem(family=family, scale=scale, min_max=min_max)
    if family == "deblur":
        return _resolve_deblurring(method, path, options)
    if family == "inpaint":
        if options.mask is None:
            raise InputError(f"{path}: inpaint needs --mask FILE, non-zero at the missing pixels.")
        mask = options.mask if isinstance(options.mask, np.ndarray) else Path(options.mask)
        return ImageProblem(family=family, mask=mask, noise=options.noise or 0.0)
    return ImageProblem(family=family, noise=options.noise)


def _get_families(method: Method) -> tuple[str, ...]:
    return (method.task.family,) if method.task else method.families


def _select_family(method: Method, options: ImageOptions) -> str:
    requested = {
        task: f"--{name}"
        for name, task in _TASK_OF_OPTION.items()
        if name in options.list_specified()
    }
    if options.task is not None:
        families = {
            name: task_class.family
            for name, task_class in TASKS.items()
            if task_class.family in IMAGE_FAMILIES
        }
        require_known("image task", [options.task], families)
        requested.setdefault(families[options.task], "--task")
    if len(requested) > 1:
        requests = " and ".join(f"{flag} asks for {task}" for task, flag in requested.items())
        raise InputError(f"{requests}; run one task at a time.")
    if requested:
        return next(iter(requested))
    candidates = [name for name in _get_families(method) if name in IMAGE_FAMILIES]
    if options.noise is not None:
        candidates = [name for name in candidates if name != "sr"]
    return candidates[0] if candidates else "sr"  # `resolve_problem` refuses it, with a reason


def _resolve_deblurring(method: Method, path: Path, options: ImageOptions) -> ImageProblem:
    blur, files, notes = options.blur, tuple[Path, ...](), tuple[str, ...]()
    if blur is None:
        if not isinstance(method.task, Deblur):
            raise InputError(
                f"{path}: deblur needs --blur, with a Gaussian's deviation in pixels or a file "
                "that holds the point-spread function."
            )
        blur = method.task.blur
        notes = (f"the blur is taken to be the model's, {blur:g} pixels; --blur changes it",)
    elif isinstance(blur, str | PathLike):
        psf = read_scan(blur, suggest_series=False)
        if psf.shape[0] > 1:
            raise InputError(f"{blur} has {psf.shape[0]} slices; a point-spread function has one.")
        (plane,) = psf.slices()  # Exhausting the reader verifies the file's checksum.
        path, blur, files = Path(blur), torch.from_numpy(plane), psf.files
    with prefix_errors_with_path(path):
        build_psf(blur)
    return ImageProblem(family="deblur", blur=blur, noise=options.noise, files=files, notes=notes)
