"""Distinguish label maps from images by their pixel values."""

import math
from typing import Literal

import numpy as np

from ddl_torch.errors import InputError
from ddl_torch.io import Scan

# Of the foreground pixels, the fraction that equals a neighbour. Noise keeps it low in images.
_MIN_FLAT_FRACTION = 0.85
# Of all pixels of a resampled or JPEG mask, the fraction within a tenth of zero or of the maximum.
_MIN_BINARY_FRACTION = 0.9
_MAX_LABEL = 127
# Masks compress to far less, so that larger PNG and JPEG files need not be decoded.
_MAX_BYTES_PER_PIXEL, _MAX_HEADER_BYTES = 0.1, 8192


def classify_values(
    scan: Scan, *, quick: bool = False, max_value: float = math.inf
) -> Literal["image", "labels", "ambiguous"]:
    """Classify the pixel values of `scan`. Reading stops at the first slice that is an image.

    Args:
        scan: A scan with a reader.
        quick: Take a PNG or JPEG file that compresses poorly for an image, without decoding it.
        max_value: A scan with a larger value is an image.

    Returns:
        "labels" for piecewise constant, small, non-negative integers, or for such integers scaled
        to 8 bits. "ambiguous" for other piecewise constant integers, for nearly binary values and
        for zeros or unreadable pixels. "image" for all else.
    """
    if quick and scan.format in ("png", "jpeg") and scan.path.is_file():
        max_bytes = _MAX_BYTES_PER_PIXEL * math.prod(scan.shape) + _MAX_HEADER_BYTES
        if scan.path.stat().st_size > max_bytes:
            return "image"
    values: set[float] = set()
    is_discrete = True
    try:
        for image in scan.slices():
            if image.min() < 0 or image.max() > max_value:
                return "image"
            if not image.any():
                continue
            is_integer = np.array_equal(image, image.round())
            # The luma of a colour-coded label is not an integer.
            is_flat = (is_integer or scan.units == "grey") and _is_piecewise_constant(image)
            if not (is_flat or _is_nearly_binary(image)):
                return "image"
            is_discrete &= is_integer and (is_flat or len(np.unique(image)) == 2)
            if is_discrete:
                values.update(np.unique(image).tolist())
    except InputError:  # reported when the scan is used as an image
        return "ambiguous"
    if not (is_discrete and values) or max(values) > 255:
        return "ambiguous"
    return "labels" if max(values) <= _MAX_LABEL * math.gcd(*map(int, values)) else "ambiguous"


def _is_piecewise_constant(image: np.ndarray) -> bool:
    pixels = image[:-1, :-1]
    is_flat = (pixels == image[1:, :-1]) | (pixels == image[:-1, 1:])
    is_foreground = pixels > 0
    # A label's first or last slice may hold a few scattered pixels.
    tolerance = 0.002 * image.size
    return bool(
        (is_flat & is_foreground).sum() + tolerance >= _MIN_FLAT_FRACTION * is_foreground.sum()
    )


def _is_nearly_binary(image: np.ndarray) -> bool:
    peak = image.max()
    high_count, low_count = (image > 0.9 * peak).sum(), (image < 0.1 * peak).sum()
    middle_count = image.size - high_count - low_count
    # An image of a small object is mostly near zero too, but has few pixels at its maximum.
    return bool(middle_count <= min(high_count, (1 - _MIN_BINARY_FRACTION) * image.size))
