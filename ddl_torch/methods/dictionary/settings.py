"""The settings that all dictionary methods share."""

from dataclasses import dataclass
from typing import Any

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.methods.dictionary.patch_coder import CoderName
from ddl_torch.sparse import Learner


@dataclass(frozen=True)
class CodingSettings:
    """The settings of dictionary learning and sparse coding.

    Attributes:
        learner: The dictionary-learning algorithm.
        coder: The sparse-coding algorithm.
        patch: The side of a patch in pixels.
        depth: The number of slices that a block spans.
        stride: The distance between patches in pixels.
        atoms: The number of atoms.
        sparsity: The maximum number of atoms in a pursuit's code, and GPCA's subspace dimension.
        threshold: The weight of the l1 term, for the l1 coders and PADDLE.
        ista_steps: The number of iterations of ISTA, FISTA and LISTA.
        ksvd_rounds: The number of passes of the learner, whichever it is.
        training_patches: The number of patches to learn from.
        min_distance: The `direct` learner skips patches nearer than this to a selected one.
    """

    learner: Learner = "ksvd"
    coder: CoderName = "omp"
    patch: int = 6
    depth: int = 1
    stride: int = 2
    atoms: int = 256
    sparsity: int = 4
    threshold: float = 0.1
    ista_steps: int = 20
    ksvd_rounds: int = 10
    training_patches: int = 100_000
    min_distance: float = 0.1

    def __post_init__(self) -> None:
        require_positive(self, "depth", "stride", "atoms", "sparsity", "threshold", "ista_steps")
        require_positive(self, "ksvd_rounds", "training_patches", "min_distance")
        if self.patch < max(2, self.stride):
            raise InputError(f"patch={self.patch} must be at least 2 and at least the stride.")
        if self.sparsity > self.atoms:
            raise InputError(f"sparsity={self.sparsity} exceeds atoms={self.atoms}.")
        if self.atoms > self.training_patches:
            raise InputError(
                f"atoms={self.atoms} cannot come from training_patches={self.training_patches}; "
                "raise that too."
            )

    @property
    def block(self) -> tuple[int, int, int]:
        """The shape of a block of pixels, (depth, patch, patch)."""
        return self.depth, self.patch, self.patch

    def get_privacy_warnings(self) -> list[str]:
        """Return the warnings that apply to a checkpoint of atoms learned with these settings."""
        if self.learner != "direct":
            return []
        return ["its atoms are patches of the training scans; share it only as you would them."]

    def get_learner_arguments(self) -> dict[str, Any]:
        """Return keyword arguments for `learn_dictionary` and `learn_pair`."""
        return {
            "learner": self.learner,
            "weight": self.threshold,
            "min_distance": self.min_distance,
        }
