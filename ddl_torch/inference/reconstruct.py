"""Apply a method to an array or a tensor, through the pipeline that `infer` runs on a file."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from itertools import chain
from numbers import Real
from os import PathLike
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from ddl_torch.errors import InputError
from ddl_torch.inference.array_inputs import (
    DATA_PATH,
    convert_to_array,
    has_channels_last,
    wrap_images,
    wrap_kspace,
    wrap_sinogram,
)
from ddl_torch.inference.ct.source import SinogramSource
from ddl_torch.inference.image.source import ImageSource
from ddl_torch.inference.image.task_selection import ImageOptions, resolve_problem
from ddl_torch.inference.mri.options import KspaceOptions
from ddl_torch.inference.mri.source import KspaceSource
from ddl_torch.inference.source import Source, resolve_device
from ddl_torch.io import Scan, SinogramOptions
from ddl_torch.io.mri.axes import parse_kspace_axes
from ddl_torch.messages import WarningMessage, publish_messages
from ddl_torch.methods import Method, load_model
from ddl_torch.operators import ConeBeam, Geometry, Operator
from ddl_torch.preprocessing.intensity_window import Units
from ddl_torch.tasks import IMAGE_FAMILIES, Measurement
from ddl_torch.tasks.mri.validation import (
    convert_noise_covariance,
    convert_noise_sigma,
    convert_sensitivity_maps,
)

type Array = Tensor | np.ndarray


class _InputKind(NamedTuple):
    description: str
    families: tuple[str, ...]
    arguments: tuple[str, ...]  # those of `reconstruct` that apply to it


_OPERATOR_INPUT = _InputKind("data with an operator", ("generic",), ("operator", "noise_sigma"))
_SINOGRAM_INPUT = _InputKind(
    "sinograms (real data with a geometry)",
    ("ct",),
    ("geometry", "water_per_mm", "photons", "flats", "darks", "keep_bad_rays", "guide", "device"),
)
_KSPACE_INPUT = _InputKind(
    "k-space (complex data)",
    ("mri",),
    (
        *("sensitivity_maps", "noise_sigma", "noise_covariance"),
        *("axes", "sets", "keep_kspace", "keep_phase", "guide", "device"),
    ),
)
_IMAGE_INPUT = _InputKind(
    "images (real data without a geometry)",
    IMAGE_FAMILIES,
    ("task", "scale", "blur", "mask", "noise_sigma", "units", "keep_stuck_pixels", "device"),
)
_INPUT_KINDS = (_IMAGE_INPUT, _SINOGRAM_INPUT, _KSPACE_INPUT, _OPERATOR_INPUT)

# The shared pipeline's messages spell command-line flags. These replace them, in order.
_FLAG_PATTERNS = (
    (r"--angles, as in [-:\d]+,|--angles", "geometry.angles"),
    (r"--centre", "geometry.offset_mm"),
    (r"--size, --slices or --rows", "a smaller geometry"),
    (r"--noise", "noise_sigma"),
    (r"--keep-bad-rays", "keep_bad_rays=True"),
    (r"in ddl infer, --keep-kspace", "keep_kspace=True"),
    (r"--(flats|darks|sets) (\d+(\.\d+)?(e[-+]\d+)?|LEVEL)", r"\1=\2"),
    (r"--(flats|mask) FILE", r"\1=ARRAY"),
    (r"--flats none", "flats='none'"),
    (r"--axes ((\w+,)+\w+)", r"axes='\1'"),
    (r"a file that holds", "an array of"),
    (r"--(?=[a-z])", ""),
)


def reconstruct[T: Array](
    data: T,
    method: str | PathLike[str] | Method,
    *,
    geometry: Geometry | None = None,
    water_per_mm: float | None = None,
    photons: float | None = None,
    flats: float | Array | Literal["none"] | None = None,
    darks: float | Array | None = None,
    keep_bad_rays: bool = False,
    sensitivity_maps: Array | None = None,
    noise_covariance: Array | None = None,
    axes: str | None = None,
    sets: int | None = None,
    keep_kspace: bool = False,
    keep_phase: bool = False,
    task: str | None = None,
    scale: float | None = None,
    blur: float | Array | None = None,
    mask: Array | None = None,
    units: Units = "auto",
    keep_stuck_pixels: bool = False,
    operator: Operator | None = None,
    noise_sigma: float | Array | None = None,
    guide: Array | None = None,
    device: str | torch.device | None = None,
) -> T:
    """Reconstruct a sinogram, k-space, an image, or the data of any linear operator.

    The preprocessing is that of `ddl infer`, and each of its warnings is issued as a `DataWarning`.
    No argument is modified, and no gradients are recorded.

    Args:
        data: A NumPy array or a tensor. With `geometry`, line integrals, (..., views, bins), or
            (..., views, detector rows, bins) for a cone. With `operator`, data of its range, with
            or without a batch axis. Otherwise complex data are centred k-space,
            ([slices,] [coils,] y, x), with zeros where unsampled, and real data are images,
            ([volumes,] [slices,] y, x), with any colour channels last.
        method: A `Method`, or whatever `ddl_torch.load` takes.
        geometry: The rays and the image grid of a CT scan.
        water_per_mm: The attenuation of water. With it CT images are in HU, and else in 1/mm.
        photons: The unattenuated count of a ray. Iterative methods weight each ray by its count.
        flats: The open-beam counts, as one number or as frames, if `data` holds counts. "none"
            accepts line integrals that look like counts.
        darks: The counts without a beam, as one number or as frames.
        keep_bad_rays: Whether to skip the search for faulty bins, rays and views.
        sensitivity_maps: Coil maps, ([slices,] coils, y, x), at any scale. With them k-space
            needs no calibration lines. By default ESPIRiT estimates them.
        noise_covariance: E[n nᴴ] of the coils, (coils, coils), at any scale, for whitening.
        axes: Another order of k-space's axes, such as "y,x,coil" or "coil,z,y,x".
        sets: The number of sets of ESPIRiT maps. By default two where the object is folded over.
        keep_kspace: Whether to disable the replacement of spikes, and the padding and shift of
            k-space.
        keep_phase: Whether MR images are complex. Their phase is relative to `sensitivity_maps`,
            or else it is that of the strongest virtual coil.
        task: "sr", "cbct_sr", "denoise", "deblur" or "inpaint". By default the method's own.
        scale: The factor on each side of an image. It implies "sr".
        blur: A Gaussian's sigma in pixels, or a 2D point-spread function. It implies "deblur".
        mask: Non-zero at missing pixels, shaped as a slice, a volume or all of the images. It
            implies "inpaint".
        units: "hu" or "relative". "auto" guesses them, and takes uint8 as 8-bit grey levels.
        keep_stuck_pixels: Whether to skip the search for stuck pixels.
        operator: A linear map from images to `data`.
        noise_sigma: The standard deviation of white noise, in the units of `data`. By default it
            is estimated, or zero for "inpaint". With `operator` there may be one for each item.
        guide: The registered images of the other modality, ([slices,] y, x), for a guided model.
        device: Where to compute. By default that is a tensor's device, and for an array CUDA if
            it is available. With `operator` it is always the operator's.

    Returns:
        Single-precision images with the leading axes of `data`: an array for an array, and for a
        tensor a tensor on its device. A cone beam gives (..., slices, y, x), and an operator
        images of its domain.

    Raises:
        InputError: If an argument has the wrong type, shape, dtype or device, or does not apply
            to this kind of data.

    Example:
        >>> import ddl_torch
        >>> from ddl_torch.operators import ParallelBeam, Projector
        >>> geometry = ParallelBeam(size=(32, 32), angles=np.arange(40) * np.pi / 40, detectors=48)
        >>> phantom = torch.zeros(1, 1, 32, 32)
        >>> phantom[..., 8:24, 10:20] = 0.02
        >>> sinogram = Projector(geometry)(phantom)[0, 0].numpy()
        >>> image = ddl_torch.reconstruct(sinogram, method="tv", geometry=geometry)
        >>> image.shape, round(float(image[16, 15]), 3)
        ((32, 32), 0.02)
        >>> ddl_torch.reconstruct(torch.rand(20, 30), method="bicubic", scale=2).shape
        torch.Size([40, 60])
    """
    arguments = dict(locals())
    if operator is not None:
        kind = _OPERATOR_INPUT
    else:
        array = convert_to_array(data, "data", allow_complex=geometry is None)
        kind = (
            _KSPACE_INPUT
            if array.dtype.kind == "c"
            else _IMAGE_INPUT
            if geometry is None
            else _SINOGRAM_INPUT
        )
    _check_arguments(kind, arguments)
    model = _resolve_method(method, kind, has_guide=guide is not None)
    if operator is not None:
        return _solve_with_operator(data, model, operator, noise_sigma)  # type: ignore[return-value]

    default_device = data.device if isinstance(data, Tensor) else None
    device = resolve_device(default_device if device is None else device, "device=")
    sigma = None if noise_sigma is None else convert_noise_sigma(noise_sigma)
    guide_scan = None if guide is None else wrap_images(convert_to_array(guide, "guide"), "guide")
    with _translate_error_flags(), _prepare_method(model, device) as model:
        if geometry is not None:
            options = SinogramOptions(
                water_per_mm=water_per_mm, photons=photons, keep_bad_rays=keep_bad_rays
            )
            images, messages = _reconstruct_sinogram(
                array, model, device, geometry, options, flats, darks, guide_scan
            )
        elif kind is _KSPACE_INPUT:
            kspace_options = KspaceOptions(sets=sets, keep_kspace=keep_kspace, complex=keep_phase)
            images, messages = _reconstruct_kspace(
                array,
                model,
                device,
                kspace_options,
                guide_scan,
                axes=axes,
                maps=sensitivity_maps,
                noise_sigma=sigma,
                noise_covariance=noise_covariance,
            )
        else:
            image_options = ImageOptions(
                task=task,
                scale=scale,
                blur=_convert_blur(blur),
                mask=_convert_mask(mask, array.shape),
                noise=sigma,
            )
            images, messages = _restore_images(
                array, model, device, image_options, units, keep_stuck_pixels=keep_stuck_pixels
            )
    publish_messages(
        WarningMessage(_translate_flags(text))
        for text in messages
        if isinstance(text, WarningMessage)
    )
    return torch.from_numpy(images).to(data.device) if isinstance(data, Tensor) else images  # type: ignore[return-value]


def _check_arguments(kind: _InputKind, arguments: dict[str, Any]) -> None:
    """Refuse keyword arguments that do not apply to `kind`, and scalars of the wrong type."""
    defaults = reconstruct.__kwdefaults__ or {}
    for name, default in defaults.items():
        value = arguments[name]
        if value is default or (isinstance(value, str | bool) and value == default):
            continue
        if name not in kind.arguments:
            kinds = " or ".join(k.description for k in _INPUT_KINDS if name in k.arguments)
            raise InputError(f"{name} applies to {kinds}, got {kind.description}.")
        if name == "scale" and not isinstance(value, Real):
            raise InputError(f"scale must be a number, got {value!r}.")
        if name == "sets" and not isinstance(value, int | np.integer):
            raise InputError(f"sets must be an integer, got {value!r}.")
        if name == "units" and value not in get_args(Units):
            raise InputError(f"units must be one of {get_args(Units)}, got {value!r}.")
        if name == "geometry" and not isinstance(value, Geometry):
            raise InputError(
                f"geometry must be a ParallelBeam, FanBeam or ConeBeam, got {type(value).__name__}."
            )


def _resolve_method(method: object, kind: _InputKind, *, has_guide: bool) -> Method:
    """Load `method` if it is a name or a path, and check that it suits the input."""
    if isinstance(method, str | PathLike):
        method = load_model(method)
    if not isinstance(method, Method):
        raise InputError(f"method must be a name, a checkpoint's path or a Method, got {method!r}.")
    families = {method.task.family} if method.task else set(method.families)
    name = getattr(method, "name", type(method).__name__)
    if families.isdisjoint(kind.families):
        kinds = " or ".join(k.description for k in _INPUT_KINDS if families & set(k.families))
        raise InputError(f"method {name} takes {kinds}, got {kind.description}.")
    if has_guide != method.guided:
        expected, actual = ("needs a", "None") if method.guided else ("takes no", "an array")
        raise InputError(f"method {name} {expected} guide, got {actual}.")
    return method


@contextmanager
def _prepare_method(method: Method, device: torch.device) -> Iterator[Method]:
    """Yield `method` in evaluation mode, or its copy if it is not on `device`."""
    if any(tensor.device != device for tensor in chain(method.parameters(), method.buffers())):
        method = deepcopy(method).to(device)
    modes = [(module, module.training) for module in method.modules()]
    try:
        yield method.eval()
    finally:
        for module, is_training in modes:
            module.training = is_training


def _translate_flags(message: str) -> str:
    for pattern, replacement in _FLAG_PATTERNS:
        message = re.sub(pattern, replacement, message)
    return message


@contextmanager
def _translate_error_flags() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (_translate_flags(str(error)),)
        raise


def _collect_images(source: Source[Any], method: Method) -> np.ndarray:
    """Run the pipeline, and return all slices in one array of `source.header.array_shape`."""
    images = np.empty(0)
    for index, image in enumerate(source.apply_method(method)):
        if not index:
            dtype = np.complex64 if np.iscomplexobj(image) else np.float32
            images = np.empty(source.header.array_shape, dtype)
        if not np.isfinite(image).all():
            raise InputError(f"method gave NaN or infinite values in slice {index} of the result.")
        images[index] = image
    return images


def _reconstruct_sinogram(
    data: np.ndarray,
    method: Method,
    device: torch.device,
    geometry: Geometry,
    options: SinogramOptions,
    flats: object,
    darks: object,
    guide: Scan | None,
) -> tuple[np.ndarray, list[str]]:
    """Reconstruct each stack or cone in the last three axes of `data` as a scan of its own."""
    axis_count = len(geometry.data_shape)
    if data.shape[-axis_count:] != geometry.data_shape:
        axes = "views, detector rows, bins" if isinstance(geometry, ConeBeam) else "views, bins"
        raise InputError(
            f"data must end with the ({axes}) of geometry, {geometry.data_shape}, "
            f"got shape {data.shape}."
        )
    scans, volumes, messages = data[None] if data.ndim == 2 else data, [], []
    for index in np.ndindex(scans.shape[:-3]):
        scan = wrap_sinogram(scans[index], geometry, options, flats, darks)
        source = SinogramSource(scan, options, None, None, guide, device, enclose=method.fits_data)
        volumes.append(_collect_images(source, method))
        messages += source.collect_messages()
    images = np.stack(volumes) if len(volumes) > 1 else volumes[0]
    return images.reshape(*data.shape[:-axis_count], *geometry.image_shape), messages


def _reconstruct_kspace(
    data: np.ndarray,
    method: Method,
    device: torch.device,
    options: KspaceOptions,
    guide: Scan | None,
    *,
    axes: str | None,
    maps: Array | None,
    noise_sigma: float | None,
    noise_covariance: Array | None,
) -> tuple[np.ndarray, list[str]]:
    scan = wrap_kspace(data, axes, keep_kspace=options.keep_kspace)
    if noise_covariance is not None:
        covariance = convert_noise_covariance(noise_covariance, scan.shape[1])
        scan = replace(scan, noise_covariance=covariance.numpy(force=True))
    if maps is not None:
        if not method.needs_coil_maps:
            raise InputError(f"method {method.name} uses no sensitivity_maps; pass None.")
        if "z" in parse_kspace_axes(axes or ""):
            raise InputError(f"sensitivity_maps applies to 2D slices, got axes={axes!r}.")
        maps = convert_to_array(maps, "sensitivity_maps", allow_complex=True)
        maps = convert_sensitivity_maps(maps, scan.shape, torch.device("cpu"))
    source = KspaceSource(
        scan,
        options,
        guide,
        device,
        calibrate=method.needs_coil_maps,
        sensitivity_maps=maps,
        noise_sigma=noise_sigma,
    )
    images = _collect_images(source, method)
    leading_shape = data.shape[:-3] if axes is None else source.header.stack_shape
    return images.reshape(*leading_shape, *images.shape[1:]), source.collect_messages()


def _restore_images(
    data: np.ndarray,
    method: Method,
    device: torch.device,
    options: ImageOptions,
    units: Units,
    *,
    keep_stuck_pixels: bool,
) -> tuple[np.ndarray, list[str]]:
    scan = wrap_images(data, "data", is_8_bit=data.dtype == np.uint8 and units == "auto")
    problem = resolve_problem(method, DATA_PATH, options)
    source = ImageSource(
        scan, problem, units, device, in_colour=True, keep_stuck_pixels=keep_stuck_pixels
    )
    images, messages = _collect_images(source, method), source.collect_messages()
    if isinstance(options.mask, np.ndarray) and (count := options.mask.all((1, 2)).sum()):
        messages.append(WarningMessage(f"mask leaves no known pixel in {count} of the slices"))
    channel_shape = data.shape[-1:] if has_channels_last(data.shape) else ()
    leading_shape = data.shape[: -2 - len(channel_shape)]
    return images.reshape(*leading_shape, *images.shape[1:3], *channel_shape), messages


def _convert_blur(blur: float | Array | None) -> float | Tensor | None:
    if blur is None:
        return None
    array = convert_to_array(blur, "blur")
    if array.ndim not in (0, 2):
        raise InputError(
            "blur must be a sigma in pixels or a 2D point-spread function, "
            f"got shape {array.shape}."
        )
    return torch.from_numpy(np.array(array, np.float32, order="C")) if array.ndim else float(array)


def _convert_mask(mask: Array | None, data_shape: tuple[int, ...]) -> np.ndarray | None:
    """Return a bool (slices, y, x) array that is true at the missing pixels of every slice."""
    if mask is None:
        return None
    shape = data_shape[:-1] if has_channels_last(data_shape) else data_shape
    missing = convert_to_array(mask, "mask") != 0
    lengths = zip(missing.shape[::-1], shape[::-1], strict=False)
    is_broadcastable = missing.ndim <= len(shape) and all(a in (1, b) for a, b in lengths)
    if missing.ndim < 2 or missing.shape[-2:] != shape[-2:] or not is_broadcastable:
        raise InputError(
            f"mask must have the images' shape {shape}, or that of one volume or one slice, "
            f"got {missing.shape}."
        )
    if missing.all():
        raise InputError("mask must be zero at the known pixels, got no zero.")
    return np.broadcast_to(missing, shape).reshape(math.prod(shape[:-2]), *shape[-2:])


@torch.no_grad()
def _solve_with_operator(
    data: Array, method: Method, operator: Operator, noise_sigma: float | Array | None
) -> Array:
    """Return images without the batch axis, and any channel axis of length 1, that `data` lacks."""
    values = (
        data if isinstance(data, Tensor) else convert_to_array(data, "data", allow_complex=True)
    )
    lacks_channels = isinstance(operator, Operator) and (1, *values.shape) == operator.range_shape
    values = values[None] if lacks_channels else values
    measurement = Measurement.from_operator(values, operator, noise_sigma)
    with _prepare_method(method, measurement.data.device) as model:
        images = model(measurement)
    if tuple(values.shape) == operator.range_shape:
        images = images[0].squeeze(0) if lacks_channels else images[0]
    return images if isinstance(data, Tensor) else images.numpy(force=True)
