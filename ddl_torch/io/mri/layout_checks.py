"""Checks that a plain array holds centred Cartesian k-space.

An array has no header, so one block, (coil, z, y, x), decides for the whole file.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io.mri.grid import resize_centred, transform_centred
from ddl_torch.io.mri.sample_power import compute_power, find_centre, remove_rounding_error
from ddl_torch.io.mri.spikes import KEEP_KSPACE_ADVICE, replace_spikes
from ddl_torch.messages import WarningMessage

MAX_DC_OFFSET = 3  # samples by which a field gradient can displace the peak of k-space
MIN_PARTITION_COUNT = 6
DC_OFFSET_PREFIX = "the peak of k-space is off the centre"

_MIN_LENGTH = 16  # shorter axes have too few samples to diagnose
_MIN_PEAK_RATIO = 50.0  # of the power at DC to the median power
_PREVIEW_LENGTH = 32
_MIN_EDGE_COHERENCE = 0.75
_MIN_COHERENCE_DROP = 0.02  # across the object; without it the coils do not encode position
_MAX_PARTIAL_FOURIER_FRACTION = 7 / 8


@dataclass(frozen=True)
class LayoutCorrection:
    """The steps from a stored block to centred k-space. Axes count z, y and x from 0.

    Attributes:
        transformed_axes: Those along which the block holds images and not k-space.
        padding: The number of zeros before and after each axis, which puts DC at n // 2.
        shifted_axes: Those along which the origin of the image is at index 0 and not n // 2.
    """

    transformed_axes: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ((0, 0),) * 3
    shifted_axes: tuple[int, ...] = ()

    def correct_block(self, block: np.ndarray) -> np.ndarray:
        """Convert a stored block to centred k-space.

        Args:
            block: (coil, z, y, x) complex64, as stored.

        Returns:
            (coil, z, y, x) centred k-space, including `padding`.
        """
        for axis in self.transformed_axes:
            block = transform_centred(block, 1 + axis, inverse=False)
        if self.transformed_axes:
            block = remove_rounding_error(block)
        if np.any(self.padding):
            block = np.pad(block, [(0, 0), *self.padding])
        for axis in self.shifted_axes:
            length = block.shape[1 + axis]
            cycles = (np.arange(length) - length // 2) * (length // 2) % length / length
            phase = np.exp(2j * np.pi * cycles).astype(np.complex64)
            block = block * phase.reshape(-1, *[1] * (2 - axis))
        return block


def diagnose_layout(
    block: np.ndarray, path: Path, *, keep_kspace: bool = False
) -> tuple[LayoutCorrection, list[str]]:
    """Find what separates a block from centred Cartesian k-space.

    Args:
        block: A stored (coil, z, y, x) complex64 block from the middle of the scan.
        path: The file, for error messages.
        keep_kspace: Whether to only warn where the block would be padded or shifted.

    Returns:
        The correction for every block of the file, and a warning for each of its steps and for
        each suspected fault that is left uncorrected.

    Raises:
        InputError: The block holds magnitude images or non-Cartesian readouts.
    """
    correction, messages = LayoutCorrection(), list[str]()
    power = compute_power(block)
    if min(block.shape[2:]) < _MIN_LENGTH or not power.max() > 0:
        return correction, messages
    spatial_axes = tuple(axis for axis, length in enumerate(power.shape) if length > 1)
    image_correction = LayoutCorrection(transformed_axes=spatial_axes)
    if _holds_images(block, power, image_correction):
        if not block.imag.any() and block.real.min() >= 0:
            raise InputError(
                f"{path} holds magnitude images, not k-space; save them as a real array."
            )
        message = "the array holds coil images, not k-space; their centred FFT is used"
        return image_correction, [WarningMessage(message)]
    _require_cartesian(power, path)
    centre = _refine_centre(power, find_centre(power))
    if not _has_peak(power, power[*centre]):
        return correction, messages

    padding = tuple(_compute_padding(power, centre, axis) for axis in range(3))
    is_padded = not keep_kspace and _is_partial_fourier(power.shape, padding)
    if offsets := " and ".join(
        f"index {centre[axis]} of {power.shape[axis]} along {'zyx'[axis]}"
        for axis in range(3)
        if any(padding[axis])
    ):
        messages.append(
            WarningMessage(
                f"DC is at {offsets}, which is taken as partial Fourier without its padding; "
                f"k-space is padded with {np.sum(padding)} zeros; {KEEP_KSPACE_ADVICE}"
                if is_padded
                else f"{DC_OFFSET_PREFIX}, at {offsets}, and k-space is not padded; a phase ramp "
                "in the image does that and needs no correction, but for partial Fourier, pad the "
                "array with zeros until the peak is at index n // 2"
            )
        )

    shifted_axes, is_confirmed = _find_shifted_axes(
        LayoutCorrection(padding=padding).correct_block(block)
    )
    is_shifted = is_confirmed and not keep_kspace
    if names := " and ".join("zyx"[axis] for axis in shifted_axes):
        outcome = (
            f"it is moved by half the field of view; {KEEP_KSPACE_ADVICE}"
            if is_shifted
            else "it is not moved, because anatomy that exceeds the field of view looks the same; "
            "if the image is split, apply fftshift to it along those axes, or compute k-space as "
            "fftshift(fft2(ifftshift(image)))"
        )
        messages.append(
            WarningMessage(
                f"the object lies across the edges of the image along {names}, as after "
                f"fftshift(fft2(image)) without ifftshift; {outcome}"
            )
        )
    return LayoutCorrection(
        padding=padding if is_padded else correction.padding,
        shifted_axes=shifted_axes if is_shifted else (),
    ), messages


def warn_of_dc_offset(kspace: np.ndarray) -> list[str]:
    """Check that the peak of k-space is near index n // 2.

    Args:
        kspace: (coil, y, x) complex64.

    Returns:
        A warning with the offset in samples, or an empty list.
    """
    power = compute_power(kspace)
    if not power.any():
        return []
    peak_index = np.unravel_index(power.argmax(), power.shape)
    offsets = np.subtract(peak_index, np.array(power.shape) // 2)
    # The strongest sample may be a spike that was kept, so the main lobe must be displaced too.
    lobe_offsets = _refine_centre(power, find_centre(power)) - np.array(power.shape) // 2
    max_offsets = np.maximum(MAX_DC_OFFSET, np.array(power.shape) / 50)
    is_far = np.minimum(abs(offsets), abs(lobe_offsets)) > max_offsets
    if not is_far.any() or not _has_peak(power, 1.0):
        return []
    distances = " and ".join(
        f"{offsets[i]:+d} samples along {'yx'[i]}" for i in np.flatnonzero(is_far)
    )
    return [
        WarningMessage(
            f"{DC_OFFSET_PREFIX} that the file states by {distances}, which "
            "puts a phase ramp on the image; check the header's centre line and centre sample, or "
            "an array's padding for partial Fourier"
        )
    ]


def has_partition_profile(energies: np.ndarray) -> bool:
    """Test whether energy along an axis peaks at its middle as it does along kz.

    Args:
        energies: The energy at each index. NaN marks indices that were not read.

    Returns:
        True if the axis probably counts the partitions of 3D k-space.
    """
    if len(energies) < MIN_PARTITION_COUNT or not np.isfinite(energies[0]):
        return False
    peak_index = int(np.nanargmax(energies))
    if abs(peak_index - len(energies) // 2) > 1:
        return False
    distances = abs(np.arange(len(energies)) - peak_index)
    near, far = energies[distances == 1], energies[distances > 1]
    return bool(
        energies[peak_index] > max(4 * np.nanmax(far), 10 * max(energies[0], energies[-1]))
        and min(near) > np.nanmedian(far) > 0
    )


def _has_peak(power: np.ndarray, peak_power: float) -> bool:
    """Test whether there is signal above the noise, which sets the median."""
    return bool(power.any() and peak_power > _MIN_PEAK_RATIO * np.median(power[power > 0]))


def _compute_occupancy(power: np.ndarray) -> float:
    """Return the effective fraction of samples that hold the energy: the participation ratio."""
    return float(power.mean() ** 2 / np.square(power).mean())


def _holds_images(block: np.ndarray, power: np.ndarray, image_correction: LayoutCorrection) -> bool:
    """Detect image-space data: its energy is spread out, and that of k-space is near DC."""
    occupancy = _compute_occupancy(power)
    peak_offsets = np.subtract(
        np.unravel_index(power.argmax(), power.shape), np.array(power.shape) // 2
    )
    gap_count = max(np.count_nonzero(np.diff(power.any((0, axis)))) // 2 for axis in (1, 2))
    # The k-space of a tiny object is spread out too, but it is flat, peaks at DC or has gaps.
    if not 0.01 < occupancy < 0.9 or abs(peak_offsets).max() <= 1 or gap_count > 3:
        return False
    spectrum = compute_power(image_correction.correct_block(block))
    offsets = find_centre(spectrum) - np.array(power.shape) // 2
    is_centred = (abs(offsets) <= np.array(power.shape) / 8).all()
    is_point = np.count_nonzero(spectrum > 0.01) == 1
    return bool(is_centred and not is_point and 20 * _compute_occupancy(spectrum) < occupancy)


def _require_cartesian(power: np.ndarray, path: Path) -> None:
    """Refuse readouts that all pass through DC, as spokes and spiral interleaves do."""
    plane = power.max(0)
    for lines in (plane, plane.T):
        peaks, indices = lines.max(1), lines.argmax(1)
        is_aligned = abs(indices - np.median(indices)) <= 0.02 * lines.shape[1] + 1
        medians = np.median(lines, 1)
        is_peaked = (medians > 0) & (peaks > _MIN_PEAK_RATIO * medians)
        if (is_aligned & is_peaked & (peaks > 0.2 * np.quantile(peaks, 0.95))).mean() > 0.9:
            raise InputError(
                f"{path} has the peak of k-space on every line, as radial and spiral data do; "
                "only Cartesian data are read, so grid them first, as with `bart nufft`."
            )


def _refine_centre(power: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Return the index of the strongest sample within 2 of `centre`."""
    starts = (centre - 2).clip(min=0)
    patch = power[*map(slice, starts, centre + 3, strict=True)]
    return starts + np.unravel_index(patch.argmax(), patch.shape)


