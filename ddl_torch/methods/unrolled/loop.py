"""Alternate a prior with a data-consistency step, for any operator.

Images are (batch, channels, H, W), or (batch, channels, slices, H, W) for volumes, at unit scale.
Sigmas and weights broadcast over them, with one value for each item or one for all.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ddl_torch.methods.base import Solution, WarmStart
from ddl_torch.tasks import Measurement


class State(NamedTuple):
    """The variables that one iteration passes to the next.

    Attributes:
        image: The current iterate.
        dual: ADMM's scaled dual variable, or 0.
    """

    image: Tensor
    dual: Tensor | float = 0.0


class Initialisation(NamedTuple):
    """The result of an initialiser.

    Attributes:
        image: The first iterate.
        measurement: The measurement to iterate on, with any guide aligned to `image`.
        warm_start: The result of the iterative solver, if one computed `image`.
    """

    image: Tensor
    measurement: Measurement
    warm_start: WarmStart | None = None


type Initialiser = Callable[[Measurement], Initialisation]
# (measurement, image, sigma of its errors, iteration) -> denoised image
type Prior = Callable[[Measurement, Tensor, Tensor, int], Tensor]
# (measurement, prior's input, prior's output, λ) -> next state
type DataConsistency = Callable[[Measurement, Tensor, Tensor, Tensor], State]
# (measurement, iteration) -> (factor on the measurement's effective sigma, λ)
type Schedule = Callable[[Measurement, int], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Loop:
    """The four parts of an unrolled method. It holds no state between calls.

    Attributes:
        initialiser: Computes the first iterate.
        prior: Denoises an iterate.
        data_consistency: Computes the next state from the prior's output and the data.
        schedule: Gives each iteration's sigma factor and weight λ.
    """

    initialiser: Initialiser
    prior: Prior
    data_consistency: DataConsistency
    schedule: Schedule

    def run(self, measurement: Measurement, iteration_count: int, averaged_count: int) -> Solution:
        """Initialise and iterate.

        Args:
            measurement: Data at unit scale.
            iteration_count: The number of iterations.
            averaged_count: The number of final iterates whose mean is the result.
        """
        image, measurement, warm_start = self.initialiser(measurement)
        state = State(image)
        iterates: deque[Tensor] = deque(maxlen=averaged_count)
        for iteration in range(iteration_count):
            state = self.run_iteration(measurement, state, iteration)
            iterates.append(state.image)
        return Solution(torch.stack(list(iterates)).mean(0), warm_start)

    def run_iteration(self, measurement: Measurement, state: State, iteration: int) -> State:
        """Apply the prior and the data-consistency step once, and return the next state.

        Args:
            measurement: Data at unit scale.
            state: The result of the previous iteration.
            iteration: The index of this iteration, from 0.
        """
        sigma_factor, weight = self.schedule(measurement, iteration)
        prior_input = state.image + state.dual
        denoised = self.prior(
            measurement, prior_input, sigma_factor * measurement.effective_sigma, iteration
        )
        return self.data_consistency(measurement, prior_input, denoised, weight)
