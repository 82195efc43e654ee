"""Transform codec: the principal components of adjacent slices are stored as a 12-bit AVIF.

The first component holds most of the signal that the slices share, and the others are nearly empty.
Both AV1 decoding and the inverse transform use integer arithmetic.
"""

import math
import struct

import imagecodecs
import numpy as np
from scipy.linalg import block_diag

from ddl_torch.archive.codecs import fields
from ddl_torch.archive.codecs.fields import FieldReader, require_consistent
from ddl_torch.archive.errors import CorruptArchiveError

MAX_GROUP_PLANES = 9
MAX_SAMPLE = 4095

_MAX_IMAGE_SIDE = 32768  # libavif's decoding limit, in pixels
_MAX_MATRIX_ENTRY = 1023
# With the identity matrix AV1's three planes are green, blue and red, and libavif leaves its
# perceptual tuning off. As greyscale, the same image takes 10% more bytes.
_IDENTITY_MATRIX = 0
_TO_RGB, _FROM_RGB = [2, 0, 1], [1, 2, 0]
# libavif's quality settings, each with its quantiser's step, measured on white noise.
_STEP_BY_QUALITY = {
    **{98: 4.4, 97: 9.4, 95: 15.5, 94: 22.5, 92: 30.5, 89: 48.6, 86: 67.0, 81: 95.0},
    **{75: 132.0, 68: 167.0, 60: 221.0, 50: 356.0, 40: 552.0, 30: 910.0, 20: 1600.0},
}


def supports_shape(shape: tuple[int, ...]) -> bool:
    """Check a slab against libavif's limit on the image size.

    Args:
        shape: (planes, rows, columns).

    Returns:
        Whether its tiled components fit in one image.
    """
    plane_count, rows, columns = shape
    return max(-(-plane_count // 3) * rows, columns) <= _MAX_IMAGE_SIDE


def encode_planes(values: np.ndarray, steps: np.ndarray, speed: int) -> tuple[bytes, np.ndarray]:
    """Transform groups of planes, and encode their components with AV1.

    Args:
        values: Integer values, (planes, rows, columns).
        steps: Approximate quantisation steps in grey levels, (planes,).
        speed: libaom's speed setting. Lower is slower and compresses better.

    Returns:
        The encoded fields, and the values that the decoder will produce.
    """
    groups = _split_groups(len(values))
    # Dividing first gives each plane its own step under AV1's single one.
    bases = [
        steps[group, None] * _compute_principal_components(values[group], steps[group])
        for group in groups
    ]
    max_range = max(
        np.ptp(_project_to_components(basis, values[g]), axis=(1, 2)).max()
        for basis, g in zip(bases, groups, strict=True)
    )
    max_step = 0.99 * MAX_SAMPLE / max(max_range, 1e-3)
    quality = min((q for q, step in _STEP_BY_QUALITY.items() if step <= max_step), default=98)
    bases = [basis / min(_STEP_BY_QUALITY[quality], max_step) for basis in bases]
    shift = math.floor(math.log2(_MAX_MATRIX_ENTRY / max(np.abs(basis).max() for basis in bases)))
    shift = min(max(shift, 1), 30)
    matrices = [np.rint(basis * 2**shift).astype(np.int32) for basis in bases]

    components = _project_to_components(block_diag(*matrices) / 2**shift, values)
    midpoints = (components.min(axis=(1, 2)) + components.max(axis=(1, 2))) / 2
    offsets = np.rint(midpoints).astype(np.int32) - (MAX_SAMPLE + 1) // 2
    samples = (np.rint(components) - offsets[:, None, None]).clip(0, MAX_SAMPLE).astype(np.uint16)
    image = imagecodecs.avif_encode(
        _tile_components(samples),
        quality,
        speed=speed,
        bitspersample=12,
        pixelformat="yuv444",
        matrix=_IDENTITY_MATRIX,
        numthreads=1,
    )
    flat = np.concatenate([matrix.ravel() for matrix in matrices])
    data = (
        fields.encode_scalars(shift)
        + fields.encode_integers(flat)
        + fields.encode_integers(offsets)
    )
    data += fields.encode_bytes(bytes(image))
    return data, decode_planes(FieldReader(data), values.shape)


def decode_planes(reader: FieldReader, shape: tuple[int, ...]) -> np.ndarray:
    """Decode the AVIF image, and invert the transform.

    Args:
        reader: Positioned at the output of `encode_planes`.
        shape: (planes, rows, columns).

    Returns:
        int32 values of that shape, without clipping.
    """
    plane_count, rows, columns = shape
    groups = _split_groups(plane_count)
    group_sizes = [group.stop - group.start for group in groups]
    (shift,) = reader.read_scalars(1)
    require_consistent(1 <= shift <= 30)
    matrix_sizes = np.square(group_sizes)
    matrices = np.split(reader.read_integers(matrix_sizes.sum()), matrix_sizes.cumsum()[:-1])
    offsets = reader.read_integers(plane_count).astype(np.int64)
    data, height = reader.read_bytes(), -(-plane_count // 3) * rows
    # libavif allocates for the size that this box gives.
    require_consistent(data.partition(b"ispe")[2][4:12] == struct.pack(">2I", columns, height))
    try:
        image = imagecodecs.avif_decode(data, index=0, numthreads=1)
    except imagecodecs.AvifError as error:
        raise CorruptArchiveError(str(error)) from None
    require_consistent(image.shape == (height, columns, 3))
    samples = np.moveaxis(image.reshape(-1, rows, columns, 3), -1, 1)[:, _FROM_RGB]
    samples = samples.reshape(-1, rows, columns)
    values = np.empty(shape, np.int32)
    for group, size, flat in zip(groups, group_sizes, matrices, strict=True):
        for plane_index, row in enumerate(flat.reshape(size, size).astype(np.int64), group.start):
            total = np.einsum("k,kyx->yx", row, samples[group]) + row @ offsets[group]
            values[plane_index] = (total + (1 << (shift - 1))) >> shift
    return values


def _split_groups(plane_count: int) -> list[slice]:
    group_count = -(-plane_count // MAX_GROUP_PLANES)
    return [
        slice(plane_count * n // group_count, plane_count * (n + 1) // group_count)
        for n in range(group_count)
    ]


def _compute_principal_components(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return as columns the principal components of the gradients, which dominate the bit rate."""
    planes = values.astype(np.float32) / steps[:, None, None].astype(np.float32)
    gradients = (np.diff(planes, axis=axis).reshape(len(planes), -1) for axis in (1, 2))
    covariance = sum((gradient @ gradient.T).astype(np.float64) for gradient in gradients)
    return np.linalg.eigh(covariance)[1][:, ::-1]


def _project_to_components(basis: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.tensordot(np.linalg.pinv(basis).astype(np.float32), values.astype(np.float32), 1)


def _tile_components(samples: np.ndarray) -> np.ndarray:
    """Stack the planes vertically into an RGB image, with three planes per band."""
    _, rows, columns = samples.shape
    padded = np.pad(
        samples, ((0, -len(samples) % 3), (0, 0), (0, 0)), constant_values=MAX_SAMPLE // 2
    )
    bands = np.moveaxis(padded.reshape(-1, 3, rows, columns)[:, _TO_RGB], 1, -1)
    return np.ascontiguousarray(bands).reshape(-1, columns, 3)
