"""The first iterate of the unrolled loop."""

from time import perf_counter

import torch

from ddl_torch.methods.base import WarmStart
from ddl_torch.methods.classical.algebraic import SartTv
from ddl_torch.methods.classical.tv import TotalVariation
from ddl_torch.methods.unrolled.data_consistency import ALGEBRAIC_METHODS
from ddl_torch.methods.unrolled.loop import Initialisation
from ddl_torch.methods.unrolled.settings import UnrolledSettings
from ddl_torch.tasks import Measurement


def build_warm_start_solver(settings: UnrolledSettings) -> TotalVariation | SartTv | None:
    """Build the iterative method that initialises the loop, or return None for a direct start.

    Args:
        settings: Supply `start`, `start_steps` and `start_weight`.
    """
    if settings.start in ALGEBRAIC_METHODS:
        return ALGEBRAIC_METHODS[settings.start](steps=settings.start_steps)
    if settings.start == "tv":
        return TotalVariation(weight=settings.start_weight, steps=settings.start_steps)
    return None


def compute_initialisation(settings: UnrolledSettings, measurement: Measurement) -> Initialisation:
    """Compute the first iterate, without gradients.

    Args:
        settings: `start` selects the adjoint, the direct image or an iterative solver.
        measurement: Data at unit scale.
    """
    solver, is_training = build_warm_start_solver(settings), torch.is_grad_enabled()
    with torch.no_grad():
        if settings.start == "adjoint":
            return Initialisation(measurement.data_term.back_projection, measurement)
        if solver is None:
            return Initialisation(measurement.reconstruct_direct(), measurement)
        start_time = perf_counter()
        image = solver.reconstruct(measurement)
    if not is_training:  # Synchronise the device for the timing, which training does not use.
        image.flatten()[0].item()
    return Initialisation(image, measurement, WarmStart(image, perf_counter() - start_time))
