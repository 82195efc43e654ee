"""Coupled dictionaries, with any learner and any coder."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ddl_torch._utils.settings import require_positive
from ddl_torch.errors import InputError
from ddl_torch.methods.dictionary.features import Features
from ddl_torch.methods.dictionary.modality_translation import BaseCt
from ddl_torch.methods.dictionary.pair import DictionaryPair
from ddl_torch.methods.dictionary.patch_coder import L1_CODERS, PatchCoder, build_coder_network
from ddl_torch.methods.dictionary.settings import CodingSettings
from ddl_torch.methods.layout import (
    complex_to_channels,
    expand_sigma_to_slices,
    flatten_to_slices,
    reduce_sigma_to_volumes,
    stack_to_volumes,
)
from ddl_torch.methods.unrolled import Unrolled, UnrolledSettings
from ddl_torch.methods.unrolled.denoising_samples import sample_noisy_crops
from ddl_torch.methods.unrolled.loop import State
from ddl_torch.sparse import Coupling
from ddl_torch.tasks import Example, Task
from ddl_torch.tasks.base import create_generator, crop_middle_slices

# The regression holds a Gram matrix of this side length, in double precision.
_MAX_REGRESSION_ATOMS = 8192

# Degraded planes, the corresponding clean planes, and the sigmas of their errors.
TrainingPair = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class DictionarySettings(CodingSettings, UnrolledSettings):
    """The settings of `dual_dictionary`, beyond those of the coder and the loop.

    Attributes:
        shared_pair: Whether one pair, fitted to remove white noise, serves every iteration.
            Otherwise each has a separate pair, fitted to the errors that the earlier ones leave.
        coupling: `regression` learns the low dictionary and solves for the high one; `stacked`
            learns both jointly.
        features: The patch features that are coded; see `build_feature_matrix`.
        artefact_atoms: The number of atoms learned from errors; the rest come from clean patches.
        by_level: Whether patches are normalised by sigma alone, and not by their contrast.
        bound: With `by_level`, the RMS residual at which a pursuit stops, as a multiple of sigma.
        misregistration: For ablations, the shift of the clean training images in pixels.
        shuffled_share: For ablations, the fraction of training patches whose targets are permuted.
    """

    shared_pair: bool = False
    coupling: Coupling = "regression"
    features: Features = "detail"
    artefact_atoms: int = 0
    by_level: bool = False
    bound: float | None = None
    misregistration: float = 0.0
    shuffled_share: float = 0.0

    def __post_init__(self) -> None:
        UnrolledSettings.__post_init__(self)
        CodingSettings.__post_init__(self)
        require_positive(self, "bound")
        if self.misregistration < 0 or not 0 <= self.shuffled_share <= 1:
            raise InputError(
                f"misregistration={self.misregistration} must not be negative, and "
                f"shuffled_share={self.shuffled_share} must be in [0, 1]."
            )
        if self.bound is not None and not self.by_level:
            raise InputError(f"bound={self.bound} needs by_level=true.")
        if self.artefact_atoms and not (
            self.coupling == "regression"
            and self.sparsity <= self.artefact_atoms <= self.atoms - self.sparsity
        ):
            raise InputError(
                f"artefact_atoms={self.artefact_atoms} needs coupling=regression, and at least "
                "`sparsity` atoms of each kind."
            )
        if (self.depth > 1 or self.guided) and (self.shared_pair or self.coder == "linear"):
            raise InputError(
                "depth > 1 or guided=true cannot be combined with shared_pair=true or coder=linear."
            )
        if self.coupling == "regression" and self.atoms > _MAX_REGRESSION_ATOMS:
            raise InputError(
                f"coupling=regression takes up to {_MAX_REGRESSION_ATOMS} atoms; "
                f"for atoms={self.atoms} use coupling=stacked."
            )


class DualDictionary(Unrolled):
    """Coupled dictionaries; by default K-SVD pairs with OMP."""

    name = "dual_dictionary"
    kind = "dictionary"
    Settings = DictionarySettings
    GuideTranslator = BaseCt
    constructor_settings: ClassVar[tuple[str, ...]] = (
        *Unrolled.constructor_settings,
        *("patch", "depth", "stride", "atoms", "coder", "shared_pair", "by_level"),
    )
    needs_fit = True

    def __init__(
        self, settings: DictionarySettings | None = None, task: Task | None = None, **values: Any
    ) -> None:
        super().__init__(settings, task, **values)
        settings = self.settings
        assert task is not None
        self.depth = settings.depth
        block = settings.block[self.depth == 1 :]
        pair_arguments = task.channels, block, settings.stride, settings.atoms, self.guide_channels
        pair_count = 1 if settings.shared_pair else settings.rounds
        pairs = [
            DictionaryPair(*pair_arguments, by_level=settings.by_level) for _ in range(pair_count)
        ]
        self.pairs: Any = nn.ModuleList(pairs).requires_grad_(False)
        networks = (
            build_coder_network(settings.coder, pair.low, settings.ista_steps) for pair in pairs
        )
        self.networks = nn.ModuleList(filter(None, networks))

    def build_coder(self, index: int) -> PatchCoder:
        """Build the coder that a pair is fitted for.

        Args:
            index: The pair's index in `pairs`.
        """
        settings = self.settings
        coder_arguments = settings.sparsity, settings.threshold, settings.ista_steps
        network = self.networks[index] if self.networks else None
        tolerance = settings.bound and settings.bound * self.pairs[index].noise_norm
        return PatchCoder(settings.coder, *coder_arguments, tolerance, network)

    def apply_pair(self, planes: Tensor, sigma: Tensor, index: int) -> Tensor:
        """Denoise planes with one pair. Subclasses apply the same pairs with other coders.

        Args:
            planes: (batch, planes, [slices,] H, W), with any guide last, as for `prior`.
            sigma: The standard deviation of the error in `planes`, (batch, 1, 1, 1).
            index: The pair's index in `pairs`.
        """
        return self.pairs[index](planes, sigma, self.build_coder(index))

    def prior(self, planes: Tensor, sigma: Tensor, iteration: int) -> Tensor:
        return self.apply_pair(planes, sigma, iteration % len(self.pairs))

    @torch.no_grad()
    def fit(self, examples: Sequence[Example], seed: int) -> None:
        generator = create_generator(seed, "dictionary")
        if self.settings.shared_pair:
            training_pairs = [sample_noisy_crops(target, generator) for _, target in examples]
            self.fit_pair(self.pairs[0], self.build_coder(0), training_pairs, generator)
            return
        super().fit(examples, seed)
        # Every coder starts from the same pairs, so that comparisons isolate the coder.
        loop = self.build_loop(partial(DualDictionary.apply_pair, self), examples[0].measurement)
        initialisations = [loop.initialiser(measurement) for measurement, _ in examples]
        states = [State(initialisation.image) for initialisation in initialisations]
        examples = [
            Example(s.measurement, e.target) for s, e in zip(initialisations, examples, strict=True)
        ]
        for iteration in range(self.settings.rounds):
            if iteration:
                states = [
                    loop.run_iteration(measurement, state, iteration - 1)
                    for state, (measurement, _) in zip(states, examples, strict=True)
                ]
            training_pairs = [
                self._build_training_pair(state, example, iteration)
                for state, example in zip(states, examples, strict=True)
            ]
            self.fit_pair(
                self.pairs[iteration], self.build_coder(iteration), training_pairs, generator
            )

    def search_space(self) -> dict[str, list[Any]]:
        return (
            self.build_local_search_space("threshold")
            if self.settings.coder in L1_CODERS
            else self.build_local_search_space()
        )

    def build_local_search_space(self, *names: str) -> dict[str, list[Any]]:
        """Build a search space of 0.5, 1 and 2 times the current value of each setting.

        Args:
            *names: The settings to search. `prior_weight` is added if there is a CG data step.
        """
        if self.settings.cg_steps and self.settings.data_step == "cg":
            names += ("prior_weight",)
        return {name: [getattr(self.settings, name) * x for x in (0.5, 1, 2)] for name in names}

    def render_atoms(self) -> Tensor:
        return self.pairs[0].render_atoms()

    def get_privacy_warnings(self) -> list[str]:
        return self.settings.get_privacy_warnings()

    def _build_training_pair(self, state: State, example: Example, iteration: int) -> TrainingPair:
        measurement, clean = example.measurement, complex_to_channels(example.target)
        image = measurement.combine_channels(state.image + state.dual)
        planes = self.build_prior(self.prior).build_input(measurement, image)
        sigma = self.compute_schedule(measurement, iteration)[0] * measurement.effective_sigma
        if clean.ndim == 5:
            planes, clean = crop_middle_slices(planes), crop_middle_slices(clean)
        if self.depth > 1:
            return (
                stack_to_volumes(planes),
                stack_to_volumes(clean),
                reduce_sigma_to_volumes(sigma, planes),
            )
        return (
            flatten_to_slices(planes),
            flatten_to_slices(clean),
            expand_sigma_to_slices(sigma, clean),
        )

    def fit_pair(
        self,
        pair: DictionaryPair,
        coder: PatchCoder,
        training_pairs: list[TrainingPair],
        generator: torch.Generator,
    ) -> None:
        """Sample `settings.training_patches` patches, and fit a pair and its coder in place.

        Args:
            pair: The dictionaries to fit.
            coder: The coder that they are fitted for.
            training_pairs: The degraded planes, clean planes and sigmas of each training batch.
            generator: A CPU generator.
        """
        settings = self.settings
        patches_per_image = math.ceil(settings.training_patches / len(training_pairs))
        samples = [
            pair.sample_patches(
                planes,
                _shift_columns(clean, settings.misregistration),
                sigma,
                patches_per_image,
                generator,
            )
            for planes, clean, sigma in training_pairs
        ]
        patches, errors, sigmas = map(torch.cat, zip(*samples, strict=True))
        if shuffled_count := round(settings.shuffled_share * len(errors)):
            shuffled_indices = torch.randperm(len(errors), generator=generator)[:shuffled_count]
            errors[shuffled_indices] = errors[shuffled_indices.roll(1)]
        pair.fit(
            patches,
            errors,
            sigmas,
            coder,
            kind=settings.features,
            artefact_atoms=settings.artefact_atoms,
            stacked=settings.coupling == "stacked",
            rounds=settings.ksvd_rounds,
            generator=generator,
            **settings.get_learner_arguments(),
        )


def _shift_columns(planes: Tensor, pixels: float) -> Tensor:
    """Shift planes to the right by linear interpolation, replicating the first column."""
    integer_shift, columns = int(pixels), torch.arange(planes.shape[-1])
    floor_shifted, ceil_shifted = (
        planes[..., (columns - shift).clamp(min=0)] for shift in (integer_shift, integer_shift + 1)
    )
    return floor_shifted.lerp(ceil_shifted, pixels - integer_shift) if pixels else planes