def _compute_padding(power: np.ndarray, centre: np.ndarray, axis: int) -> tuple[int, int]:
    length, index = power.shape[axis], int(centre[axis])
    offset, margin = index - length // 2, min(index, length - index)
    # DC at the very edge means that fftshift is missing, which is reported later.
    if abs(offset) <= max(MAX_DC_OFFSET, length / 20) or margin <= MAX_DC_OFFSET:
        return 0, 0
    profile = np.moveaxis(power, axis, 0).reshape(length, -1).mean(1)
    outward = profile[index:] if offset < 0 else profile[index::-1]
    # Power that rises again towards the far edge has wrapped around, so no samples are missing.
    if outward[-3:].mean() > 1.3 * outward[length // 2 - 3 : length // 2].mean():
        return 0, 0
    width = abs(length - 2 * index)
    return (width, 0) if offset < 0 else (0, width)


def _is_partial_fourier(shape: tuple[int, ...], padding: tuple[tuple[int, int], ...]) -> bool:
    """Test whether the (z, y, x) `shape` and its `padding` are typical of partial Fourier.

    A phase ramp in the image displaces DC too, and the samples do not distinguish the two.
    """
    axes = [axis for axis in range(3) if any(padding[axis])]
    if len(axes) != 1:
        return False
    length, width = shape[axes[0]], sum(padding[axes[0]])
    # Truncation rarely leaves a square matrix, or a length that is a power of two.
    is_complete = length.bit_count() == 1 or (axes[0] > 0 and shape[1] == shape[2])
    return not is_complete and length / (length + width) <= _MAX_PARTIAL_FOURIER_FRACTION


def _find_shifted_axes(block: np.ndarray) -> tuple[tuple[int, ...], bool]:
    """Find the axes along which a blurred image is empty in the middle and full at the edges.

    Returns:
        The axes, and whether the coil vectors confirm that the image is shifted along them.
    """
    axes = [axis for axis in range(3) if block.shape[1 + axis] > 1]
    for axis in axes:
        block = resize_centred(block, 1 + axis, min(_PREVIEW_LENGTH, block.shape[1 + axis]))
    if not block.any(0)[*(slice(max(0, n // 2 - 1), n // 2 + 2) for n in block.shape[1:])].all():
        return (), False  # without calibration lines, aliasing fills the edges
    block, _ = replace_spikes(block)
    for axis in axes:
        length = block.shape[1 + axis]
        taper = np.cos(math.pi * (np.arange(length) - length // 2) / (length + 1)) ** 2
        block = block * taper.astype(np.float32).reshape(-1, *[1] * (2 - axis))
        block = transform_centred(block, 1 + axis, inverse=True)
    image = np.sqrt(compute_power(block))

    shifted, centred, is_confirmed = [], [], False
    for axis in axes:
        length = image.shape[axis]
        profile = np.moveaxis(image, axis, 0).reshape(length, -1).sum(1)
        middle, edge = profile[length // 2], profile[[-length // 12, 0, length // 12]].min()
        is_split = length >= _MIN_LENGTH and edge > 0.4 * profile.max() and middle < 0.3 * edge
        if is_split and _has_coherent_edges(block, axis):
            shifted.append(axis)
            is_confirmed |= _loses_coherence_inwards(block, axis, profile)
        elif profile[0] < 0.7 * middle:
            centred.append(axis)
    if not shifted:
        return (), False
    # An axis that the object fills gives no evidence, and a missing shift affects all axes.
    return tuple(axis for axis in axes if axis not in centred), is_confirmed


def _has_coherent_edges(coil_images: np.ndarray, axis: int) -> bool:
    """Test whether both edges along `axis` have similar coil vectors, as adjacent tissue does.

    Two legs that pass the field of view fill the edges too, but lie near different coils.
    """
    offset = coil_images.shape[1 + axis] // 12
    return _compute_coherence(coil_images, axis, offset) > _MIN_EDGE_COHERENCE


def _loses_coherence_inwards(coil_images: np.ndarray, axis: int, profile: np.ndarray) -> bool:
    """Test whether the coil vectors of both sides diverge from the edges towards the middle.

    They do in a shifted image, whose inner boundaries are opposite ends of the object. They do not
    with one coil, or with coils whose sensitivities are proportional along `axis`.
    """
    offsets = np.arange(len(profile) // 2)
    levels = np.minimum(profile[offsets], profile[-offsets])
    inner_offset = int(offsets[levels > 0.3 * levels.max()][-1])
    outer, inner = (
        _compute_coherence(coil_images, axis, offset)
        for offset in (len(profile) // 12, inner_offset)
    )
    return outer - inner > _MIN_COHERENCE_DROP


def _compute_coherence(coil_images: np.ndarray, axis: int, offset: int) -> float:
    """Return the weighted cosine similarity of the coil vectors at indices ±`offset` of `axis`."""
    first, last = (
        coil_images.take(index, 1 + axis).astype(np.complex128) for index in (offset, -offset)
    )
    norms = np.linalg.norm(first, axis=0) * np.linalg.norm(last, axis=0)
    return float(abs((first.conj() * last).sum(0)).sum() / (norms.sum() or 1))
