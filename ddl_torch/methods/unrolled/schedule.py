"""The prior's sigma and the data step's weight λ in each iteration."""

from torch import Tensor

from ddl_torch.methods.unrolled.loop import Schedule
from ddl_torch.methods.unrolled.settings import UnrolledSettings
from ddl_torch.tasks import Measurement
from ddl_torch.tasks.measurement import replace_zeros_with_one

# On noiseless data every training step lowers λ a little, until dividing by it overflows.
_MAX_LOG_FACTOR = 3


def compute_geometric_schedule(
    settings: UnrolledSettings, measurement: Measurement, iteration: int
) -> tuple[Tensor, Tensor]:
    """Interpolate from `first_level` to `last_level`. λ falls with the square of the sigma.

    Args:
        settings: The levels, the weight and the number of rounds.
        measurement: At unit scale.
        iteration: The index of the iteration, from 0.

    Returns:
        The factor on the measurement's effective sigma, and λ: scalars, or one for each item.
    """
    progress = min(1, iteration / max(1, settings.rounds - settings.averaged))
    first_factor: Tensor | float = settings.first_level
    if settings.first_error is not None:
        min_factor = (
            settings.first_error
            * replace_zeros_with_one(measurement.scale)
            / measurement.effective_sigma
        )
        first_factor = min_factor.clamp(min=settings.first_level)
    sigma_factor = first_factor ** (1 - progress) * settings.last_level**progress
    one = measurement.effective_sigma.new_ones(())
    return one * sigma_factor, one * (settings.prior_weight / sigma_factor**2)


def compute_learned_factor(
    logarithm: Tensor, responses: Tensor | None, measurement: Measurement
) -> Tensor:
    """Return the trained factor on one iteration's sigma or λ.

    Args:
        logarithm: A scalar, the logarithm of the factor.
        responses: (2,), its slopes against the log sampling density and the noise fraction.
        measurement: The source of that density and fraction.
    """
    if responses is not None:
        density, noise = measurement.log_density, measurement.noise_fraction - 0.5
        logarithm = logarithm + responses[0] * density + responses[1] * noise
    return logarithm.clamp(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR).exp()


def discount_noise(schedule: Schedule) -> Schedule:
    """Wrap a schedule so that its sigma factor multiplies only the model error.

    Inpainting needs a sigma of many times the model error. The noise is added once, and raises λ.

    Args:
        schedule: The schedule to wrap.
    """

    def compute_schedule(measurement: Measurement, iteration: int) -> tuple[Tensor, Tensor]:
        sigma_factor, weight = schedule(measurement, iteration)
        sigma_factor = sigma_factor + (1 - sigma_factor) * measurement.noise_fraction
        return sigma_factor, weight + (measurement.noise_fraction / sigma_factor).square()

    return compute_schedule


def scale_weight(schedule: Schedule, factor: Tensor) -> Schedule:
    """Wrap a schedule to multiply its λ by a factor.

    Args:
        schedule: The schedule to wrap.
        factor: One value per item, (batch, 1, 1, 1).
    """

    def compute_schedule(measurement: Measurement, iteration: int) -> tuple[Tensor, Tensor]:
        sigma_factor, weight = schedule(measurement, iteration)
        return sigma_factor, weight * factor

    return compute_schedule
