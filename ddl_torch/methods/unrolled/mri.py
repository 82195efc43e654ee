"""MRI's additions to the unrolled loop: a support, a padded k-space and sample replacement."""

from collections.abc import Callable

from torch import Tensor

from ddl_torch.methods.base import Solution
from ddl_torch.methods.unrolled.loop import Prior
from ddl_torch.tasks import Measurement, MriMeasurement


def restrict_to_support(prior: Prior) -> Prior:
    """Wrap a prior to zero its output outside the coil maps, where no data correct its bias.

    Args:
        prior: The prior of a loop that runs on an `MriMeasurement`.
    """

    def apply_prior(
        measurement: Measurement, image: Tensor, sigma: Tensor, iteration: int
    ) -> Tensor:
        assert isinstance(measurement, MriMeasurement)
        return measurement.project_to_support(prior(measurement, image, sigma, iteration))

    return apply_prior


def solve_with_padding(
    solve: Callable[[Measurement], Solution],
    measurement: MriMeasurement,
    margin: int,
    faithful_to: float | None,
) -> Solution:
    """Solve on a padded k-space, crop the solution, and restore the acquired samples.

    Args:
        solve: Reconstructs the padded measurement.
        measurement: At unit scale.
        margin: The unmeasured samples to add on each side of a small matrix.
        faithful_to: The acceleration up to which all acquired samples are restored, or None.
    """
    padded = measurement.pad_kspace(margin)
    solution = solve(padded).map_images(lambda image: measurement.crop_solution(image, padded))
    if faithful_to is None:
        return solution
    return solution._replace(
        image=measurement.replace_acquired_samples(solution.image, faithful_to)
    )
