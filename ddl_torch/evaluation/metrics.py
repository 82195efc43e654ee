"""Image quality metrics for each slice, with a fixed data range of 1."""

from collections.abc import Container
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor
from torchmetrics.functional.image import (
    peak_signal_noise_ratio,
    structural_similarity_index_measure,
)

from ddl_torch.evaluation.niqe import BUILTIN_NIQE_MODEL, Niqe, NiqeModel, resolve_niqe_path
from ddl_torch.methods.checkpoint import compute_file_digest
from ddl_torch.methods.layout import compute_magnitude, flatten_to_slices
from ddl_torch.preprocessing.body_mask import compute_body_mask
from ddl_torch.tasks import Example
from ddl_torch.tasks.base import crop_middle_slices
from ddl_torch.tasks.mri.self_supervision import SelfSupervisedExample

METRICS = ("psnr", "ssim", "nrmse")
# Methods are ranked by the first of these that is available. Both are in dB; higher is better.
PRIMARY_METRICS = {"psnr": "PSNR", "held_out_db": "held-out fit"}

_SSIM_MARGIN = 5  # half of the 11 x 11 Gaussian window


@dataclass(frozen=True)
class Scoring:
    """The metric settings. Calling an instance scores images against their targets.

    Attributes:
        border: Pixels to exclude on each side.
        eight_bit: Clip and round reconstructions to 256 levels before scoring.
        niqe: A model for `NiqeModel.load`. If set, test images also get a NIQE score.
    """

    border: int = 0
    eight_bit: bool = False
    niqe: str | None = None

    def __post_init__(self) -> None:
        if self.niqe is not None:
            NiqeModel.load(self.niqe)  # so that a bad file fails now, and not after training

    def get_identity(self) -> dict[str, Any]:
        """Return the settings, with the path of any NIQE model replaced by its digest."""
        is_builtin_model = self.niqe in (None, BUILTIN_NIQE_MODEL)
        return asdict(self) | {
            "niqe": self.niqe
            if is_builtin_model
            else compute_file_digest(resolve_niqe_path(str(self.niqe)))
        }

    def compute_no_reference_metrics(self, images: Tensor) -> dict[str, float | None]:
        """Compute the mean NIQE, if `niqe` is set.

        Args:
            images: Real or complex images, (batch, 1, [slices,] H, W), from 0 to about 1.

        Returns:
            The score under the key `niqe`, which is None if all images are flat; or an empty dict.
        """
        if self.niqe is None:
            return {}
        metric = Niqe(self.niqe)
        planes = compute_magnitude(extract_scored_slices(images) if images.ndim == 5 else images)
        metric.update(_crop_border(planes, self.border))
        return {"niqe": float(metric.compute()) if metric.scored else None}

    def __call__(self, image: Tensor, target: Tensor, body_family: str = "") -> dict[str, Tensor]:
        """Compute `METRICS` on magnitudes. A volume scores the mean over its middle slices.

        Args:
            image: Reconstructions, (batch, 1, [slices,] H, W).
            target: References of the same shape, from 0 to about 1.
            body_family: The task family, to add `body_psnr` and `body_ssim` inside the body mask.

        Returns:
            Each metric by name, (batch,).
        """
        if target.ndim == 5:
            scores = self(extract_scored_slices(image), extract_scored_slices(target), body_family)
            return {name: values.view(len(target), -1).mean(1) for name, values in scores.items()}
        psnr = self.psnr(image, target)
        image, target = self._prepare_images(image, target)
        _, ssim_map = structural_similarity_index_measure(
            image, target, data_range=1.0, return_full_image=True
        )
        error_norm, target_norm = (
            torch.linalg.vector_norm(x, dim=(1, 2, 3)) for x in (image - target, target)
        )
        scores = {
            "psnr": psnr,
            # The border of the map is computed from padding.
            "ssim": _crop_border(ssim_map, _SSIM_MARGIN).mean((1, 2, 3)),
            "nrmse": error_norm / target_norm,
        }
        if body_family:
            body = torch.stack([compute_body_mask(plane, body_family) for plane in target[:, 0]])[
                :, None
            ]
            scores["body_psnr"] = (
                -10 * _compute_masked_mean(body, (image - target).square()).log10()
            )
            scores["body_ssim"] = _compute_masked_mean(
                *(_crop_border(x, _SSIM_MARGIN) for x in (body, ssim_map))
            )
        return scores

    def score_solution(
        self, solution: Tensor, example: Example, *, body: bool = False
    ) -> dict[str, Tensor]:
        """Score a solution against the target or, without a reference, the held-out samples.

        Args:
            solution: The output of `Method.solve`.
            example: The measurement and its target.
            body: Also compute PSNR and SSIM inside the body mask.

        Returns:
            Each metric by name, (batch,). Without a reference, these are the held-out `residual`,
            ||Ax - y|| / ||y||, and `held_out_db`, which is -20 log10 of it.
        """
        if not isinstance(example, SelfSupervisedExample):
            measurement, target = example
            return self(measurement.combine_channels(solution), target, measurement.family * body)
        residual = example.held_out.compute_relative_residual(solution)
        return {"held_out_db": -20 * residual.log10(), "residual": residual}

    def compute_primary_metric(self, solution: Tensor, example: Example) -> Tensor:
        """Compute PSNR or, without a reference, the held-out fit, in dB, (batch,).

        Args:
            solution: The output of `Method.solve`.
            example: The measurement and its target.
        """
        if isinstance(example, SelfSupervisedExample):
            return self.score_solution(solution, example)["held_out_db"]
        return self.psnr(example.measurement.combine_channels(solution), example.target)

    def psnr(self, image: Tensor, target: Tensor) -> Tensor:
        """Compute only the PSNR in dB, (batch,), which avoids the cost of SSIM.

        Args:
            image: Reconstructions, (batch, 1, [slices,] H, W).
            target: References of the same shape, from 0 to about 1.
        """
        if target.ndim == 5:
            slice_psnr = self.psnr(extract_scored_slices(image), extract_scored_slices(target))
            return slice_psnr.view(len(target), -1).mean(1)
        image, target = self._prepare_images(image, target)
        return peak_signal_noise_ratio(image, target, 1.0, reduction="none", dim=(1, 2, 3))

    def _prepare_images(self, image: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if image.shape != target.shape:
            raise ValueError(f"cannot score {tuple(image.shape)} against {tuple(target.shape)}")
        image, target = compute_magnitude(image).float(), compute_magnitude(target).float()
        if self.eight_bit:
            image = (255 * image).round().clamp(0, 255) / 255
        return _crop_border(image, self.border), _crop_border(target, self.border)


def select_primary_metric(scores: Container[str]) -> str:
    """Return the first key of `PRIMARY_METRICS` that is available.

    Args:
        scores: The names of the available metrics.
    """
    return next(name for name in PRIMARY_METRICS if name in scores)


def extract_scored_slices(volumes: Tensor) -> Tensor:
    """Return the middle slices of each volume as a batch, (batch * count, 1, H, W).

    Args:
        volumes: Volumes, (batch, 1, slices, H, W).
    """
    return flatten_to_slices(crop_middle_slices(volumes))


def _compute_masked_mean(mask: Tensor, values: Tensor) -> Tensor:
    return (values * mask).sum((1, 2, 3)) / mask.sum((1, 2, 3)).clamp(min=1)


def _crop_border(images: Tensor, border: int) -> Tensor:
    return images[..., border : images.shape[2] - border, border : images.shape[3] - border]
