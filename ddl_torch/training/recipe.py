"""How a method is trained by gradients: loss, optimiser and schedule."""

import math
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torchmetrics.functional.image import structural_similarity_index_measure

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.methods.layout import compute_magnitude, flatten_to_slices
from ddl_torch.training.muon import Muon

_WARM_UP_FRACTION = 0.03
_FINE_TUNING_RATE_FACTOR = 0.1
_LOG_RATE_FACTOR = 4  # thresholds and weights, learned as logarithms, may need to move tenfold
_LOSS_FLOOR = 1e-5  # Caps the PSNR at about 50 dB, or flat crops would dominate the gradient.


@dataclass(frozen=True)
class Recipe:
    """The loss, optimiser and schedule of gradient-based training.

    Attributes:
        steps: The number of optimiser steps.
        batch_size: Items in each batch.
        loss: The image loss. `log_mse` maximises the mean PSNR.
        optimiser: The optimiser. `adam` is AdamW.
        learning_rate: The peak learning rate.
        weight_decay: The weight decay of matrices and convolution kernels.
        schedule: The decay of the rate. `step` divides it by 10 after each stage.
        stages: The number of equal stages of the `step` schedule.
        gradient_clip: The maximum gradient norm, or None for no clipping.
        pretraining: How an unrolled method is pre-trained: the prior alone on white noise
            (`denoising`), or a single iteration, as in MoDL.
        pretraining_share: The fraction of `steps` that is spent on pre-training.
        self_supervised: For MRI, learn to predict held-out samples from the others, with a
            k-space loss and no denoising steps. Undersampled files always do.
        held_out_share: The fraction of samples that self-supervision holds out.
    """

    steps: int = 1000
    batch_size: int = 1
    loss: Literal["log_mse", "mse", "l1", "ssim"] = "log_mse"
    optimiser: Literal["muon", "adam", "sgd"] = "muon"
    learning_rate: float = 0.01
    weight_decay: float = 0.0
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    stages: int = 4
    gradient_clip: float | None = 1.0
    pretraining: Literal["denoising", "single_round"] = "denoising"
    pretraining_share: float = 0.0
    self_supervised: bool = False
    held_out_share: float = 0.2

    def __post_init__(self) -> None:
        require_positive(self, "steps", "batch_size", "learning_rate", "stages", "gradient_clip")
        if not 0 <= self.pretraining_share <= 1:
            raise InputError(f"pretraining_share={self.pretraining_share} must be from 0 to 1.")
        if not 0 < self.held_out_share < 1:
            raise InputError(f"held_out_share={self.held_out_share} must be between 0 and 1.")

    def count_pretraining_steps(self, total_steps: int) -> int:
        """Return the number of pre-training steps.

        Args:
            total_steps: The length of the run, including pre-training.
        """
        return int(self.pretraining_share * total_steps)

    def compute_image_loss(self, image: Tensor, target: Tensor) -> Tensor:
        """Compute the scalar loss that `loss` selects.

        Args:
            image: Real or complex reconstructions, (batch, 1, [slices,] H, W).
            target: References of the same shape, from 0 to about 1.
        """
        if self.loss == "ssim":
            image, target = (flatten_to_slices(compute_magnitude(x)) for x in (image, target))
            return 1 - cast(
                Tensor, structural_similarity_index_measure(image, target, data_range=1.0)
            )
        error = image - target
        if self.loss == "l1":
            return error.abs().mean()
        mse = (error * error.conj()).real.flatten(1).mean(1)
        return mse.mean() if self.loss == "mse" else (mse + _LOSS_FLOOR).log().mean()

    def build_optimiser(self, module: nn.Module) -> torch.optim.Optimizer:
        """Build the optimiser, with groups of matrices, vectors and logarithms.

        Args:
            module: The module to train. Parameters with `log_` in their name get 4 times the rate.
        """
        matrices: list[Tensor] = []
        vectors: list[Tensor] = []
        logarithms: list[Tensor] = []
        for name, parameter in module.named_parameters():
            if parameter.requires_grad:
                group = (
                    logarithms if "log_" in name else matrices if parameter.ndim > 1 else vectors
                )
                group.append(parameter)
        rate = self.learning_rate
        groups: list[dict[str, Any]] = [
            {"params": matrices, "lr": rate, "weight_decay": self.weight_decay},
            {"params": vectors, "lr": rate, "weight_decay": 0.0},
            {"params": logarithms, "lr": _LOG_RATE_FACTOR * rate, "weight_decay": 0.0},
        ]
        if self.optimiser == "sgd":
            return torch.optim.SGD(groups, momentum=0.9)
        return torch.optim.AdamW(groups) if self.optimiser == "adam" else Muon(groups)

    def compute_rate_factor(self, step: int, total_steps: int) -> float:
        """Return the multiplier of the learning rate at a step.

        The schedule runs once over any pre-training, and again over the remaining steps. After
        `denoising`, the second run is 10 times lower.

        Args:
            step: The global step, from 0.
            total_steps: The length of the run, including pre-training.
        """
        pretraining_step_count = self.count_pretraining_steps(total_steps)
        if step < pretraining_step_count:
            return self._compute_decay(step, pretraining_step_count)
        is_fine_tuning = pretraining_step_count and self.pretraining == "denoising"
        return self._compute_decay(
            step - pretraining_step_count, max(1, total_steps - pretraining_step_count)
        ) * (_FINE_TUNING_RATE_FACTOR if is_fine_tuning else 1)

    def _compute_decay(self, step: int, total_steps: int) -> float:
        if self.schedule == "constant":
            return 1.0
        if self.schedule == "step":
            return 0.1 ** (self.stages * step // total_steps)
        warm_up = min(1.0, (step + 1) / (_WARM_UP_FRACTION * total_steps))
        return warm_up * (1 + math.cos(math.pi * step / total_steps)) / 2
