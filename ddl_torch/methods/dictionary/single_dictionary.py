"""Iterative reconstruction with one dictionary (after Elad and Aharon 2006)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method, Solution
from ddl_torch.methods.classical.tv import compute_density_factor
from ddl_torch.methods.defaults import DICTIONARY_LOOPS, DICTIONARY_PRIORS, select_row
from ddl_torch.methods.dictionary.patch_coder import CoderName
from ddl_torch.methods.dictionary.sparse_prior import PriorSettings, SparsePrior
from ddl_torch.methods.layout import (
    apply_to_slices,
    complex_to_channels,
    expand_sigma_to_slices,
    flatten_to_slices,
)
from ddl_torch.methods.unrolled.assembly import build_untrained_loop, run_loop
from ddl_torch.methods.unrolled.initialisation import build_warm_start_solver
from ddl_torch.methods.unrolled.prior import Denoiser, PlanarPrior
from ddl_torch.methods.unrolled.schedule import scale_weight
from ddl_torch.methods.unrolled.settings import LoopOverrides
from ddl_torch.sparse import dct_dictionary
from ddl_torch.tasks import Example, Measurement, Task
from ddl_torch.tasks.base import create_generator


@dataclass(frozen=True)
class SingleSettings(LoopOverrides, PriorSettings):
    """The settings of `dictionary`.

    Attributes:
        coder: The sparse-coding algorithm. None takes the family's default.
    """

    coder: CoderName | None = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        PriorSettings.__post_init__(self)
        LoopOverrides.__post_init__(self)

    def resolve_coder(self, family: str) -> SingleSettings:
        """Return these settings, with a family's default coder in place of None.

        Args:
            family: The measurement's family, a key of `FAMILY_NAMES`.
        """
        return replace(self, coder=self.coder or select_row(DICTIONARY_PRIORS, family)["coder"])


class SingleDictionary(Method):
    """One dictionary, by default learned by K-SVD from the image in hand."""

    name = "dictionary"
    kind = "dictionary"
    # An image without options gets the first family.
    families = tuple(dict.fromkeys(("denoise", *Method.families)))
    Settings = SingleSettings
    constructor_settings = ("source", "patch", "depth", "atoms")

    def __init__(
        self, settings: SingleSettings | None = None, task: Task | None = None, **values: Any
    ) -> None:
        super().__init__(settings, task, **values)
        settings = self.settings
        self.depth, self.needs_fit = settings.depth, self.needs_data(settings)
        self.atoms = nn.Buffer(
            dct_dictionary(settings.block, settings.atoms), persistent=self.needs_fit
        )

    @classmethod
    def needs_data(cls, settings: Any = None) -> bool:
        """Return whether the atoms are learned from training images."""
        return settings is not None and settings.source == "training"

    @torch.no_grad()
    def reconstruct(self, measurement: Measurement) -> Solution:
        settings = self.settings.build_loop_settings(DICTIONARY_LOOPS[measurement.family])
        denoiser = self._build_denoiser(measurement, settings.rounds)
        prior = PlanarPrior(denoiser, partial(apply_to_slices, single_call=True), settings.spin)
        loop = build_untrained_loop(settings, prior, measurement)
        power = select_row(DICTIONARY_PRIORS, measurement.family)["density_power"]
        if power and self.settings.prior_weight is None:
            factor = compute_density_factor(measurement).clamp(min=1) ** power
            loop = replace(loop, schedule=scale_weight(loop.schedule, factor))
        return run_loop(loop, settings, measurement)

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        if not self.needs_fit:
            return
        settings = self.settings.resolve_coder(examples[0].measurement.family)
        prior = SparsePrior(settings, self.atoms, create_generator(seed, "dictionary"))
        patches_per_example = math.ceil(settings.training_patches / len(examples))
        samples = []
        for measurement, target in examples:
            loop_settings = settings.build_loop_settings(DICTIONARY_LOOPS[measurement.family])
            sigma = measurement.effective_sigma * math.sqrt(
                loop_settings.first_level * loop_settings.last_level
            )
            stack = flatten_to_slices(complex_to_channels(target)).transpose(0, 1)
            samples.append(
                prior.sample_blocks(
                    stack, expand_sigma_to_slices(sigma, target).flatten(), patches_per_example
                )
            )
        if not prior.learn_atoms(torch.cat(samples), settings.ksvd_rounds):
            raise InputError(
                f"too few training patches exceed the noise bound for atoms={settings.atoms}; "
                "raise training_patches, or use fewer atoms."
            )
        self.atoms.copy_(prior.atoms)

    def build_warm_start_method(self, family: str) -> Method | None:
        return build_warm_start_solver(self.settings.build_loop_settings(DICTIONARY_LOOPS[family]))

    def search_space(self) -> dict[str, list[Any]]:
        return {"bound": [round(self.settings.bound * x, 3) for x in (0.87, 1, 1.15)]}

    def render_atoms(self) -> Tensor | None:
        return self.atoms.unflatten(1, (-1, self.settings.patch)) if self.needs_fit else None

    def get_privacy_warnings(self) -> list[str]:
        return self.settings.get_privacy_warnings() if self.needs_fit else []

    def _build_denoiser(self, measurement: Measurement, iteration_count: int) -> Denoiser:
        """Build a denoiser for one reconstruction. It owns the atoms that it learns."""
        settings = self.settings.resolve_coder(measurement.family)
        # Atoms are shared by the slices of a volume, and by a batch of slices if depth > 1.
        batch_size = len(measurement.data)
        slice_count = math.prod(measurement.operator.domain_shape[1:-2])
        stack_size = batch_size if self.depth > 1 and slice_count == 1 else slice_count
        stack_count = batch_size * slice_count // stack_size
        priors = [
            SparsePrior(settings, self.atoms, create_generator("image")) for _ in range(stack_count)
        ]

        def denoise(planes: Tensor, sigma: Tensor, iteration: int) -> Tensor:
            stacks = planes.transpose(0, 1).split(stack_size, 1)
            sigmas = sigma.flatten().split(stack_size)
            denoised = [
                prior(stack, stack_sigmas, iteration, iteration_count)
                for prior, stack, stack_sigmas in zip(priors, stacks, sigmas, strict=True)
            ]
            return torch.cat(denoised, 1).transpose(0, 1)

        return denoise
