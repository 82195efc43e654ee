"""Segmentation of the body in a clean image."""

import torch
from scipy import ndimage
from torch import Tensor


def compute_body_mask(plane: Tensor, family: str) -> Tensor:
    """Segment the body, including its cavities and excluding a thin patient couch.

    Args:
        plane: Magnitude image, (H, W), from 0 to about 1.
        family: The task family. `ct` uses a threshold of 0.25, and all others 0.1.

    Returns:
        Boolean mask, (H, W). It is all true if no body is found.
    """
    foreground = plane.cpu().numpy() > (0.25 if family == "ct" else 0.1)
    opened = ndimage.grey_opening(foreground, max(plane.shape) // 64 | 1)
    mask = torch.from_numpy(ndimage.binary_fill_holes(opened))
    return (mask | ~mask.any()).to(plane.device)
