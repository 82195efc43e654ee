"""The data step of the unrolled loop."""

from torch import Tensor

from ddl_torch.methods.classical.algebraic import ArtTv, SartTv
from ddl_torch.methods.unrolled.loop import State
from ddl_torch.methods.unrolled.settings import UnrolledSettings
from ddl_torch.tasks import Measurement

ALGEBRAIC_METHODS: dict[str, type[SartTv]] = {cls.name: cls for cls in (SartTv, ArtTv)}


def apply_data_consistency(
    settings: UnrolledSettings,
    measurement: Measurement,
    prior_input: Tensor,
    denoised: Tensor,
    weight: Tensor,
) -> State:
    """Solve x = argmin ‖Ax − y‖² + λ‖x − (z − u)‖², or run algebraic passes from z − u.

    Args:
        settings: `data_step` names the solver, and `cg_steps` counts its iterations. Without
            `admm`, u is zero.
        measurement: A and y, at unit scale.
        prior_input: The image that the prior was given, in the operator's domain.
        denoised: The prior's output z, of the same shape.
        weight: λ, against an operator of norm 1.
    """
    if not settings.cg_steps:
        return State(denoised)
    dual = prior_input - denoised if settings.admm else 0.0
    if settings.data_step in ALGEBRAIC_METHODS:
        solver = ALGEBRAIC_METHODS[settings.data_step](steps=settings.cg_steps)
        return State(solver.refine_image(measurement, denoised - dual), dual)
    image = measurement.data_term.apply_prox(denoised - dual, weight, steps=settings.cg_steps)
    return State(image, dual)
