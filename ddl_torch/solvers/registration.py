"""Smooth deformable registration of images that show the same contrast."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.optim.adam import adam

# Coarse to fine: the images' downsampling factor, and the number of knots per axis of the field.
_PYRAMID_LEVELS = (8, 3), (4, 5), (2, 9), (1, 17)
_ADAM_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-6, "weight_decay": 0}
_ADAM_OPTIONS |= {"amsgrad": False, "maximize": False}


def warp_images(images: Tensor, displacements: Tensor) -> Tensor:
    """Resample images at each pixel's position plus its displacement.

    Args:
        images: Images, (batch, channels, H, W).
        displacements: Along x and y in units of half the image size, (batch, 2, knots, knots). They
            are interpolated bilinearly over the image.

    Returns:
        The warped images, (batch, channels, H, W).
    """
    field = functional.interpolate(
        displacements, images.shape[2:], mode="bilinear", align_corners=True
    )
    identity = torch.eye(2, 3).to(images)[None]
    grid = functional.affine_grid(identity, [1, 1, *images.shape[2:]], align_corners=False)
    return functional.grid_sample(
        images, grid + field.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
    )


@torch.inference_mode(False)
@torch.enable_grad()
def register_images(moving: Tensor, fixed: Tensor, *, stiffness: float, steps: int = 25) -> Tensor:
    """Minimise mean (warp_images(moving, u) - fixed)² + stiffness · mean |∇u|² for each item.

    Args:
        moving: The images to deform, (batch, channels, H, W).
        fixed: The target images, in the same shape.
        stiffness: The weight of the smoothness penalty.
        steps: The number of Adam steps at each pyramid level.

    Returns:
        The displacements u for `warp_images`, (batch, 2, 17, 17).
    """
    displacements = fixed.new_zeros(len(fixed), 2, 1, 1)
    for downsampling, knot_count in _PYRAMID_LEVELS:
        size = max(2, fixed.shape[2] // downsampling), max(2, fixed.shape[3] // downsampling)
        source, target = (functional.adaptive_avg_pool2d(x.clone(), size) for x in (moving, fixed))
        displacements = functional.interpolate(
            displacements, knot_count, mode="bilinear", align_corners=True
        )
        # Adam scales steps per knot, so items are independent. The first step is 0.3 pixels.
        moments: Any = (
            [torch.zeros_like(displacements)],
            [torch.zeros_like(displacements)],
            [],
            [torch.zeros(())],
        )
        displacements.requires_grad_()
        for step in range(steps):
            strain = sum(displacements.diff(dim=axis).square().mean((1, 2, 3)) for axis in (2, 3))
            squared_error = (warp_images(source, displacements) - target).square().mean((1, 2, 3))
            loss = (squared_error + stiffness * (knot_count - 1) ** 2 / 4 * strain).sum()
            learning_rate = 0.6 / max(size) * (1 - 0.95 * step / steps)
            # Use functional Adam: the class imports torch's compiler, which takes a second.
            adam(
                [displacements.detach()],
                [*torch.autograd.grad(loss, displacements)],
                *moments,
                lr=learning_rate,
                **_ADAM_OPTIONS,
            )
        displacements = displacements.detach()
    return displacements
