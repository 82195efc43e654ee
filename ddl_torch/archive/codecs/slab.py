"""Slab codec. Constant planes, borders and padding are stored separately from the core values."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ddl_torch.archive.codecs import fields, predictive, rate_control
from ddl_torch.archive.codecs.fields import FieldReader, require_consistent

Upscaler = Callable[[np.ndarray, tuple[int, ...], int], np.ndarray]

_BOUNDED, _BUDGETED, _DOWNSCALED = range(3)
_MAX_VALUE_RANGE = 1 << 17
# A minimum that is this far below all other values is treated as padding, even if undeclared.
_MIN_PADDING_GAP = 64


@dataclass(frozen=True)
class ErrorBound:
    """The permitted error of a slab, in stored integer values. The default is lossless.

    Attributes:
        max_error: The maximum absolute error of any voxel.
        budgets: The maximum sum of squared errors, (planes,). It overrides `max_error`.
        scale: An in-plane downscaling factor. It overrides both bounds.
        padding: A padding value, whose voxels are stored exactly.
    """

    max_error: int = 0
    budgets: np.ndarray | None = None
    scale: float | None = None
    padding: int | None = None


def encode_slab(values: np.ndarray, error_bound: ErrorBound) -> bytes:
    """Encode a slab.

    Args:
        values: Integer values with a range below 2**17, (planes, rows, columns).
        error_bound: The permitted error, which also selects the codec.

    Returns:
        The encoded slab, which does not record its shape.
    """
    is_varying = values.min(axis=(1, 2)) < values.max(axis=(1, 2))
    data = fields.encode_integers(is_varying) + fields.encode_integers(values[~is_varying, 0, 0])
    if not is_varying.any():
        return data
    values = values[is_varying]
    has_declared_padding = error_bound.padding is not None and bool(
        (values == error_bound.padding).any()
    )
    fill_value = int(error_bound.padding or 0) if has_declared_padding else int(values.min())
    rows, columns = (
        np.flatnonzero((values != fill_value).any(axis=axes)) for axes in ((0, 2), (0, 1))
    )
    values = values[:, rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1].astype(np.int32)

    mask = values == fill_value
    foreground = values[~mask]
    low, high = int(foreground.min()), int(foreground.max())
    if not has_declared_padding and low - fill_value < _MIN_PADDING_GAP:
        low, mask = fill_value, np.zeros_like(mask)
    elif not low <= fill_value <= high:
        values[mask] = low
    values -= low
    data += fields.encode_scalars(
        rows[0], columns[0], *values.shape[1:], fill_value, low, high - low
    )
    return data + _encode_mask(mask) + _encode_core(values, high - low, error_bound, is_varying)


def decode_slab(data: bytes, shape: tuple[int, ...], upscale: Upscaler | None = None) -> np.ndarray:
    """Decode a slab.

    Args:
        data: The output of `encode_slab`.
        shape: (planes, rows, columns).
        upscale: The function from `build_upscaler`, which only downscaled slabs need.

    Returns:
        int32 values of that shape.

    Raises:
        CorruptArchiveError: If `data` is malformed or fails its checksum.
    """
    reader = FieldReader(data)
    is_varying = reader.read_integers(shape[0]).astype(bool)
    values = np.empty(shape, np.int32)
    values[~is_varying] = reader.read_integers(int((~is_varying).sum()), 1, 1)
    if not is_varying.any():
        return values
    y, x, rows, columns, fill_value, low, max_value = reader.read_scalars(7)
    require_consistent(0 <= y < y + rows <= shape[1] and 0 <= x < x + columns <= shape[2])
    require_consistent(0 <= max_value < _MAX_VALUE_RANGE)
    mask = _decode_mask(reader, (int(is_varying.sum()), rows, columns))
    core = _decode_core(reader, mask.shape, max_value, upscale) + low
    core[mask] = fill_value
    values[is_varying] = fill_value
    values[is_varying, y : y + rows, x : x + columns] = core
    return values


def _encode_core(
    values: np.ndarray, max_value: int, error_bound: ErrorBound, is_varying: np.ndarray
) -> bytes:
    if error_bound.scale:
        from ddl_torch.archive.codecs.downscaling import downscale_planes  # imports torch

        downscaled = downscale_planes(values, error_bound.scale)
        return fields.encode_scalars(_DOWNSCALED, *downscaled.shape[1:]) + fields.encode_bytes(
            encode_slab(downscaled, ErrorBound())
        )
    if error_bound.budgets is not None:
        data, restored = rate_control.encode_planes(
            values, max_value, error_bound.budgets[is_varying]
        )
        return fields.encode_scalars(_BUDGETED, _compute_checksum(restored)) + data
    encoding = predictive.encode_bounded(values, max_value, error_bound.max_error)
    return (
        fields.encode_scalars(_BOUNDED, _compute_checksum(encoding.restored)) + encoding.to_bytes()
    )


def _decode_core(
    reader: FieldReader, shape: tuple[int, ...], max_value: int, upscale: Upscaler | None
) -> np.ndarray:
    (codec_id,) = reader.read_scalars(1)
    if codec_id == _DOWNSCALED and upscale:
        rows, columns = reader.read_scalars(2)
        require_consistent(shape[1] / 8 <= rows <= shape[1] and shape[2] / 8 <= columns <= shape[2])
        return upscale(
            decode_slab(reader.read_bytes(), (shape[0], rows, columns)), shape[1:], max_value
        )
    require_consistent(codec_id in (_BOUNDED, _BUDGETED))
    (checksum,) = reader.read_scalars(1)
    decode_planes = predictive.decode_planes if codec_id == _BOUNDED else rate_control.decode_planes
    values = decode_planes(reader, shape, max_value)
    require_consistent(_compute_checksum(values) == checksum)
    return values


def _compute_checksum(values: np.ndarray) -> int:
    """Compute a 31-bit CRC of decoded values, to detect a change in a codec library's output."""
    return zlib.crc32(np.ascontiguousarray(values, "<i4").data) >> 1


def _encode_mask(mask: np.ndarray) -> bytes:
    """Run-length encode the XOR of each plane of `mask` with the previous plane."""
    changes = np.diff(mask, axis=0, prepend=False).ravel()
    edges = np.flatnonzero(np.diff(changes, prepend=False))
    return fields.encode_scalars(len(edges)) + fields.encode_integers(np.diff(edges, prepend=0))


def _decode_mask(reader: FieldReader, shape: tuple[int, ...]) -> np.ndarray:
    mask = np.zeros(shape, bool)
    (edge_count,) = reader.read_scalars(1)
    require_consistent(0 <= edge_count <= mask.size)
    if not edge_count:
        return mask
    edges = reader.read_integers(edge_count).cumsum(dtype=np.int64)
    require_consistent(edges.min() >= 0 and edges.max() < mask.size)
    mask.ravel()[edges] = True
    mask = np.logical_xor.accumulate(mask.ravel()).reshape(shape)
    for plane_index in range(1, len(mask)):
        mask[plane_index] ^= mask[plane_index - 1]
    return mask
