"""NIQE: how far an image's statistics lie from those of pristine images. Lower is better."""

import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from scipy.io import loadmat
from scipy.io.matlab import MatReadError
from torch import Tensor
from torchmetrics import Metric

from ddl_torch.errors import InputError
from ddl_torch.evaluation.niqe_features import BLOCK_SIZE, FEATURE_COUNT, extract_block_features
from ddl_torch.io import write_atomically

BUILTIN_NIQE_MODEL = "ct"

_ARRAY_KEYS = "mu_prisparam", "cov_prisparam"  # as in LIVE's file
_MIN_RELATIVE_SHARPNESS = 0.75


def resolve_niqe_path(model: str | PathLike[str]) -> Path:
    """Return the file of a NIQE model.

    Args:
        model: `ct` for the built-in model, or a path.
    """
    return (
        Path(__file__).with_name("niqe_ct.npz")
        if model == BUILTIN_NIQE_MODEL
        else Path(model).expanduser()
    )


@dataclass(frozen=True)
class NiqeModel:
    """A Gaussian model of the features of pristine blocks.

    Scores under different models are not comparable.

    Attributes:
        mean: The feature mean, (36,).
        covariance: The feature covariance, (36, 36).
    """

    mean: Tensor
    covariance: Tensor

    @classmethod
    def fit(cls, images: Iterable[Tensor]) -> Self:
        """Fit a model to the sharpest blocks of each image.

        Args:
            images: Pristine images, each (H, W), from 0 to 1.

        Raises:
            InputError: There are no more sharp blocks than features.
        """
        sharp_features = [
            features[sharpness > _MIN_RELATIVE_SHARPNESS * sharpness.max()]
            for features, sharpness in map(extract_block_features, images)
            if len(features)
        ]
        if (block_count := sum(map(len, sharp_features))) <= FEATURE_COUNT:
            raise InputError(
                f"a NIQE model needs over {FEATURE_COUNT} sharp blocks of {BLOCK_SIZE} x "
                f"{BLOCK_SIZE} pixels, and "
                f"these images have {block_count}; give more."
            )
        features = torch.cat(sharp_features)
        return cls(features.mean(0), features.T.cov())

    @classmethod
    def load(cls, model: str | PathLike[str] = BUILTIN_NIQE_MODEL) -> Self:
        """Load a model, without executing any content of the file.

        Args:
            model: `ct` for the built-in model, or the path of a .npz or .mat file.

        Raises:
            InputError: The file is missing or is not a NIQE model.
        """
        path = resolve_niqe_path(model)
        if not path.is_file():
            raise InputError(f"{path}: no such NIQE model; give a file, or {BUILTIN_NIQE_MODEL}.")
        try:
            with path.open("rb") as stream:
                is_matlab = path.suffix.lower() == ".mat"
                arrays = loadmat(stream) if is_matlab else np.load(stream, allow_pickle=False)
                mean, covariance = (torch.tensor(arrays[key].astype(float)) for key in _ARRAY_KEYS)
            if not (mean.isfinite().all() and covariance.isfinite().all()):
                raise ValueError
            return cls(
                mean.reshape(FEATURE_COUNT), covariance.reshape(FEATURE_COUNT, FEATURE_COUNT)
            )
        except (
            *(ValueError, LookupError, TypeError, RuntimeError, OSError, EOFError),
            *(MatReadError, zipfile.BadZipFile),
        ):
            raise InputError(
                f"{path}: not a NIQE model, which is a .npz or .mat file with {FEATURE_COUNT} "
                "numbers "
                f"in {_ARRAY_KEYS[0]} and {FEATURE_COUNT} x {FEATURE_COUNT} in {_ARRAY_KEYS[1]}."
            ) from None

    def save(self, path: Path) -> None:
        """Write the model atomically.

        Args:
            path: The .npz file to write.
        """
        arrays: Any = dict(
            zip(_ARRAY_KEYS, (self.mean.numpy(), self.covariance.numpy()), strict=True)
        )
        with write_atomically(path) as temporary, temporary.open("wb") as stream:
            np.savez(stream, **arrays)

    def score(self, image: Tensor) -> float | None:
        """Compute the NIQE of one image.

        Args:
            image: Finite image, (H, W), from 0 to 1.

        Returns:
            The score, or None if the image is flat or smaller than a block.
        """
        if not image.isfinite().all():
            raise ValueError("NIQE needs a finite image")
        features = extract_block_features(image).features
        if not len(features):
            return None
        image_covariance = features.T.cov() if len(features) > 1 else 0
        mean_difference = self.mean - features.mean(0)
        precision = torch.linalg.pinv((self.covariance + image_covariance) / 2, hermitian=True)
        return float((mean_difference @ precision @ mean_difference).clamp(min=0).sqrt())


class Niqe(Metric):
    """The mean NIQE, as a torchmetrics metric.

    Args:
        model: `ct` for the built-in model, or the path of a .npz or .mat file.
        data_range: The nominal maximum of the images.
        **options: Passed to `torchmetrics.Metric`.

    Attributes:
        total: The sum of the scores.
        scored: The number of images that had a usable block.
    """

    is_differentiable = False
    higher_is_better = False
    full_state_update = False

    total: Tensor
    scored: Tensor

    def __init__(
        self,
        model: str | PathLike[str] = BUILTIN_NIQE_MODEL,
        data_range: float = 1.0,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.model, self.data_range = NiqeModel.load(model), data_range
        self.add_state("total", torch.tensor(0.0), "sum")
        self.add_state("scored", torch.tensor(0), "sum")

    def update(self, images: Tensor) -> None:
        """Accumulate the scores of a batch.

        Args:
            images: Images, (batch, 1, H, W), from 0 to `data_range`.
        """
        if images.ndim != 4 or images.shape[1] != 1:
            raise ValueError(f"expected images of (batch, 1, H, W), got {tuple(images.shape)}")
        for image in images[:, 0]:
            if (score := self.model.score(image / self.data_range)) is not None:
                self.total += score
                self.scored += 1

    def compute(self) -> Tensor:
        """Return the mean score, or 0 if no image has been scored."""
        return self.total / self.scored.clamp(min=1)
