"""The base class of methods whose prior is fitted or trained inside the unrolled loop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ddl_torch.errors import InputError
from ddl_torch.methods.base import Method, Solution
from ddl_torch.methods.layout import apply_to_slices, apply_to_volumes, get_guide
from ddl_torch.methods.unrolled.assembly import build_loop, run_loop
from ddl_torch.methods.unrolled.data_consistency import ALGEBRAIC_METHODS
from ddl_torch.methods.unrolled.initialisation import (
    build_warm_start_solver,
    compute_initialisation,
)
from ddl_torch.methods.unrolled.loop import Initialisation, Loop
from ddl_torch.methods.unrolled.prior import Denoiser, PlanarPrior
from ddl_torch.methods.unrolled.schedule import compute_geometric_schedule, compute_learned_factor
from ddl_torch.tasks import Example, Measurement, Task


class Unrolled(Method):
    """Repeat z = prior(x), then x = argmin ‖Ax − y‖² + λ‖x − z‖², with a trainable schedule.

    A subclass implements `prior`, and its settings extend `UnrolledSettings`.
    """

    # For `guided=True`: a method whose `align_guide(guide, image)` translates and registers it.
    GuideTranslator: ClassVar[type[Any]]
    constructor_settings: ClassVar[tuple[str, ...]] = ("start", "data_step", "adaptive", "guided")

    def __init__(self, settings: Any = None, task: Task | None = None, **values: Any) -> None:
        super().__init__(settings, task, **values)
        settings, is_trained = self.settings, self.recipe is not None
        self.guided, self.guide_channels = settings.guided, 2 * settings.guided
        self.base: Any = None
        if self.guided:  # Explicit settings bypass its family check, so MRI can use it too.
            self.base = self.GuideTranslator(self.GuideTranslator.Settings(), task)
        self.needs_fit |= self.guided
        # Learned as factors, so that the settings can still be tuned or overridden.
        factor_count = settings.rounds if self.uses_sigma else 1
        self.log_weight_factors = nn.Parameter(torch.zeros(factor_count), is_trained)
        self.log_level_factors = nn.Parameter(
            torch.zeros(factor_count), is_trained and self.uses_sigma
        )
        if settings.adaptive:
            self.log_responses = nn.Parameter(torch.zeros(factor_count, 2, 2), is_trained)
        for name in {settings.start, settings.data_step} & set(ALGEBRAIC_METHODS):
            if task is not None and task.family not in ALGEBRAIC_METHODS[name].families:
                raise InputError(f"{name} is for CT, and not for the task {task.name}.")
        if is_trained and settings.data_step != "cg":
            raise InputError(f"{self.name} trains through its data step, so that must be cg.")

    @property
    def uses_sigma(self) -> bool:
        """Whether `prior` depends on its sigma. If not, all iterations share one λ."""
        return True

    def prior(self, planes: Tensor, sigma: Tensor, iteration: int) -> Tensor:
        """Denoise an iterate.

        Args:
            planes: (batch, planes, H, W): one plane for a real image or two for a complex one,
                and then any guide. With `depth` above 1, (batch, planes, slices, H, W).
            sigma: The approximate standard deviation of the error in `planes`, (batch, 1, 1, 1).
            iteration: The index of the iteration, from 0.

        Returns:
            The image's planes, without the guide.
        """
        raise NotImplementedError

    def reconstruct(self, measurement: Measurement) -> Solution:
        # The training target is noiseless, so training does not restore the acquired samples.
        settings = replace(self.settings, faithful_to=None) if self.training else self.settings
        return run_loop(self.build_loop(self.prior, measurement), settings, measurement)

    def fit(self, examples: Sequence[Example], seed: int) -> None:
        if self.base is not None:
            self.base.fit(examples, seed)

    def build_warm_start_method(self, family: str) -> Method | None:
        return build_warm_start_solver(self.settings)

    def build_prior(self, denoiser: Denoiser) -> PlanarPrior:
        """Adapt a denoiser of real planes to the loop's images.

        Args:
            denoiser: A function with the signature of `prior`.
        """
        batching = apply_to_volumes if self.depth > 1 else apply_to_slices
        return PlanarPrior(denoiser, batching, self.settings.spin, self.guided)

    def build_loop(self, denoiser: Denoiser, measurement: Measurement) -> Loop:
        """Build this method's loop, with its learned schedule and any guide alignment.

        Args:
            denoiser: A function with the signature of `prior`.
            measurement: An example of the data that the loop will run on.
        """
        loop = build_loop(self.settings, self.build_prior(denoiser), measurement)
        return replace(loop, initialiser=self._initialise, schedule=self.compute_schedule)

    def compute_schedule(self, measurement: Measurement, iteration: int) -> tuple[Tensor, Tensor]:
        """Multiply `compute_geometric_schedule` by the learned factors of one iteration.

        Args:
            measurement: Data at unit scale.
            iteration: The index of the iteration, from 0.

        Returns:
            The factor on the effective sigma, and λ.
        """
        sigma_factor, weight = compute_geometric_schedule(self.settings, measurement, iteration)
        index = iteration % len(self.log_weight_factors)
        responses = self.log_responses[index].T if self.settings.adaptive else (None, None)
        sigma_multiplier = compute_learned_factor(
            self.log_level_factors[index], responses[0], measurement
        )
        weight_multiplier = compute_learned_factor(
            self.log_weight_factors[index], responses[1], measurement
        )
        return sigma_factor * sigma_multiplier, weight * weight_multiplier

    def _initialise(self, measurement: Measurement) -> Initialisation:
        initialisation = compute_initialisation(self.settings, measurement)
        if self.base is None:
            return initialisation
        guide = self.base.align_guide(
            get_guide(measurement), measurement.combine_channels(initialisation.image)
        )
        return initialisation._replace(measurement=replace(measurement, guide=guide))
