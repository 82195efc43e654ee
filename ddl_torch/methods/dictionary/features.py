"""The linear patch features that a dictionary pair codes."""

import math
from typing import Literal

import torch
from torch import Tensor

from ddl_torch.operators import Gradient

Features = Literal["detail", "values", "gradients"]


def build_feature_matrix(kind: Features, patches: Tensor, block: tuple[int, ...]) -> Tensor:
    """Build the (n, n) matrix that maps patches to their features.

    Args:
        kind: `detail` removes each plane's mean and partly whitens; `values` does the same but
            keeps the means; `gradients` takes the mean-free values and their finite differences.
        patches: Training patches of one or more planes, (N, n).
        block: The shape of one plane of a patch.
    """
    pixel_count = math.prod(block)
    plane_count, eye = patches.shape[1] // pixel_count, torch.eye(pixel_count).to(patches)
    centring = torch.block_diag(*[eye if kind == "values" else eye - 1 / pixel_count] * plane_count)
    if kind == "gradients":
        # The square root of the Gram matrix gives the same inner products with only n features.
        gram = eye + Gradient((1, *block)).normal(eye.view(pixel_count, 1, *block)).flatten(1)
        eigenvalues, eigenvectors = torch.linalg.eigh(gram)
        return centring @ torch.block_diag(
            *[(eigenvectors * eigenvalues.sqrt()) @ eigenvectors.T] * plane_count
        )
    return centring @ _compute_partial_whitening((patches @ centring).double()).to(patches)


def _compute_partial_whitening(patches: Tensor) -> Tensor:
    """Compute the matrix that halves the spread of the patches' spectrum in decibels.

    Like the derivative features of classical dual dictionaries, this keeps low frequencies from
    dominating the atoms, but it adapts to any modality.
    """
    eigenvalues, eigenvectors = torch.linalg.eigh(patches.T @ patches)
    relative_eigenvalues = (
        eigenvalues / eigenvalues[-1] if eigenvalues[-1] > 0 else torch.ones_like(eigenvalues)
    )
    gains = relative_eigenvalues.clamp(min=1e-4) ** -0.25
    return (eigenvectors * gains / gains.median()) @ eigenvectors.T
