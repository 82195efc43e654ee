"""Synthetic low-contrast lesions, which test whether a method preserves unseen structures."""

from dataclasses import replace

import torch
from scipy import ndimage

from ddl_torch.data.batches import Batch
from ddl_torch.errors import InputError
from ddl_torch.preprocessing.body_mask import compute_body_mask
from ddl_torch.tasks.base import create_generator, draw_index

_RADIUS_FRACTION = 0.01  # of the image's longer side


def insert_lesion(batch: Batch, contrast: float) -> Batch:
    """Add a small disc at a random position inside the body of each image.

    The guide is unchanged. In a volume the lesion is a cylinder through all slices.

    Args:
        batch: Clean real-valued images. It is not modified.
        contrast: The lesion's amplitude, as a fraction of the intensity range.

    Returns:
        The batch with lesions.

    Raises:
        InputError: `batch` holds raw k-space.
    """
    if batch.images.is_complex():
        raise InputError("a lesion can be inserted into images, but not into raw k-space.")
    images = batch.images.clone()
    for image, seed in zip(images[:, 0], batch.seeds, strict=True):
        plane = image[len(image) // 2] if image.ndim == 3 else image
        radius = _RADIUS_FRACTION * max(plane.shape)
        depth = ndimage.distance_transform_edt(compute_body_mask(plane, batch.task.family).numpy())
        candidate_centres = torch.from_numpy(depth >= min(3 * radius, depth.max())).nonzero()
        row, column = candidate_centres[
            draw_index(len(candidate_centres), create_generator(*seed, "lesion"))
        ]
        rows, columns = (torch.arange(length, dtype=plane.dtype) for length in plane.shape)
        distance = torch.hypot(rows[:, None] - row, columns - column)
        image += contrast * (radius + 0.5 - distance).clamp(0, 1)
    return replace(batch, images=images)
