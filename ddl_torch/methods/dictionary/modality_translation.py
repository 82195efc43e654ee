"""A CT image from an MR image, by a dictionary pair (after Lu, Zhao, Zhuang and Wang).

Guided MRI uses the same pair the other way round, to align its CT image.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method
from ddl_torch.methods.layout import compute_magnitude, get_guide
from ddl_torch.operators import resize
from ddl_torch.solvers.registration import register_images, warp_images
from ddl_torch.sparse import learn_pair, omp
from ddl_torch.tasks import Example, Measurement, Task
from ddl_torch.tasks.base import create_generator

# Air and bone are both dark in MRI, and only their multi-scale context distinguishes them.
_CONTEXT_SCALES = 1, 3, 9
_LOG_OFFSET = 0.02
_SPARSITY, _KSVD_ROUNDS, _TRAINING_PIXELS = 2, 5, 60_000
_REALIGNMENT_COUNT = 2


@dataclass(frozen=True)
class BaseCtSettings:
    """The settings of `base_ct`.

    Attributes:
        atoms: The number of atoms in each dictionary.
        stiffness: The weight of the smoothness penalty in the registration of the two modalities.
    """

    atoms: int = 256
    stiffness: float = 0.05

    def __post_init__(self) -> None:
        require_positive(self, "stiffness")
        if not _SPARSITY <= self.atoms <= _TRAINING_PIXELS:
            raise InputError(f"atoms={self.atoms} must be from {_SPARSITY} to {_TRAINING_PIXELS}.")


class BaseCt(Method):
    """CT values from the MR image alone, by a dictionary pair; it ignores the sinogram."""

    name = "base_ct"
    kind = "dictionary"
    families = ("ct",)
    Settings = BaseCtSettings
    constructor_settings = ("atoms",)
    needs_fit = guided = True
    fits_data = False

    def __init__(
        self, settings: BaseCtSettings | None = None, task: Task | None = None, **values: Any
    ) -> None:
        super().__init__(settings, task, **values)
        assert task is not None
        if not task.guided:
            raise InputError(
                f"{task.name} has no guide image; use task=ct_from_mri or mri_from_ct."
            )
        self.low = nn.Buffer(torch.zeros(self.settings.atoms, 10 * len(_CONTEXT_SCALES) + 1))
        self.high = nn.Buffer(torch.zeros(self.settings.atoms, 1))

    def reconstruct(self, measurement: Measurement) -> Tensor:
        return self.translate_guide(get_guide(measurement))

    def translate_guide(self, guide: Tensor) -> Tensor:
        """Predict the non-negative image of the other modality, in the guide's shape.

        Args:
            guide: (batch, 1, H, W), in about [0, 1].
        """
        codes = omp(_extract_context_features(guide), self.low, _SPARSITY)
        return codes.synthesise(self.high).view_as(guide).clamp(min=0)

    def align_guide(self, guide: Tensor, image: Tensor) -> Tensor:
        """Translate the guide, and register both it and its translation to an image.

        The patient's position differs between scanners, and a guide that is misregistered by a few
        pixels is useless.

        Args:
            guide: (batch, 1, H, W), in about [0, 1].
            image: The registration target, (batch, 1, H, W), real or complex.

        Returns:
            The warped guide and its warped translation, (batch, 2, H, W).
        """
        translated = self.translate_guide(guide)
        displacements = register_images(
            translated, compute_magnitude(image), stiffness=self.settings.stiffness
        )
        return warp_images(torch.cat([guide, translated], 1), displacements)

    @torch.no_grad()
    def fit(self, examples: Sequence[Example], seed: int) -> None:
        generator = create_generator(seed, "base")
        size = examples[0].target.shape[2:]  # A common size allows batched registration.
        guides = aligned = torch.cat(
            [resize(get_guide(measurement), size) for measurement, _ in examples]
        )
        targets = torch.cat([resize(compute_magnitude(target), size) for _, target in examples])
        pixels_per_image = math.ceil(_TRAINING_PIXELS / len(examples))
        for realignment in range(_REALIGNMENT_COUNT + 1):
            if realignment:  # The training pairs are misregistered too.
                pairs = zip(guides.split(8), targets.split(8), strict=True)
                aligned = torch.cat([self.align_guide(*pair)[:, :1] for pair in pairs])
            pixel_indices = torch.randint(
                targets[0].numel(), (len(targets), pixels_per_image), generator=generator
            )
            selections = zip(aligned, pixel_indices, strict=True)
            low = torch.cat(
                [_extract_context_features(guide[None])[indices] for guide, indices in selections]
            )
            high = targets.flatten(1).gather(1, pixel_indices.to(targets.device)).view(-1, 1)
            pair = learn_pair(
                low, high, len(self.low), _SPARSITY, rounds=_KSVD_ROUNDS, generator=generator
            )
            assert pair.high is not None
            self.low.copy_(pair.atoms)
            self.high.copy_(pair.high)


def _extract_context_features(guide: Tensor) -> Tensor:
    """Return (pixels, features): the log intensity of each pixel and its neighbours, per scale.

    Each 3 x 3 neighbourhood is sorted, so that features do not depend on an edge's orientation.
    """
    logarithm, features = (guide.clamp(min=0) + _LOG_OFFSET).log() + 1.5, []
    for scale in _CONTEXT_SCALES:
        padded = functional.pad(logarithm, (scale + scale // 2,) * 4, "replicate")
        neighbours = functional.unfold(functional.avg_pool2d(padded, scale, 1), 3, dilation=scale)
        features += [2 * neighbours[:, 4:5], neighbours.sort(1).values]
    # A constant makes the code depend on the brightness itself, and not only on its pattern.
    return functional.pad(torch.cat(features, 1).mT.flatten(0, 1), (0, 1), value=5.0)
