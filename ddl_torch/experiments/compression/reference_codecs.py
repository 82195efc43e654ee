"""The size of a slice in bytes: raw, losslessly coded, or under a standard lossy codec."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import imagecodecs
import numpy as np
import torch
from torch import Tensor

from ddl_torch.evaluation.metrics import Scoring

JPEG_2000, JPEG_LS = "JPEG 2000", "JPEG-LS"

_JPEG_2000_TARGETS_DB = range(16, 81, 4)
_JPEG_LS_ERROR_BOUNDS = 255, 180, 128, 90, 64, 45, 32, 23, 16, 11, 8, 5, 3, 2, 1
_UINT16_MAX = np.iinfo(np.uint16).max


class Encoding(NamedTuple):
    """The size and quality of one lossy encoding. The fields are columns of `bytes.csv`.

    Attributes:
        codec: `JPEG_2000` or `JPEG_LS`.
        setting: JPEG 2000's target PSNR in dB, or JPEG-LS's maximum error in grey levels.
        bytes: The size of the codestream.
        psnr: The PSNR of the decoded image in dB.
    """

    codec: str
    setting: int
    bytes: int
    psnr: float


def count_raw_bytes(image: Tensor) -> int:
    """Return the size of an image in bytes, at 16 bits a pixel.

    Args:
        image: An image of any shape.
    """
    return image.numel() * np.dtype(np.uint16).itemsize


def count_lossless_bytes(image: Tensor, grey_levels: float) -> int:
    """Return the size of an image in bytes, rounded to integers and coded as lossless JPEG-LS.

    Args:
        image: Normalised intensities, (1, 1, H, W).
        grey_levels: The number of grey levels in one unit of `image`.
    """
    return len(_encode_jpeg_ls(_quantise_image(image, grey_levels)[0], 0))


def generate_encodings(image: Tensor, grey_levels: float, scoring: Scoring) -> Iterator[Encoding]:
    """Encode an image with each codec, from coarse to fine, and score the decoded image.

    Args:
        image: Normalised intensities, (1, 1, H, W).
        grey_levels: The number of grey levels in one unit of `image`.
        scoring: The settings of the PSNR.

    Yields:
        Each encoding that is lossy. Exact ones are omitted.
    """
    integers, offset = _quantise_image(image, grey_levels)
    streams = [
        (JPEG_2000, target_db, _encode_jpeg_2000(integers, target_db, grey_levels))
        for target_db in _JPEG_2000_TARGETS_DB
    ]
    streams += [
        (JPEG_LS, max_error, _encode_jpeg_ls(integers, max_error))
        for max_error in _JPEG_LS_ERROR_BOUNDS
    ]
    for codec, setting, stream in streams:
        decode = imagecodecs.jpeg2k_decode if codec == JPEG_2000 else imagecodecs.jpegls_decode
        if not np.array_equal(decoded := decode(stream), integers):
            restored = torch.from_numpy((decoded + offset) / grey_levels).view_as(image)
            yield Encoding(codec, setting, len(stream), float(scoring.psnr(restored, image)))


def interpolate_psnr(curve: list[Encoding], byte_count: int) -> float | None:
    """Interpolate a codec's PSNR linearly at a given size.

    PSNR is concave in the size, so the interpolation underestimates it.

    Args:
        curve: One codec's encodings of one image.
        byte_count: The size in bytes.

    Returns:
        The PSNR in dB, or None if every encoding is larger than `byte_count`.
    """
    ordered = sorted(curve, key=lambda encoding: encoding.bytes)
    if not ordered or byte_count < ordered[0].bytes:
        return None
    running_maximum = np.maximum.accumulate([encoding.psnr for encoding in ordered])
    return float(np.interp(byte_count, [encoding.bytes for encoding in ordered], running_maximum))


def _quantise_image(image: Tensor, grey_levels: float) -> tuple[np.ndarray, float]:
    """Return uint16 pixels and the offset subtracted, as downscaling can undershoot zero."""
    rounded = (image[0, 0].double() * grey_levels).round().numpy()
    offset = float(min(0, rounded.min()))
    return (rounded - offset).clip(max=_UINT16_MAX).astype(np.uint16), offset


def _encode_jpeg_2000(integers: np.ndarray, target_db: float, grey_levels: float) -> bytes:
    level = round(target_db + 20 * math.log10(_UINT16_MAX / grey_levels))  # for a 16-bit peak
    return bytes(imagecodecs.jpeg2k_encode(integers, level, codecformat="j2k", reversible=False))


def _encode_jpeg_ls(integers: np.ndarray, max_error: int) -> bytes:
    # Encoded noise can be larger than the input, which would overflow the default buffer.
    return bytes(imagecodecs.jpegls_encode(integers, max_error, out=2 * integers.nbytes + 4096))
