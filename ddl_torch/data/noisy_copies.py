"""Find scans that show the same image as another scan, with more noise."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ddl_torch.data.slice_store import Slice

_THUMBNAIL_SIZE, _MAX_CROP_SIZE, _ROW_CHUNK_SIZE = 12, 192, 1024
_MIN_CORRELATION = 0.997
_MIN_NOISE_RATIO = 1.3  # half the dose raises the noise by a factor of 1.41
_MIN_NOISE = 1e-3  # as a fraction of the intensity range


def find_noisy_copies(slices: Sequence[Slice]) -> list[int]:
    """Return the indices of the `slices` that repeat another one's anatomy with more noise.

    Args:
        slices: One slice of each scan. Those of equal shape and index are compared.
    """
    groups = defaultdict(list)
    for index, slice_record in enumerate(slices):
        groups[slice_record.shape, slice_record.index].append(index)
    copies: list[int] = []
    for indices in (group for group in groups.values() if len(group) > 1):
        features = (_compute_features(slices[index]) for index in indices)
        thumbnails, noise = map(np.array, zip(*features, strict=True))
        for start in range(0, len(indices), _ROW_CHUNK_SIZE):
            rows = slice(start, start + _ROW_CHUNK_SIZE)
            is_similar = thumbnails[rows] @ thumbnails.T > _MIN_CORRELATION
            is_noisier = noise[rows, None] > np.maximum(_MIN_NOISE_RATIO * noise, _MIN_NOISE)
            copies += np.compress((is_similar & is_noisier).any(1), indices[rows]).tolist()
    return sorted(copies)


def _compute_features(slice_record: Slice) -> tuple[np.ndarray, float]:
    """Return the centre's block means at zero mean and unit norm, and its noise level."""
    image = slice_record.load_pixels().reshape(-1, *slice_record.shape[-2:])[0]
    sizes = [min(n, _MAX_CROP_SIZE) // _THUMBNAIL_SIZE * _THUMBNAIL_SIZE for n in image.shape]
    top, left = ((length - size) // 2 for length, size in zip(image.shape, sizes, strict=True))
    crop = np.array(image[top : top + sizes[0], left : left + sizes[1]])
    blocks = crop.reshape(_THUMBNAIL_SIZE, sizes[0] // _THUMBNAIL_SIZE, _THUMBNAIL_SIZE, -1)
    thumbnail = blocks.mean((1, 3)).ravel() - crop.mean()
    # Air is clipped or masked, and so shows no noise.
    detail = np.abs(np.diff(np.diff(crop, axis=0), axis=1))[crop[1:, 1:] >= crop.mean() / 2]
    noise = float(np.median(detail)) if detail.size else 0.0
    return thumbnail / max(float(np.linalg.norm(thumbnail)), 1e-12), noise
