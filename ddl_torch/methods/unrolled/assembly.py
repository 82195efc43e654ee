"""Assemble the unrolled loop from its settings, and run it on a measurement of any family."""

from dataclasses import replace
from functools import partial

from ddl_torch.methods.base import Solution
from ddl_torch.methods.defaults import NOISE_DISCOUNTING_FAMILIES
from ddl_torch.methods.unrolled.data_consistency import apply_data_consistency
from ddl_torch.methods.unrolled.initialisation import compute_initialisation
from ddl_torch.methods.unrolled.loop import Loop, Prior
from ddl_torch.methods.unrolled.mri import restrict_to_support, solve_with_padding
from ddl_torch.methods.unrolled.schedule import compute_geometric_schedule, discount_noise
from ddl_torch.methods.unrolled.settings import UnrolledSettings
from ddl_torch.tasks import Measurement, MriMeasurement


def build_loop(settings: UnrolledSettings, prior: Prior, measurement: Measurement) -> Loop:
    """Build the loop from a prior and the parts that the settings select.

    Args:
        settings: Select the initialiser, the data step and the schedule.
        prior: Maps (measurement, image, sigma, iteration) to a denoised image.
        measurement: Only its type is used: MRI restricts the prior to the support of the maps.
    """
    return Loop(
        initialiser=partial(compute_initialisation, settings),
        prior=restrict_to_support(prior) if isinstance(measurement, MriMeasurement) else prior,
        data_consistency=partial(apply_data_consistency, settings),
        schedule=partial(compute_geometric_schedule, settings),
    )


def build_untrained_loop(
    settings: UnrolledSettings, prior: Prior, measurement: Measurement
) -> Loop:
    """Build the loop for a prior that was not trained inside it.

    Args:
        settings: As for `build_loop`.
        prior: As for `build_loop`.
        measurement: For `NOISE_DISCOUNTING_FAMILIES`, the schedule scales only the model error.
    """
    loop = build_loop(settings, prior, measurement)
    if measurement.family in NOISE_DISCOUNTING_FAMILIES:
        return replace(loop, schedule=discount_noise(loop.schedule))
    return loop


def run_loop(loop: Loop, settings: UnrolledSettings, measurement: Measurement) -> Solution:
    """Run the loop, with MRI's k-space padding or any non-negativity constraint.

    Args:
        loop: The result of `build_loop`.
        settings: Supply `rounds`, `averaged`, `margin` and `faithful_to`.
        measurement: Data at unit scale.
    """
    solve = partial(loop.run, iteration_count=settings.rounds, averaged_count=settings.averaged)
    if isinstance(measurement, MriMeasurement):
        return solve_with_padding(solve, measurement, settings.margin, settings.faithful_to)
    image, warm_start = solve(measurement)
    return Solution(image.clamp(min=0) if measurement.non_negative else image, warm_start)
